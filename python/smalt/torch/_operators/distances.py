"""The p-norm distances between rows."""

import math

import torch
from torch import Tensor

from smalt.torch._operators.registry import implements


def _norms(differences: Tensor, p: float) -> Tensor:
    if p == 0:  # Unlike a vector's, this norm keeps a NaN.
        return differences.abs().ceil().clamp(max=1).sum(-1)
    if differences.size(-1) == 0:
        return differences.sum(-1)
    if p == math.inf:  # And this one drops it.
        return differences.abs().nan_to_num(0, math.inf).amax(-1)
    norms: Tensor = torch.linalg.vector_norm(differences, p, -1)
    return norms


def _slopes(gradient: Tensor, differences: Tensor, p: float, norms: Tensor) -> Tensor:
    """The gradient of the differences. Each of several largest ones gets all of it."""
    if p == 0:
        return torch.zeros_like(differences)
    slopes, norms = gradient.unsqueeze(-1) * differences.sign(), norms.unsqueeze(-1)
    if p == 1:
        return slopes
    if p == math.inf:
        return slopes * (differences.abs() == norms)
    return (slopes * (differences.abs() / norms) ** (p - 1)).masked_fill(differences == 0, 0)


@implements("_cdist_forward")
def cdist(one: Tensor, other: Tensor, p: float, _mode: int | None) -> Tensor:
    return _norms(one.unsqueeze(-2) - other.unsqueeze(-3), p)


@implements("_cdist_backward")
def cdist_backward(gradient: Tensor, one: Tensor, other: Tensor, p: float, norms: Tensor) -> Tensor:
    return _slopes(gradient, one.unsqueeze(-2) - other.unsqueeze(-3), p, norms).sum(-2)


@implements("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _norms(x[first] - x[second], p)


@implements("_pdist_backward")
def pdist_backward(gradient: Tensor, x: Tensor, p: float, norms: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    slopes = _slopes(gradient, x[first] - x[second], p, norms)
    return torch.zeros_like(x).index_add_(0, first, slopes).index_add_(0, second, -slopes)
