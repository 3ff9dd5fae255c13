"""Dask arrays, whose rows stay on the workers.

The core runs the fit in this process, and sends each step to the blocks as a request in bytes. A
reply depends on the request and the block's rows alone, so Dask may move a block, spill it, or
compute it again after losing a worker, as it would any other result.
"""

import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import validate_data

import smalt
from smalt import _arrays, _core, _devices
from smalt.sklearn._inputs import Rows, check_shape

_FAN_IN = 16  # Replies merge on the workers, so that this process gets one.


def is_dask(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


class DaskRows:
    """X in blocks of whole rows, none of them empty, in the type of the work."""

    def __init__(self, X: Any, estimator: Any = None, *, reset: bool = False) -> None:
        X = _with_known_chunks(X)
        check_shape(list(X.shape))
        if X.dtype.kind not in "fiub":
            raise ValueError(f"X has dtype {X.dtype}; give a Dask array of real numbers")
        if estimator is not None:
            shape_alone = np.broadcast_to(0.0, X.shape)
            validate_data(estimator, shape_alone, reset=reset, skip_check_array=True)
        self.count, self.columns = X.shape
        self.dtype = "float32" if X.dtype == np.float32 else "float64"
        self.sizes = tuple(size for size in X.chunks[0] if size)
        self.values = X.rechunk((self.sizes, -1)).astype(self.dtype)
        self._place = _Place()

    def remote(self, sample_weight: Any, clusters: int) -> _core.RemoteRows:
        """Computes the blocks, which the cluster holds for as long as the result lives."""
        import dask

        firsts = np.cumsum((0, *self.sizes[:-1])).tolist()
        blocks = dask.persist(
            *(
                _task(_Block, values, weights, first, clusters, self._place)
                for (values, weights), first in zip(self._pairs(sample_weight), firsts, strict=True)
            )
        )

        def ask(request: bytes, indices: Sequence[int]) -> bytes:
            shared = dask.delayed(request, name=f"request-{uuid.uuid4().hex}")
            replies = [_task(_Block.answer, blocks[index], shared) for index in indices]
            while len(replies) > 1:
                groups = (replies[at : at + _FAN_IN] for at in range(0, len(replies), _FAN_IN))
                replies = [_task(_merge, group, self.dtype) for group in groups]
            return bytes(replies[0].compute())

        return _core.RemoteRows(
            list(self.sizes), self.columns, self.dtype, sample_weight is not None, ask
        )

    def predict(self, centres: NDArray[Any]) -> Any:
        return self.values.map_blocks(
            _answer, centres, "predict", self._place, drop_axis=1, meta=self._like(1, np.int32)
        )

    def transform(self, centres: NDArray[Any]) -> Any:
        chunks = (self.sizes, (len(centres),))
        meta = self._like(2, np.result_type(self.dtype, centres))
        return self.values.map_blocks(
            _answer, centres, "transform", self._place, chunks=chunks, meta=meta
        )

    def score(self, centres: NDArray[Any], sample_weight: Any) -> float:
        scores = [_task(_score, *pair, centres, self._place) for pair in self._pairs(sample_weight)]
        return float(_task(sum, scores).compute())

    def _like(self, dimensions: int, dtype: Any) -> Any:
        return np.empty_like(self.values._meta, dtype, shape=(0,) * dimensions)

    def _pairs(self, sample_weight: Any) -> list[tuple[Any, Any]]:
        """Each block of rows with its weights."""
        import dask.array

        blocks = self.values.to_delayed().ravel()
        if sample_weight is None:
            return [(block, None) for block in blocks]
        weights = _with_known_chunks(dask.array.asarray(sample_weight))
        if weights.shape not in ((), (self.count,)):
            raise ValueError(f"sample_weight.shape == {weights.shape}, expected ({self.count},)!")
        chunks = None if weights.ndim else (self.sizes,)
        weights = dask.array.broadcast_to(weights, (self.count,), chunks)
        weights = weights.rechunk((self.sizes,)).astype(self.dtype)
        return list(zip(blocks, weights.to_delayed(), strict=True))


class _Place:
    """Carries the caller's `use_device` to a worker, which otherwise chooses for itself."""

    def __init__(self) -> None:
        self.device = _devices._selected.get()
        self.version = smalt.__version__

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self.version != smalt.__version__:
            raise RuntimeError(
                f"a Dask worker has Smalt {smalt.__version__} and the client {self.version}; "
                "install the same version on both"
            )
        if self.device == "auto":
            yield
        else:
            with smalt.use_device(self.device):
                yield


class _Block:
    """A worker's rows during one fit. What it has learnt is only a cache, and is not pickled."""

    def __init__(self, values: Any, weights: Any, first: int, clusters: int, place: _Place) -> None:
        self._values, self._weights = values, weights
        self._first, self._clusters, self._place = first, clusters, place

    def answer(self, request: bytes) -> bytes:
        return self._native.answer(request)

    @cached_property
    def _native(self) -> _core.RemoteBlock:
        with self._place.entered():
            rows = Rows(self._values)
            device = rows.prepare_fit(self._clusters)
        weights = None if self._weights is None else _arrays.borrow(self._weights, "sample_weight")
        return _core.RemoteBlock.create(device, rows.array, weights, self._first)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Block, (self._values, self._weights, self._first, self._clusters, self._place)

    def __sizeof__(self) -> int:
        """Tells the scheduler to bring requests to the rows, and not the reverse."""
        return int(self._values.nbytes)


def _task(function: Callable[..., Any], *arguments: Any) -> Any:
    return sys.modules["dask"].delayed(function, pure=False)(*arguments)


def _with_known_chunks(array: Any) -> Any:
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _merge(replies: list[bytes], dtype: str) -> bytes:
    return _core.merge_replies(replies, dtype)


def _answer(block: Any, centres: NDArray[Any], method: str, place: _Place) -> Any:
    with place.entered():
        return getattr(Rows(block), method)(centres)


def _score(block: Any, weights: Any, centres: NDArray[Any], place: _Place) -> float:
    with place.entered():
        return Rows(block).score(centres, weights) if weights is None or weights.any() else 0.0
