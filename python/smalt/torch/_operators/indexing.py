"""Indexing with tensors and masks, as gathers and scatters along one dimension."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from smalt._core import is_recording
from smalt.torch._operators.registry import aten, implements, own, require


def _from_zero(index: Tensor, size: int, dim: int) -> Tensor:
    """Checks the indices, and counts negative ones from the end."""
    if index.numel() == 0:
        return index.long()
    if is_recording():  # A gather's check is the one kind that replays repeat.
        wrapped = index.long() + ((index < 0) & (index >= -size)) * size
        index.new_zeros(1).expand(size).gather(0, wrapped.flatten())
        return wrapped
    least, most = torch.stack([index.amin(), index.amax()]).tolist()
    bad = least if least < -size else most
    require(
        -size <= bad < size,
        f"index {bad} is out of bounds for dimension {dim} with size {size}",
        IndexError,
    )
    return index.long() if least >= 0 else index.long() + (index < 0) * size


@dataclass(frozen=True)
class _Picked:
    """x[indices] is `lines.index_select(dim, offsets)` in another shape."""

    lines: Tensor  # A view of x, in which one dimension spans all those that are indexed.
    dim: int
    offsets: Tensor
    shape: list[int]

    @property
    def flat_shape(self) -> list[int]:
        return [*self.lines.shape[: self.dim], len(self.offsets), *self.lines.shape[self.dim + 1 :]]


def _integer_indices(x: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    by_dimension: dict[int, Tensor] = {}
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and is_mask:
            require(
                index.shape == x.shape[dim : dim + index.dim()],
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)} at index {dim}",
                IndexError,
            )
            by_dimension |= dict(enumerate(index.to(x.device).nonzero().unbind(1), dim))
        elif index is not None:
            require(
                index.dtype in (torch.int64, torch.int32),
                "tensors used as indices must be long, int, byte or bool tensors",
                IndexError,
            )
            by_dimension[dim] = index.to(x.device)
        dim += index.dim() if index is not None and is_mask else 1
    require(dim <= x.dim(), f"too many indices for tensor of dimension {x.dim()}", IndexError)
    return by_dimension


def _pick(x: Tensor, indices: Sequence[Tensor | None]) -> _Picked:
    require(
        not x.is_cpu, "indices should be either on cpu or on the same device as the indexed tensor"
    )
    chosen = _integer_indices(x, indices)
    try:
        picks = torch.broadcast_shapes(*(index.shape for index in chosen.values()))
    except RuntimeError:
        shapes = [list(index.shape) for index in chosen.values()]
        raise IndexError(f"indexing tensors of shapes {shapes} do not broadcast") from None
    offsets = x.new_zeros((), dtype=torch.int64)
    for dim, index in chosen.items():
        # As on the CPU, indices that move no element need only a dimension that is not empty.
        matters = math.prod(picks) and (x.numel() or not x.size(dim))
        checked = _from_zero(index, x.size(dim), dim) if matters else torch.zeros_like(index)
        offsets = offsets.add(checked, alpha=x.stride(dim))
    kept = [dim for dim in range(x.dim()) if dim not in chosen]
    # Adjacent indices take their dimensions' place; separated ones go first.
    at = min(chosen) if chosen and max(chosen) - min(chosen) < len(chosen) else 0
    sizes, strides = [x.size(d) for d in kept], [x.stride(d) for d in kept]
    span = 1 + sum((x.size(dim) - 1) * x.stride(dim) for dim in chosen)
    span *= all(x.size(dim) for dim in chosen)
    lines = x.as_strided([*sizes[:at], span, *sizes[at:]], [*strides[:at], 1, *strides[at:]])
    return _Picked(lines, at, offsets.flatten(), [*sizes[:at], *picks, *sizes[at:]])


@implements("index.Tensor", direct=True, apart=True)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    picked = _pick(x, indices)
    return aten._unsafe_view(picked.lines.index_select(picked.dim, picked.offsets), picked.shape)  # type: ignore[no-any-return]


@implements("_index_put_impl_")
def index_put_(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, _unsafe: bool
) -> Tensor:
    require(
        values.dtype == x.dtype,
        f"Index put requires the source and destination dtypes match, got {x.dtype} for the "
        f"destination and {values.dtype} for the source.",
    )
    wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.int64
    if (
        accumulate and x.dtype != wide
    ):  # A kernel would widen the view below, which overlaps itself.
        return x.copy_(index_put_(x.to(wide), indices, values.to(wide), True, False))
    picked = _pick(x, indices)
    values = values.to(x.device) if values.dim() == 0 else values
    if values.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
        own.require_apart(x, values)
        values = values.clone()  # PyTorch's check passes whatever is not contiguous.
    values = values.expand(picked.shape).reshape(picked.flat_shape)
    put = picked.lines.index_add_ if accumulate else picked.lines.index_copy_
    put(picked.dim, picked.offsets, values)
    return x


@implements("index_fill_.int_Scalar", "index_fill_.int_Tensor")
def index_fill_(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    require(index.dim() <= 1, "Index has to be a vector/scalar", IndexError)
    require(
        not index.is_floating_point() and index.itemsize > 1, "indices must be integers", IndexError
    )
    lines = torch.atleast_1d(x).movedim(dim, 0)
    index_put_(lines, [index.flatten()], x.new_empty(2).fill_(value)[0], False, False)
    return x


@implements("take", apart=True)
def take(x: Tensor, places: Tensor) -> Tensor:
    require(places.dtype == torch.int64, f"take() needs int64 indices, but got {places.dtype}")
    return index(x.reshape(-1), [places])


@implements("put_")
def put_(x: Tensor, places: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    require(places.dtype == torch.int64, f"put_() needs int64 indices, but got {places.dtype}")
    require(places.numel() == source.numel(), "put_() needs as many indices as values", IndexError)
    flat = index_put_(x.reshape(-1), [places.flatten()], source.flatten(), accumulate, False)
    return x.copy_(flat.view(x.shape))


def compacted(values: Tensor, keep: Tensor) -> Tensor:
    """The elements of a vector for which `keep` is true."""
    ranks = keep.cumsum(0)
    count = int(ranks[-1]) if len(ranks) else 0
    # The others all go to a first place, which is then dropped.
    return values.new_empty(count + 1).scatter_(0, ranks * keep, values)[1:].clone()


@implements("nonzero", apart=True)
def nonzero(x: Tensor) -> Tensor:
    places = compacted(torch.arange(x.numel(), device=x.device), (x != 0).flatten())
    coordinates = places.new_empty(len(places), x.dim())
    for dim in range(x.dim() if len(places) else 0):
        coordinates[:, dim] = places // math.prod(x.shape[dim + 1 :]) % x.size(dim)
    return coordinates


@implements("nonzero_static")
def nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    require(size >= 0, f"nonzero_static: size must not be negative, but is {size}")
    found = nonzero(x)[:size]
    return torch.cat([found, found.new_full((size - len(found), x.dim()), fill_value)])


@implements("masked_select", apart=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype == torch.bool, "masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return compacted(x.flatten(), mask.flatten())


@implements("masked_scatter_")
def masked_scatter_(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(mask.dtype == torch.bool, "masked_scatter_ only supports boolean masks")
    places = nonzero(mask.expand(x.shape).flatten())
    require(len(places) <= source.numel(), "Number of elements of source < number of ones in mask")
    return put_(x, places, source.flatten()[: len(places)], False)


@implements("narrow_copy", direct=True)
def narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    require(dim < x.dim(), f"narrow_copy(): a tensor of {list(x.shape)} has no dimension {dim}")
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@implements("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int | None) -> Tensor:
    require(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat")
    require(repeats.dtype in (torch.int64, torch.int32), "repeats has to be Long or Int tensor")
    require(not (repeats < 0).any(), "repeats can not be negative")
    total = int(repeats.sum())
    require(output_size in (None, total), f"output_size is {output_size}, but should be {total}")
    places = torch.arange(total, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


def _padding_sources(mirror: bool, size: int, before: int, after: int, like: Tensor) -> Tensor:
    places = torch.arange(-before, size + after, device=like.device)
    return size - 1 - (size - 1 - places.abs()).abs() if mirror else places.clamp(0, size - 1)


def _pad(mirror: bool, x: Tensor, padding: list[int]) -> Tensor:
    rank = len(padding) // 2
    require(
        x.dim() - rank in (1, 2) and all(x.shape[-rank - 1 :]),
        f"cannot pad {rank} dimensions of {list(x.shape)}: expected channels, after any batch",
    )
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        require(
            not mirror or max(before, after) < x.size(-back),
            f"Padding {padding} should be less than the corresponding input dimension",
        )
        x = x.index_select(-back, _padding_sources(mirror, x.size(-back), before, after, x))
    return x


def _pad_backward(mirror: bool, gradient: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        shape = list(gradient.shape)
        shape[-back] = x.size(-back)
        sources = _padding_sources(mirror, x.size(-back), before, after, x)
        gradient = gradient.new_zeros(shape).index_add_(-back, sources, gradient)
    return gradient


for _rank in (1, 2, 3):
    for _kind, _mirror in (("reflection", True), ("replication", False)):
        _name = f"{_kind}_pad{_rank}d"
        implements(_name)(partial(_pad, _mirror))
        implements(_name + "_backward")(partial(_pad_backward, _mirror))


@implements("max_unpool2d", "max_unpool3d")
def max_unpool(
    x: Tensor, places: Tensor, size: list[int], *stride_and_padding: list[int]
) -> Tensor:
    require(places.shape == x.shape, f"indices of {places.shape} do not match input of {x.shape}")
    first = x.dim() - len(size)
    require(
        first in (1, 2) and all(x.shape[1:]),
        f"cannot unpool {len(size)} dimensions of {list(x.shape)}: expected channels first",
    )
    for stride in stride_and_padding[:1]:
        require(min(stride) > 0, f"strides should be greater than zero, but got {stride}")
    result = x.new_zeros(*x.shape[:first], *size)
    result.flatten(first).scatter_(first, places.flatten(first), x.flatten(first))
    return result
