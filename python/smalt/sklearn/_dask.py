"""Dask arrays and DataFrames, whose rows stay on the workers.

The core runs the fit in this process, and sends each step to the blocks as a request in bytes. A
reply depends on the request and the block's rows alone, so Dask may move a block, spill it, or
compute it again after losing a worker, as it would any other result.
"""

import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import validate_data

import smalt
from smalt import _core, _devices, _interop
from smalt.sklearn._dask_blocks import array_of, blocks_of, checked
from smalt.sklearn._inputs import (
    Rows,
    check_limits,
    check_shape,
    is_dask_frame,
    metric_of,
    outranges_float32,
)

_FAN_IN = 16  # Replies merge on the workers, so that this process gets one.


class DaskRows:
    """X in blocks of whole rows, which are X's own chunks. The core sees those that have any."""

    def __init__(
        self, X: Any, estimator: Any = None, *, reset: bool = False, clusters: int = 1
    ) -> None:
        names = None
        if is_dask_frame(X):
            names, X = X._meta, _frame_as_array(X)
        if X.ndim != 2:
            check_shape(list(X.shape))
        if X.dtype.kind not in "fiub":
            raise ValueError(f"X has dtype {X.dtype}; give a Dask array of real numbers")
        check_limits(X.shape, clusters)
        self.dtype = self.work = "float32" if X.dtype == np.float32 else "float64"
        X = checked(X, X.dtype.name if X.dtype in (np.float16, np.uint8) else self.dtype, "X")
        check_shape(list(X.shape))
        if estimator is not None:
            described = np.broadcast_to(0.0, X.shape) if names is None else names
            validate_data(estimator, described, reset=reset, skip_check_array=True)
        self.count, self.columns = X.shape
        self.chunks = X.chunks[0]
        self.values = X.rechunk((self.chunks, -1))
        self.metric = metric_of(estimator)
        self._place = _Place(self.metric, self.dtype)

    def remote(self, sample_weight: Any, clusters: int) -> _core.RemoteRows:
        """Computes the blocks, which the cluster holds for as long as the result lives."""
        import dask

        sizes = [size for size in self.chunks if size]
        firsts = np.cumsum([0, *sizes[:-1]]).tolist()
        pairs, empty = self._pairs(sample_weight)
        dask.compute(*empty)
        blocks = dask.persist(
            *(
                _task(_Block, values, weights, first, clusters, self._place)
                for (values, weights), first in zip(pairs, firsts, strict=True)
            )
        )

        def ask(request: bytes, indices: Sequence[int]) -> bytes:
            shared = dask.delayed(request, name=f"request-{uuid.uuid4().hex}")
            replies = [_task(_Block.answer, blocks[index], shared) for index in indices]
            while len(replies) > 1:
                groups = (replies[at : at + _FAN_IN] for at in range(0, len(replies), _FAN_IN))
                replies = [_task(_merge, group) for group in groups]
            return bytes(replies[0].compute())

        return _core.RemoteRows(sizes, self.columns, self.work, sample_weight is not None, ask)

    def minus(self, point: NDArray[Any]) -> Any:
        return self.values - np.asarray(point, like=self.values._meta)

    def predict(self, centres: NDArray[Any]) -> Any:
        return self.values.map_blocks(
            _answer, centres, "predict", self._place, drop_axis=1, meta=self._like(1, np.int32)
        )

    def transform(self, centres: NDArray[Any]) -> Any:
        chunks = (self.chunks, (len(centres),))
        meta = self._like(2, np.result_type(self.dtype, centres))
        return self.values.map_blocks(
            _answer, centres, "transform", self._place, chunks=chunks, meta=meta
        )

    def score(self, centres: NDArray[Any], sample_weight: Any) -> float:
        import dask

        pairs, empty = self._pairs(sample_weight)
        scores = [_task(_score, *pair, centres, self._place) for pair in pairs]
        return float(dask.compute(_task(sum, scores), *empty)[0])

    def _like(self, dimensions: int, dtype: Any) -> Any:
        return np.empty_like(self.values._meta, dtype, shape=(0,) * dimensions)

    def _pairs(self, sample_weight: Any) -> tuple[list[tuple[Any, Any]], list[Any]]:
        """Each block of rows with its weights, and the blocks that must be checked to be empty."""
        blocks = blocks_of(self.values)
        empty = [block for block, size in zip(blocks, self.chunks, strict=True) if not size]
        blocks = [block for block, size in zip(blocks, self.chunks, strict=True) if size]
        if sample_weight is None:
            return [(block, None) for block in blocks], empty
        return list(zip(blocks, blocks_of(self._weights(sample_weight)), strict=True)), empty

    def _weights(self, sample_weight: Any) -> Any:
        """In the type of the work, which becomes float64 if they need it."""
        import dask.array

        sizes = tuple(size for size in self.chunks if size)
        if hasattr(sample_weight, "to_dask_array"):  # A Series.
            sample_weight = array_of(sample_weight, "float64")
        weights = dask.array.asarray(sample_weight)
        if weights.dtype.kind not in "fiub":
            raise ValueError(f"sample_weight has dtype {weights.dtype}; give real numbers")
        if weights.ndim == 0:
            weights = dask.array.full(self.count, weights.compute()[()], chunks=(sizes,))
        weights = checked(
            weights, "float32" if weights.dtype == np.float32 else "float64", "sample_weight"
        )
        if weights.shape != (self.count,):
            raise ValueError(f"sample_weight.shape == {weights.shape}, expected ({self.count},)!")
        if self.work == "float32" and outranges_float32(weights):
            self.work = "float64"
        return weights.rechunk((sizes,)).astype(self.work)


