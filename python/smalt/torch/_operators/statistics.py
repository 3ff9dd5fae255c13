"""Moments, order statistics, searching and counting."""

import math
from functools import partial

import torch
from torch import Tensor

from smalt.torch._operators.indexing import compacted
from smalt.torch._operators.registry import implements, own, require, widened

_Dims = list[int] | None


@implements("var_mean.correction")
def var_mean(x: Tensor, dims: _Dims, correction: float | None, keep: bool) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(x, dims, correction, keep)
    return variance.to(x.dtype), mean.to(x.dtype)


@implements("std_mean.correction")
def std_mean(x: Tensor, dims: _Dims, correction: float | None, keep: bool) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(x, dims, correction, keep)
    return variance.sqrt().to(x.dtype), mean.to(x.dtype)


implements("var.correction")(lambda *values: var_mean(*values)[0])
implements("std.correction")(lambda *values: std_mean(*values)[0])


def _moments(x: Tensor, dims: _Dims, correction: float | None, keep: bool) -> tuple[Tensor, Tensor]:
    require(x.is_floating_point(), "std and var only support floating point and complex dtypes")
    mean = widened(x).mean(dims, keepdim=True)
    squares = (x - mean).square().sum(dims, keepdim=keep)
    freedom = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    return squares / max(freedom, 0), mean.view(squares.shape)


def _running(largest: bool, x: Tensor, values: Tensor, places: Tensor, dim: int) -> None:
    values.copy_(own.running_extreme(x, dim, largest))
    lines, extremes, places = (torch.atleast_1d(t).movedim(dim, -1) for t in (x, values, places))
    records = (lines == extremes) | lines.isnan()
    places.copy_(
        own.running_extreme(records * torch.arange(lines.size(-1), device=x.device), -1, True)
    )


implements("_cummax_helper")(partial(_running, True))
implements("_cummin_helper")(partial(_running, False))


