"""Embeddings, recurrent cells, weight normalisation and gradient scaling."""

import torch
from torch import Tensor

from smalt.torch._operators.registry import aten, implements, own, require, widened

_SUM, _MEAN, _MAX = range(3)


@implements(aten.embedding_dense_backward.default)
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


@implements(aten.embedding_renorm_.default)
def embedding_renorm_(table: Tensor, indices: Tensor, largest: float, order: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    table[indices.flatten()] = torch.where(norms > largest, rows * (largest / (norms + 1e-7)), rows)
    return table


@implements(aten._embedding_bag.default, aten._embedding_bag_forward_only.default, traced=True)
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
    require(not len(offsets) or offsets[0] == 0, "offsets[0] has to be 0")
    require(not len(offsets) or offsets[-1] <= len(indices), "offsets[-1] is past the input's end")
    indices, count = indices.flatten(), len(offsets) - has_last_offset
    places = torch.arange(len(indices), device=table.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    # Padding goes to one more bag, which is dropped.
    bags = torch.where((indices == padding_index) | (bags < 0), count, bags)
    sizes = bags.new_zeros(count + 1).index_add_(0, bags, torch.ones_like(bags))[:count]
    rows = widened(torch.embedding(table, indices, -1, by_frequency))
    rows = rows if weights is None else rows * weights.flatten()[:, None]
    sums = rows.new_zeros(count + 1, rows.size(1))
    if mode == _MAX:
        spread = bags[:, None].expand(rows.shape)
        sums = sums.scatter_reduce(0, spread, rows, "amax", include_self=False)[:count]
    else:
        sums = sums.index_add(0, bags, rows)[:count]
    pooled = sums / sizes.clamp(min=1)[:, None] if mode == _MEAN else sums.clone()
    return pooled.to(table.dtype), bags, sizes, sizes.clone()


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@implements(aten._thnn_fused_lstm_cell.default, traced=True)
def lstm_cell(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@implements(aten._thnn_fused_gru_cell.default, traced=True)
def gru_cell(
    inputs: Tensor,
    hidden: Tensor,
    state: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    new, old = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    candidate = (new[2] + (new[0] + old[0]).sigmoid() * old[2]).tanh()
    return candidate + (new[1] + old[1]).sigmoid() * (state - candidate), candidate


@implements(aten._weight_norm_interface.default, traced=True)
def weight_norm(direction: Tensor, length: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    norms = torch.norm_except_dim(direction, 2, dim)
    return direction * (length / norms), norms


@implements(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale_(gradients: list[Tensor], overflowed: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        overflowed.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.view(()))


@implements(aten._amp_update_scale_.default)
def update_scale_(
    scale: Tensor, streak: Tensor, overflowed: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed, due = overflowed.view(()) != 0, streak.view(()) + 1 == interval
    grown = torch.where(due & (scale * growth).isfinite(), scale * growth, scale)
    streak.copy_(torch.where(failed | due, 0, streak + 1))
    return scale.copy_(torch.where(failed, scale * backoff, grown))
