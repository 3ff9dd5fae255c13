"""Random numbers that are functions of uniform and normal ones."""

import math

import torch
from torch import Generator, Tensor

from smalt.torch._operators.registry import implements, require, widened


def _uniform(like: Tensor, generator: Generator | None) -> Tensor:
    """In (0, 1), so that its logarithm is finite."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    values = like.new_empty(like.shape, dtype=dtype).uniform_(generator=generator)
    return values.clamp_(min=torch.finfo(dtype).eps / 4)


def _require_real(x: Tensor, name: str) -> None:
    require(x.is_floating_point(), f"{name} needs a floating-point tensor, but got {x.dtype}")


@implements("bernoulli_.Tensor")
def bernoulli_(x: Tensor, p: Tensor, generator: Generator | None) -> Tensor:
    require(((p >= 0) & (p <= 1)).all(), "probabilities must be in [0, 1]")
    return x.copy_(_uniform(x, generator) < p.to(x.device))


@implements("exponential_")
def exponential_(x: Tensor, rate: float, generator: Generator | None) -> Tensor:
    _require_real(x, "exponential_")
    require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return x.copy_(_uniform(x, generator).log() / -rate)


@implements("geometric_")
def geometric_(x: Tensor, p: float, generator: Generator | None) -> Tensor:
    require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    return x.copy_((_uniform(x, generator).log() / math.log1p(-p)).ceil())


@implements("cauchy_")
def cauchy_(x: Tensor, median: float, width: float, generator: Generator | None) -> Tensor:
    _require_real(x, "cauchy_")
    require(width > 0, f"cauchy_ expects sigma > 0.0, but found sigma={width}")
    return x.copy_(median + width * (math.pi * (_uniform(x, generator) - 0.5)).tan())


@implements("log_normal_")
def log_normal_(x: Tensor, mean: float, deviation: float, generator: Generator | None) -> Tensor:
    _require_real(x, "log_normal_")
    require(deviation > 0, f"log_normal_ expects std > 0.0, but found std={deviation}")
    return x.copy_(widened(x).normal_(mean, deviation, generator=generator).exp())


@implements("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Tensor | float, deviation: Tensor | float, generator: Generator | None) -> Tensor:
    require(torch.as_tensor(deviation >= 0).all(), "normal expects all elements of std >= 0.0")
    noise = torch.as_tensor(mean + deviation).normal_(generator=generator)
    return noise * deviation + mean


@implements("multinomial")
def multinomial(weights: Tensor, count: int, replace: bool, generator: Generator | None) -> Tensor:
    _require_real(weights, "multinomial")
    require(weights.dim() in (1, 2), "prob_dist must be 1 or 2 dim")
    require(
        count > 0 and (replace or count <= weights.size(-1)),
        f"cannot draw {count} of {weights.size(-1)} categories with replacement={replace}",
    )
    weights = widened(weights)
    require(
        ((weights >= 0) & weights.isfinite()).all() & (weights.sum(-1) > 0).all(),
        "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0",
    )
    if count == 1 or not replace:  # The first arrivals in a race of exponential waits.
        speeds = weights / -_uniform(weights, generator).log()
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
    # Sums in parallel round differently, so make sure that an empty category stays empty.
    bounds = (weights.cumsum(-1) * (weights > 0)).cummax(-1).values
    draws = _uniform(weights.new_empty(*weights.shape[:-1], count), generator)
    return torch.searchsorted(bounds, draws * bounds[..., -1:])


@implements("randperm.generator_out")
def randperm(count: int, generator: Generator | None, out: Tensor) -> Tensor:
    require(count >= 0, f"n must be non-negative, got {count}")
    require(out.dtype != torch.bool, "randperm is not implemented for 'Bool'", NotImplementedError)
    most = 2 / torch.finfo(out.dtype).eps if out.is_floating_point() else torch.iinfo(out.dtype).max
    require(count <= most + 1, f"n cannot be greater than {most + 1:.0f} for {out.dtype}")
    keys = out.new_empty(count, dtype=torch.int64).random_(generator=generator)
    return out.resize_(count).copy_(keys.argsort())