def _sorted_lines(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    lines = torch.atleast_1d(x).movedim(dim, -1)
    require(lines.size(-1), f"Expected reduction dim {dim} to have non-zero size.", IndexError)
    values, origins = lines.sort(stable=True)
    return values, origins


def _at_rank(
    ordered: tuple[Tensor, Tensor], rank: Tensor, x: Tensor, dim: int, keep: bool
) -> tuple[Tensor, Tensor]:
    values, origins = (part.gather(-1, rank.unsqueeze(-1)).squeeze(-1) for part in ordered)
    return (
        (values.unsqueeze(dim), origins.unsqueeze(dim)) if keep and x.dim() else (values, origins)
    )


@implements("kthvalue", apart=True)
def kthvalue(x: Tensor, k: int, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    ordered = _sorted_lines(x, dim)
    require(1 <= k <= ordered[0].size(-1), "kthvalue(): selected number k out of range")
    return _at_rank(ordered, ordered[1].new_full(ordered[1].shape[:-1], k - 1), x, dim, keep)


def _median(skips_nan: bool, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    ordered = _sorted_lines(x, dim)
    numbers = (~ordered[0].isnan()).sum(-1)
    rank = (numbers - 1).clamp(min=0) // 2
    if not skips_nan:
        rank = torch.where(numbers < ordered[0].size(-1), numbers, rank)
    return _at_rank(ordered, rank, x, dim, keep)


def _median_of_all(skips_nan: bool, x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_full((), math.nan if x.is_floating_point() else 0)
    return _median(skips_nan, x.flatten(), 0, False)[0]


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    implements(f"{_name}.dim")(partial(_median, _skips_nan))
    implements(_name)(partial(_median_of_all, _skips_nan))


@implements("mode")
def mode(x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    ordered = _sorted_lines(x, dim)
    places = torch.arange(ordered[0].size(-1), device=x.device)
    starts = (ordered[0] != ordered[0].roll(1, -1)) * places
    return _at_rank(
        ordered, (places - own.running_extreme(starts, -1, True)).argmax(-1), x, dim, keep
    )


@implements("mode.values")
def mode_into(x: Tensor, dim: int, keep: bool, *outs: Tensor) -> tuple[Tensor, ...]:
    """PyTorch's own version of this form refuses devices that it does not know."""
    pairs = zip(outs, mode(x, dim, keep), strict=True)
    return tuple(out.resize_(result.shape).copy_(result) for out, result in pairs)


@implements("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    edges: Tensor,
    values: Tensor | float,
    int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    require(side in (None, "right") or (side == "left" and not right), f"side cannot be {side!r}")
    if not isinstance(values, Tensor):
        values = edges.new_zeros((), dtype=torch.result_type(edges, values)) + values
    require(
        edges.dim() == 1 or (edges.dim() > 1 and edges.shape[:-1] == values.shape[:-1]),
        f"boundaries of {edges.shape} must be a vector or match values of {values.shape}",
    )
    require(sorter is None or sorter.shape == edges.shape, "sorter must be shaped like boundaries")
    edges = edges if sorter is None else edges.gather(-1, sorter)
    sought = values.flatten() if edges.dim() == 1 else values
    length, counts = edges.size(-1), torch.zeros_like(sought, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        longer = (counts + (1 << bit)).clamp(max=length)
        edge = edges.gather(-1, longer - 1)
        counts = torch.where(
            edge > sought if right or side == "right" else edge >= sought, counts, longer
        )
    return counts.reshape(values.shape).to(torch.int32 if int32 else torch.int64)


@implements("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Tensor | float, edges: Tensor, int32: bool, right: bool) -> Tensor:
    require(edges.dim() == 1, f"boundaries tensor must be 1 dimension, but got {edges.dim()}")
    return searchsorted(edges, values, int32, right)


@implements("isin.Tensor_Tensor")
def is_among(x: Tensor, members: Tensor, _unique: bool, invert: bool) -> Tensor:
    dtype = torch.result_type(x, members)
    require(dtype != torch.bool, "Unsupported input type encountered for isin(): Bool")
    if members.numel() == 0:
        return torch.full_like(x, invert, dtype=torch.bool)
    # Any order serves the search, so unsigned integers can be taken as signed.
    x, members = (
        t.to(dtype) if dtype.is_floating_point else t.to(dtype).long() for t in (x, members)
    )
    ordered = members.flatten().sort().values
    keys = ordered.masked_fill(ordered.isnan(), math.inf) if dtype.is_floating_point else ordered
    places = searchsorted(keys, x, False, False).clamp(max=len(ordered) - 1)
    return (ordered.take(places) == x) != invert


def _unique(
    x: Tensor, dim: int | None, sort: bool, inverse: bool, counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    items = x.flatten() if dim is None else x.movedim(dim, 0)
    require(
        dim is None or math.prod(items.shape[1:]),
        f"unique cannot be applied along dimension {dim} of {list(x.shape)}: another is empty",
    )
    rows = items.reshape(len(items), math.prod(items.shape[1:]))
    order = torch.arange(len(rows), device=x.device)
    for column in reversed(range(rows.size(1) if sort else 0)):
        order = order[rows[order, column].argsort(stable=True)]
    starts = (rows[order] != rows[order.roll(1)]).any(1)
    starts[:1] = True
    distinct = items[compacted(order, starts)]
    numbers = torch.empty_like(order).scatter_(0, order, starts.cumsum(0) - 1)
    # Along a dimension, PyTorch gives both extras whether or not they were asked for.
    inverse, counts, absent = inverse or dim is not None, counts or dim is not None, order[:0]
    return (
        distinct if dim is None else distinct.movedim(0, dim),
        (numbers.view(x.shape) if dim is None else numbers) if inverse else absent.clone(),
        bincount(numbers, None, 0) if counts else absent.clone(),
    )


implements("_unique")(lambda x, _, inverse: _unique(x, None, True, inverse, False)[:2])
implements("_unique2")(lambda x, _, *extras: _unique(x, None, True, *extras))
implements("unique_dim")(lambda x, dim, _, *extras: _unique(x, dim, True, *extras))
implements("unique_dim_consecutive")(lambda x, dim, *more: _unique(x, dim, False, *more))
implements("unique_consecutive")(lambda x, *more: _unique(x, more[2], False, *more[:2]))


@implements("bincount")
def bincount(x: Tensor, weights: Tensor | None, least_length: int) -> Tensor:
    require(
        x.dim() == 1 and not x.is_floating_point() and not (x < 0).any() and least_length >= 0,
        "bincount only supports 1-d non-negative integral inputs.",
    )
    require(weights is None or weights.shape == x.shape, "weights must be shaped like the input")
    if weights is None or len(x) == 0:
        weights = x.new_ones((), dtype=torch.int64).expand(x.shape)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    length = max(least_length, int(x.max()) + 1 if len(x) else 0)
    return weights.new_zeros(length).index_add_(0, x.long(), weights)


@implements("histc")
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high and x.numel():
        low, high = float(x.min()), float(x.max())
    if low == high:
        low, high = low - 1, high + 1
    require(bins > 0, f"histc needs a positive number of bins, not {bins}")
    require(-math.inf < low < high < math.inf, f"torch.histc: range [{low}, {high}] is not valid")
    flat = widened(x).flatten()
    inside = (flat >= low) & (flat <= high)
    places = torch.where(inside, (flat - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return places.new_zeros(bins).index_add_(0, places, inside.long()).to(x.dtype)
