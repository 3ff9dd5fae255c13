"""Checking arrays as scikit-learn does, but leaving those on a GPU where they are."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import _check_sample_weight, check_array, validate_data

from smalt import _array, _core, _interop
from smalt._clustering import device_for_host_rows
from smalt._core import Array, Codebook, Device, Metric
from smalt.sklearn._predict import codebook_for, has_fitted_width

Centres = NDArray[Any] | Codebook
_Fill = Callable[[Array, Array, Device], None]

_STORED = ("uint8", "float16", "bfloat16", "float32", "float64")  # The core reads these in place.
_DLPACK_HOST = (1, 3)

# The core looks for NaN and infinity during a pass that it makes anyway.
_CHECKS: dict[str, Any] = {
    "dtype": [np.float64, np.float32, np.float16, np.uint8],
    "ensure_all_finite": False,
}


class Rows:
    """X, checked, with the type and the device of the work on it."""

    def __init__(
        self, X: Any, estimator: Any = None, *, reset: bool = False, clusters: int = 1
    ) -> None:
        check_limits(getattr(X, "shape", ()), clusters)
        self.like = X if is_on_device(X) else None  # Results are of its kind, or else NumPy's.
        self.metric = metric_of(estimator)
        if self.like is not None or _is_bfloat16(X):
            self.values = X if _dtype_name(X) in _STORED else _as_type(X, "float64")
            self.array = _interop.borrow(self.values, "X")
            check_shape(self.array.shape)
            if estimator is not None and (reset or not has_fitted_width(estimator, self.array)):
                shape_alone = np.broadcast_to(0.0, self.array.shape)
                validate_data(estimator, shape_alone, reset=reset, skip_check_array=True)
        elif not reset and _is_plain(X) and has_fitted_width(estimator, X):
            self.values, self.array = X, _interop.borrow(X, "X")
        else:
            X = to_host(X)
            self.values = (
                check_array(X, **_CHECKS)
                if estimator is None
                else validate_data(estimator, X, reset=reset, **_CHECKS)
            )
            self.array = _interop.borrow(self.values, "X")
        self.count, self.columns = self.array.shape
        # scikit-learn widens float16 and uint8 to float64. On a GPU, float16 is chosen for speed.
        narrow = ("float32", "bfloat16", "float16" if self.array.device else "")
        self.dtype = "float32" if self.array.dtype in narrow else "float64"
        self.work = self.dtype  # Weights and centres can widen it.

    def device(self, clusters: int) -> Device:
        if self.array.device is not None:
            return self.array.device
        return device_for_host_rows(self.count * self.columns, clusters, self.work == "float64")

    def prepare_fit(self, clusters: int) -> Device:
        """On the CPU, copies rows whose values are not neighbours, such as a DataFrame's."""
        device = self.device(clusters)
        # A fit reads single rows often enough to repay the copy, if there is room for it.
        if (
            device.kind == "cpu"
            and isinstance(self.values, np.ndarray)
            and self.values.strides[1] != self.values.itemsize
            and self.values.nbytes <= _core.kmeans_budget(device) // 2
        ):
            with suppress(MemoryError):
                self.values = np.ascontiguousarray(self.values)
            self.array = _interop.borrow(self.values, "X")
        return device

    def minus(self, point: NDArray[Any]) -> Any:
        if self.array.device is None:
            return to_host(self.values) - point
        copy = _interop.empty_of_kind(self.values, point.shape, self.dtype)
        _interop.borrow(copy, "the mean").copy_from(_interop.borrow(point, "the mean"))
        return self.values - _interop.finish(self.values, copy)

    def predict(self, centres: Centres) -> Any:
        codebook, device = self._prepared(centres)
        return self._answer(codebook.predict, device, [self.count], "int32")

    def label(self, centres: Centres, labels: NDArray[np.int32]) -> None:
        codebook, device = self._prepared(centres)
        codebook.predict(self.array, _interop.borrow(labels, "labels"), device)

    def transform(self, centres: Centres) -> Any:
        codebook, device = self._prepared(centres)
        return self._answer(codebook.transform, device, [self.count, codebook.count], self.work)

    def score(self, centres: Centres, sample_weight: Any) -> float:
        codebook, _ = self._prepared(centres)
        weights = self.weights(sample_weight)
        return codebook.score(self.array, weights, self.device(codebook.count))

    def take(self, indices: Sequence[int]) -> Any:
        """A copy of these rows, in the type of the results."""
        return _as_type(self.values[indices], self.dtype)

    def weights(self, sample_weight: Any) -> Array | None:
        """In the type of the work, which becomes float64 if they need it."""
        if sample_weight is None:
            return None
        if is_on_device(sample_weight):
            weights = self._in_work_type(sample_weight)
            if weights.device == self.array.device and weights.shape == [self.count]:
                return weights
        given = to_host(sample_weight)
        zero = np.float32(0) if getattr(given, "dtype", None) == "float32" else np.float64(0)
        shape_alone = np.broadcast_to(zero, self.array.shape)
        return self._in_work_type(_check_sample_weight(given, shape_alone, dtype=zero.dtype))

    def _prepared(self, centres: Centres) -> tuple[Codebook, Device]:
        codebook = centres if isinstance(centres, Codebook) else codebook_for(centres, self.metric)
        if codebook.is_float64:
            self.work = "float64"
        return codebook, self.device(codebook.count)

    def _in_work_type(self, weights: Any) -> Array:
        if self.work == "float32" and outranges_float32(weights):
            self.work = "float64"
        return _interop.borrow(_as_type(weights, self.work), "sample_weight")

    def _answer(self, fill: _Fill, device: Device, shape: list[int], dtype: str) -> Any:
        result = _interop.empty_of_kind(self.like, shape, dtype)
        fill(self.array, _interop.borrow(result, "the result"), device)
        return _interop.finish(self.like, result)