class _Place:
    """Tells a worker how to treat its rows. Without `use_device`, it chooses its own device."""

    def __init__(self, metric: _core.Metric, dtype: str) -> None:
        self.metric, self.dtype = metric.name, dtype
        self.device = _devices._selected.get()
        self.version = smalt.__version__

    @contextmanager
    def rows(self, block: Any) -> Iterator[Rows]:
        if self.version != smalt.__version__:
            raise RuntimeError(
                f"a Dask worker has Smalt {smalt.__version__} and the client {self.version}; "
                "install the same version on both"
            )
        rows = Rows(block)
        rows.metric, rows.dtype, rows.work = _core.Metric[self.metric], self.dtype, self.dtype
        with nullcontext() if self.device == "auto" else smalt.use_device(self.device):
            yield rows


class _Block:
    """A worker's rows during one fit. What it has learnt is only a cache, and is not pickled."""

    def __init__(self, values: Any, weights: Any, first: int, clusters: int, place: _Place) -> None:
        self._values, self._weights = values, weights
        self._first, self._clusters, self._place = first, clusters, place

    def answer(self, request: bytes) -> bytes:
        return self._native.answer(request)

    @cached_property
    def _native(self) -> _core.RemoteBlock:
        with self._place.rows(self._values) as rows:
            weights = None
            if self._weights is not None:
                weights = _interop.borrow(self._weights, "sample_weight")
                rows.work = weights.dtype
            device = rows.prepare_fit(self._clusters)
        return _core.RemoteBlock.create(
            device, rows.array, weights, self._first, rows.metric, rows.work == "float64"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Block, (self._values, self._weights, self._first, self._clusters, self._place)

    def __sizeof__(self) -> int:
        """Tells the scheduler to bring requests to the rows, and not the reverse."""
        return int(self._values.nbytes)


def _task(function: Callable[..., Any], *arguments: Any) -> Any:
    return sys.modules["dask"].delayed(function, pure=False)(*arguments)


def _frame_as_array(frame: Any) -> Any:
    """In the type that scikit-learn would give the same frame in memory."""
    kinds = [getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes]
    is_narrow = all(isinstance(kind, np.dtype) for kind in kinds) and np.result_type(*kinds) == "f4"
    return array_of(frame, "float32" if is_narrow else "float64")


def _merge(replies: list[bytes]) -> bytes:
    return _core.merge_replies(replies)


def _answer(block: Any, centres: NDArray[Any], method: str, place: _Place) -> Any:
    if len(block) == 0 and method == "predict":
        return np.empty_like(block, np.int32, shape=0)
    if len(block) == 0:
        return np.empty_like(block, np.result_type(place.dtype, centres), shape=(0, len(centres)))
    with place.rows(block) as rows:
        return getattr(rows, method)(centres)


def _score(block: Any, weights: Any, centres: NDArray[Any], place: _Place) -> float:
    with place.rows(block) as rows:
        return rows.score(centres, weights) if weights is None or weights.any() else 0.0
