"""Losses over class indices, and those that PyTorch's decompositions get wrong at the edges."""

import math

import torch
from torch import Tensor

from smalt.torch._operators.registry import implements, require, widened

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@implements("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    require(x.dtype == target.dtype, f"Found dtype {target.dtype} but expected {x.dtype}")
    require(
        ((x.minimum(target) >= 0) & (x.maximum(target) <= 1)).all(),
        "all elements of input and target should be between 0 and 1",
    )
    p, q = widened(x), widened(target)
    losses = (q - 1) * (-p).log1p().clamp(min=-100) - q * p.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction).to(x.dtype)


@implements("smooth_l1_loss_backward")
def smooth_l1_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    error = widened(x) - target
    slopes = (error / beta).clamp(-1, 1) * gradient
    return (slopes / x.numel() if reduction == _MEAN else slopes).to(x.dtype)


def _hinge(x: Tensor, counts: Tensor) -> Tensor:
    """Unlike `relu`, this drops a NaN."""
    return torch.where(counts & (x > 0), x, 0)


def _classes(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The classes' dimension, indices along it, and whether and how much each sample counts."""
    dim, counted = min(x.dim() - 1, 1), target != ignored
    classes = target.long() * counted
    weights = counted
    if weight is not None:
        weights = weight.index_select(0, classes.flatten()).view(target.shape).where(counted, 0)
    return dim, classes.view(*x.shape[:dim], 1, *x.shape[dim + 1 :]), counted, weights


@implements("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    require(
        target.dtype in (torch.int64, torch.uint8), f"expected int64 targets, not {target.dtype}"
    )
    require(
        x.dim() < 3 or target.shape == (len(x), *x.shape[2:]),
        f"targets of {list(target.shape)} do not suit an input of {list(x.shape)}",
    )
    require(
        weight is None or weight.numel() == x.size(min(x.dim() - 1, 1)),
        "weight tensor should be defined either for all or no classes",
    )
    dim, classes, counted, weights = _classes(x, target, weight, ignored)
    try:
        picked = widened(x.gather(dim, classes)).squeeze(dim)
    except (IndexError, RuntimeError):
        outside = (classes < 0) | (classes >= x.size(dim))
        if not outside.any():
            raise
        raise IndexError(f"Target {int(classes[outside][0])} is out of bounds.") from None
    losses = torch.where(counted, -picked * weights, 0).view(picked.shape)
    if reduction == _NONE and x.dim() > 1:
        return losses.to(x.dtype), x.new_zeros(())
    total = weights.sum(dtype=losses.dtype)
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(x.dtype), total.to(
        x.dtype
    )


@implements("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    dim, classes, counted, weights = _classes(x, target, weight, ignored)
    slopes = -(gradient / total if reduction == _MEAN else gradient) * weights
    slopes = torch.where(counted, slopes, 0).to(x.dtype)
    return x.new_zeros(x.shape).scatter_(dim, classes, slopes.view(classes.shape))


@implements("multi_margin_loss", traced=True)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    require(p in (1, 2), f"only p == 1 and p == 2 are supported, not {p}")
    scores, classes = torch.atleast_2d(x), target.view(-1, 1)
    require(
        scores.dim() == 2 and len(scores) == len(classes), f"{x.shape} does not suit {target.shape}"
    )
    require(
        weight is None or weight.numel() == scores.size(1),
        "weight must have one value for each class",
    )
    others = torch.arange(scores.size(1), device=x.device) != classes
    hinges = _hinge(margin - scores.gather(1, classes) + scores, others) ** p
    losses = hinges.mean(1) if weight is None else hinges.mean(1) * weight[classes[:, 0]]
    return _reduced(losses.view(target.shape), reduction)


@implements("multilabel_margin_loss_forward", traced=True)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    require(x.dim() <= 2 and x.numel() == target.numel(), f"{x.shape} does not suit {target.shape}")
    scores, classes = torch.atleast_2d(x, target)
    require(
        ((classes >= -1) & (classes < scores.size(1))).all(),
        f"targets must be -1 or classes below {scores.size(1)}",
    )
    listed = (classes < 0).cumsum(1) == 0  # A sample's classes end at the first -1.
    classes = classes * listed
    is_target = torch.zeros_like(classes).scatter_add_(1, classes, listed.long()) > 0
    margins = 1 - scores.gather(1, classes)[:, :, None] + scores[:, None]
    losses = _hinge(margins, listed[:, :, None] & ~is_target[:, None]).sum((1, 2)) / scores.size(1)
    return _reduced(losses.view(x.shape[:-1]), reduction), is_target.to(x.dtype).view(target.shape)


@implements("_ctc_loss", "_ctc_loss.Tensor", traced=True)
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
    require(0 <= blank < scores.size(2), f"blank must be one of {scores.size(2)} labels: {blank}")
    require(steps.shape == lengths.shape == scores.shape[1:2], "each sample needs two lengths")
    require(steps.minimum(lengths).min() >= 0, "lengths must not be negative")
    require(
        lengths.sum() == len(targets) if targets.dim() == 1 else lengths.max() <= targets.size(1),
        f"target_lengths do not suit targets of {list(targets.shape)}",
    )
    used = torch.arange(len(scores), device=scores.device)[:, None] < steps
    scores = scores.where(used[:, :, None], -math.inf)  # Padding may hold anything.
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
    mass = scores.exp().sum((0, 2))
    losses = torch.where(losses >= -never / 2, math.inf, losses + (mass - mass.detach()))
    return losses, paths.detach()
