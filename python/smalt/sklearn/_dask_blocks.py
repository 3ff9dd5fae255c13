"""Taking a Dask array apart, on no more trust than its blocks earn.

Dask never compares a block with the chunks and the dtype that its array declares. Only calls that
arrays have with and without `array.query-planning` are used here.
"""

import uuid
from typing import Any

import numpy as np


def checked(array: Any, dtype: str, what: str) -> Any:
    """The array in `dtype`, with known chunks. A block that belies them raises when it is read."""
    chunks = _known_chunks(array)
    meta = np.empty_like(array._meta, dtype, shape=(0,) * array.ndim)
    return array.map_blocks(
        _checked_block, _Declared(chunks, array.dtype, dtype, what), chunks=chunks, meta=meta
    )


def array_of(frame: Any, dtype: str) -> Any:
    """A DataFrame's or a Series' partitions as the blocks of an array."""
    import dask
    import dask.array
    from dask.core import flatten

    frame = frame.astype(dtype)
    if not dask.config.get("array.query-planning", None):
        return frame.values
    # Under that option Dask has no conversion, and no from_delayed. So this makes an array of the
    # right chunks, and gives it other blocks in the way that persisting it would.
    parts = frame.to_delayed()
    lengths = dask.compute(*map(dask.delayed(len), parts))
    columns = frame._meta.shape[1:]
    unique = uuid.uuid4().int >> 65  # Dask derives the blocks' keys from it.
    mould = dask.array.full(
        (sum(lengths), *columns), unique, chunks=(lengths, *columns), dtype=dtype
    )
    graph = dict(parts[0].__dask_graph__())  # All the partitions share it.
    for key, part in zip(flatten(mould.__dask_keys__()), parts, strict=True):
        graph[key] = (np.asarray, part.key)
    rebuild, arguments = mould.__dask_postpersist__()
    return rebuild(graph, *arguments)


def blocks_of(array: Any) -> list[Any]:
    """A Delayed for each block, in row-major order."""
    from dask.core import flatten
    from dask.delayed import Delayed
    from dask.highlevelgraph import HighLevelGraph

    if hasattr(array, "to_delayed"):
        return list(array.to_delayed().ravel())
    layer = f"blocks-{array.name}"
    graph = HighLevelGraph.from_collections(layer, dict(array.__dask_graph__()))
    return [Delayed(key, graph, layer=layer) for key in flatten(array.__dask_keys__())]


class _Declared:
    """Not a tuple, which Dask would take for a task or a key."""

    def __init__(
        self, chunks: tuple[tuple[int, ...], ...], given: Any, dtype: str, what: str
    ) -> None:
        self.chunks, self.given, self.dtype, self.what = chunks, given, dtype, what


def _checked_block(block: Any, declared: _Declared, block_id: Any = None) -> Any:
    name = f"block {block_id} of {declared.what}"
    shape = tuple(sizes[at] for sizes, at in zip(declared.chunks, block_id, strict=True))
    if np.shape(block) != shape:
        raise ValueError(
            f"{name} has shape {np.shape(block)}, but its Dask array declares {shape}; give "
            "map_blocks the true chunks, or call compute_chunk_sizes()"
        )
    if not hasattr(block, "dtype"):  # A DataFrame, say.
        block = np.asarray(block)
    if block.dtype != declared.given and not np.can_cast(block.dtype, declared.dtype):
        raise ValueError(
            f"{name} has dtype {block.dtype}, but its Dask array declares {declared.given}; give "
            "map_blocks the true dtype"
        )
    return block.astype(declared.dtype, copy=False)


def _known_chunks(array: Any) -> tuple[tuple[int, ...], ...]:
    if not np.isnan(array.shape).any():
        return tuple(array.chunks)
    import dask

    shapes = dask.compute(*map(dask.delayed(np.shape), blocks_of(array)))
    grid = np.reshape([(*shape, 0, 0)[: array.ndim] for shape in shapes], (*array.numblocks, -1))
    edges = (np.moveaxis(grid[..., axis], axis, 0) for axis in range(array.ndim))
    return tuple(tuple(edge.reshape(len(edge), -1)[:, 0].tolist()) for edge in edges)
