"""Losses over class indices."""

import math

import torch
from torch import Tensor

from smalt.torch._operators.registry import aten, implements, require, widened

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _classes(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor]:
    """The classes' dimension, indices along it, and each sample's weight."""
    dim, counted = min(x.dim() - 1, 1), target != ignored
    classes = target.long() * counted
    if weight is not None:
        counted = counted * weight.index_select(0, classes.flatten()).view(target.shape)
    return dim, classes.view(*x.shape[:dim], 1, *x.shape[dim + 1 :]), counted


@implements(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    require(not target.is_floating_point(), f"expected integer targets, but found {target.dtype}")
    dim, classes, weights = _classes(x, target, weight, ignored)
    outside = (classes < 0) | (classes >= x.size(dim))
    if outside.any():
        raise IndexError(f"Target {int(classes[outside][0])} is out of bounds.")
    picked = widened(x.gather(dim, classes)).squeeze(dim)
    losses = torch.where(weights != 0, -picked * weights, 0).view(picked.shape)
    if reduction == _NONE and x.dim() > 1:
        return losses.to(x.dtype), x.new_zeros(())
    total = weights.sum(dtype=losses.dtype)
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(x.dtype), total.to(
        x.dtype
    )


@implements(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    dim, classes, weights = _classes(x, target, weight, ignored)
    slopes = -(gradient / total if reduction == _MEAN else gradient) * weights
    slopes = torch.where(weights != 0, slopes, 0).to(x.dtype)
    return x.new_zeros(x.shape).scatter_(dim, classes, slopes.view(classes.shape))


@implements(aten.multi_margin_loss.default, traced=True)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    require(p in (1, 2), f"only p == 1 and p == 2 are supported, not {p}")
    scores, classes = torch.atleast_2d(x), target.view(-1, 1)
    require(
        scores.dim() == 2 and len(scores) == len(classes), f"{x.shape} does not suit {target.shape}"
    )
    hinges = (margin - scores.gather(1, classes) + scores).relu().scatter(1, classes, 0) ** p
    losses = hinges.mean(1) if weight is None else hinges.mean(1) * weight[classes[:, 0]]
    return _reduced(losses.view(target.shape), reduction)


@implements(aten.multilabel_margin_loss_forward.default, traced=True)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    require(x.dim() <= 2 and x.numel() == target.numel(), f"{x.shape} does not suit {target.shape}")
    scores, classes = torch.atleast_2d(x, target)
    listed = (classes < 0).cumsum(1) == 0  # A sample's classes end at the first -1.
    classes = classes * listed
    is_target = torch.zeros_like(classes).scatter_add_(1, classes, listed.long()) > 0
    hinges = (1 - scores.gather(1, classes)[:, :, None] + scores[:, None]).relu()
    losses = (hinges * (listed[:, :, None] & ~is_target[:, None])).sum((1, 2)) / scores.size(1)
    return _reduced(losses.view(x.shape[:-1]), reduction), is_target.to(x.dtype).view(target.shape)


@implements(aten._ctc_loss.default, aten._ctc_loss.Tensor, traced=True)
def ctc_loss(
    scores: Tensor,
    targets: Tensor,
    input_lengths: list[int] | Tensor,
    target_lengths: list[int] | Tensor,
    blank: int,
    _zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """The forward recursion over labels with blanks between them."""
    steps, lengths = (
        torch.as_tensor(n, device=scores.device) for n in (input_lengths, target_lengths)
    )
    require(int(steps.max()) <= len(scores), f"input_lengths exceed the {len(scores)} steps given")
    present = torch.arange(int(lengths.max()), device=scores.device) < lengths[:, None]
    labels = present.new_full((len(present), 2 * present.size(1) + 1), blank, dtype=torch.int64)
    targets = targets.to(scores.device, torch.int64)
    labels[:, 1::2][present] = (
        targets if targets.dim() == 1 else targets[:, : present.size(1)][present]
    )

    never = torch.finfo(scores.dtype).min / 4  # Finite, so that no gradient is NaN.
    emissions = scores.gather(2, labels.expand(len(scores), -1, -1)).clamp(min=never)
    repeats = labels == labels.roll(2, 1)
    paths = scores.new_full(labels.shape, never)
    paths[:, 0] = 0
    for step, emitted in enumerate(emissions):
        padded = torch.nn.functional.pad(paths, (2, 0), value=never)
        ways = torch.stack([paths, padded[:, 1:-1], padded[:, :-2].masked_fill(repeats, never)])
        paths = torch.where(
            (step < steps)[:, None], (ways.logsumexp(0) + emitted).clamp(min=never), paths
        )
    ends = torch.stack([2 * lengths, 2 * lengths + 1], 1)
    losses = -torch.nn.functional.pad(paths, (1, 0), value=never).gather(1, ends).logsumexp(1)
    # PyTorch's gradient is with respect to scores that log_softmax has yet to normalise.
    used = torch.arange(len(scores), device=scores.device)[:, None] < steps
    mass = (scores.exp().sum(2) * used).sum(0)
    return torch.where(
        losses < -never / 2, losses + (mass - mass.detach()), math.inf
    ), paths.detach()
