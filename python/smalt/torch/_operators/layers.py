"""Embeddings, recurrent cells, weight normalisation and gradient scaling."""

import math

import torch
from torch import Tensor

from smalt.torch._operators.registry import implements, own, require, widened

_SUM, _MEAN, _MAX = range(3)


@implements("embedding_dense_backward")
def embedding_backward(
    gradient: Tensor, indices: Tensor, rows: int, padding_index: int, by_frequency: bool
) -> Tensor:
    indices = indices.flatten()
    terms = widened(gradient).reshape(len(indices), gradient.size(-1))
    if by_frequency:
        terms = terms / indices.bincount()[indices, None]
    sums = terms.new_zeros(rows, terms.size(1))
    own.add_rows_(sums, indices, terms)
    if padding_index >= 0:
        sums[padding_index] = 0
    return sums.to(gradient.dtype)


@implements("embedding_renorm_")
def embedding_renorm_(table: Tensor, indices: Tensor, largest: float, order: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    table[indices.flatten()] = torch.where(norms > largest, rows * (largest / (norms + 1e-7)), rows)
    return table


def _first_maxima(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """Zeros for an empty bag. As in PyTorch, a NaN counts only if it comes first in its bag."""
    absent = len(rows)
    places, bags = torch.arange(absent, device=rows.device)[:, None], bags[:, None]
    starts = bags.new_full((count, 1), absent).scatter_reduce_(0, bags, places, "amin")
    keys = rows.detach().masked_fill(rows.isnan(), -math.inf)
    keys.masked_fill_(rows.isnan() & (places == starts.gather(0, bags)), math.inf)
    bags = bags.expand(rows.shape)
    largest = keys.new_full((count, rows.size(1)), -math.inf).scatter_reduce_(0, bags, keys, "amax")
    ties = torch.where(keys == largest.gather(0, bags), places, absent)
    first = bags.new_full(largest.shape, absent).scatter_reduce_(0, bags, ties, "amin")
    return torch.nn.functional.pad(rows, (0, 0, 0, 1)).gather(0, first)


@implements("_embedding_bag", "_embedding_bag_forward_only", traced=True)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding_index: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require(not sparse, "the smalt device has no sparse gradients; use sparse=False")
    require(
        not len(offsets)
        or (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= len(indices)),
        f"offsets must start at 0 and never decrease or pass the input's length, {len(indices)}",
    )
    require(weights is None or weights.dtype == table.dtype, "weights must have the table's dtype")
    indices, count = indices.flatten(), len(offsets) - has_last_offset
    places = torch.arange(len(indices), device=table.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    # Padding goes to one more bag, which is dropped.
    bags = torch.where((indices == padding_index) | (bags < 0), count, bags)
    sizes = bags.new_zeros(count + 1).index_add_(0, bags, torch.ones_like(bags))[:count]
    try:
        rows = widened(torch.embedding(table, indices, -1, by_frequency))
    except IndexError as error:
        raise RuntimeError(f"embedding_bag: {error}") from None
    if weights is not None:
        rows = rows.masked_fill((bags == count)[:, None], 0) * weights.flatten()[:, None]
    if mode == _MAX:
        sums = _first_maxima(rows, bags, count + 1)[:count]
    else:
        sums = rows.new_zeros(count + 1, rows.size(1)).index_add(0, bags, rows)[:count]
    pooled = sums / sizes.clamp(min=1)[:, None] if mode == _MEAN else sums.clone()
    return pooled.to(table.dtype), bags, sizes, sizes.clone()


@implements("_weight_norm_interface", traced=True)
def weight_norm(direction: Tensor, length: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    norms = torch.norm_except_dim(direction, 2, dim)
    return direction * (length / norms), norms


@implements("_amp_foreach_non_finite_check_and_unscale_")
def unscale_(gradients: list[Tensor], overflowed: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        overflowed.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.view(()))


@implements("_amp_update_scale_")
def update_scale_(
    scale: Tensor, streak: Tensor, overflowed: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed, due = overflowed.view(()) != 0, streak.view(()) + 1 == interval
    grown = torch.where(due & (scale * growth).isfinite(), scale * growth, scale)
    streak.copy_(torch.where(failed | due, 0, streak + 1))
    return scale.copy_(torch.where(failed, scale * backoff, grown))