def metric_of(estimator: Any) -> Metric:
    return getattr(estimator, "_metric", Metric.euclidean)


def centres_of(model: _core.KMeans, shape: tuple[int, int], dtype: str) -> NDArray[Any]:
    centres = np.empty(shape, dtype)
    model.copy_centres(_interop.borrow(centres, "the centres"))
    return centres


def outranges_float32(weights: Any) -> bool:
    """Whether float32 would turn some of them into infinities, zeros or a few bits."""
    if _dtype_name(weights) != "float64":
        return False
    sizes = abs(weights.numpy() if isinstance(weights, _array.Array) else weights)
    limits = np.finfo(np.float32)
    return bool((((sizes > 0) & (sizes < float(limits.tiny))) | (sizes > float(limits.max))).any())


def is_dask(X: Any) -> bool:
    return isinstance(X, getattr(sys.modules.get("dask.array"), "Array", ())) or is_dask_frame(X)


def is_dask_frame(X: Any) -> bool:
    return isinstance(X, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


def is_on_device(array: Any) -> bool:
    if isinstance(array, Array | _array.Array):
        return array.device is not None
    if is_tensor(array):
        return not array.is_cpu and _interop.is_reachable(array)
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] not in _DLPACK_HOST


def is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_host(array: Any) -> Any:
    """Anything that NumPy cannot read by itself as a NumPy array, and the rest as it is."""
    if is_tensor(array):
        tensor = array.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if is_dask(array):
        return array.compute()  # NumPy would lose a frame's names, and cannot read a planned array.
    if not is_on_device(array):
        return array
    if isinstance(array, _array.Array):
        return array.numpy()
    if hasattr(array, "asnumpy"):  # dpnp
        return array.asnumpy()
    return array.get() if hasattr(array, "get") else _interop.to_numpy(_interop.borrow(array, "X"))


def centres_array(centres: Any, name: str, dtype: Any = (np.float64, np.float32)) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):  # The check's quick sum may add opposite infinities.
        checked: NDArray[Any] = check_array(to_host(centres), dtype=dtype, input_name=name)
    return checked


def _dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _is_plain(array: Any) -> bool:
    """Whether scikit-learn's checks would return it as it is."""
    return type(array) is np.ndarray and array.dtype in _CHECKS["dtype"]


def _is_bfloat16(array: Any) -> bool:
    """scikit-learn's checks do not know this type."""
    is_plain = isinstance(array, np.ndarray) or (is_tensor(array) and array.is_cpu)
    return is_plain and array.dtype.itemsize == 2 and _dtype_name(array) == "bfloat16"


def _as_type(array: Any, dtype: str) -> Any:
    if "complex" in _dtype_name(array):
        raise ValueError(f"Complex data not supported: the array has dtype {array.dtype}")
    if _dtype_name(array) == dtype:
        return array
    if is_tensor(array):
        return array.detach().to(getattr(sys.modules["torch"], dtype))
    if isinstance(array, _array.Array):
        return _array.array(array, dtype, array.device)
    return array.astype(dtype)


def check_limits(shape: Any, clusters: int) -> None:
    """Comes before any conversion of X. Other checks see to shapes that are no matrix's."""
    if len(shape or ()) == 2 and all(isinstance(extent, int) and extent > 0 for extent in shape):
        _core.check_kmeans_size(shape[0], shape[1], min(int(clusters), sys.maxsize))


def check_shape(shape: list[int]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"Expected 2D array, got {len(shape)}D array instead. "
            "Reshape your data to (n_samples, n_features)."
        )
    for extent, noun in zip(shape, ("sample", "feature"), strict=True):
        if extent == 0:
            raise ValueError(
                f"Found array with 0 {noun}(s) (shape={tuple(shape)}) "
                "while a minimum of 1 is required."
            )
