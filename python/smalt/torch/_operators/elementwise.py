"""Elementwise operators that are rare enough to be made of several launches."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smalt.torch._operators.registry import implements, require, widened

_INTEGER_OF_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _as_real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


@implements("angle")
def angle(x: Tensor) -> Tensor:
    x = _as_real(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@implements("conj_physical")
def conj_physical(x: Tensor) -> Tensor:
    return x.clone()


@implements("special_spherical_bessel_j0")
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return (x.sin() / x).masked_fill(x == 0, 1).masked_fill(x.isinf(), 0)


@implements("round.decimals")
def round_decimals(x: Tensor, decimals: int) -> Tensor:
    wide, scale = widened(x), 10.0 ** abs(decimals)
    rounded = (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale
    return rounded.to(x.dtype)


@implements("nextafter")
def nextafter(x: Tensor, toward: Tensor) -> Tensor:
    dtype = torch.result_type(x, toward)
    require(dtype.is_floating_point, f"nextafter is not implemented for {dtype}")
    device = toward.device if x.is_cpu else x.device
    x, toward = torch.broadcast_tensors(x.to(device, dtype), toward.to(device, dtype))
    x = torch.where(x == 0, x.copysign(toward), x)
    bits = x.view(_INTEGER_OF_WIDTH[dtype.itemsize])
    moved = torch.where((toward > x) != x.signbit(), bits + 1, bits - 1).view(dtype)
    return torch.where(
        x == toward, toward, torch.where((x + toward).isnan() & (x != -toward), math.nan, moved)
    )


@implements("frexp.Tensor")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    require(x.is_floating_point(), "torch.frexp() only supports floating-point dtypes")
    wide = widened(x)
    ordinary = wide.isfinite() & (wide != 0)
    exponent = torch.where(ordinary, wide.abs().log2().floor(), 0)
    half = (exponent / 2).floor()  # The whole power may not be representable.
    mantissa = wide * (-half).exp2() * (half - exponent).exp2()
    too_large = ordinary & (mantissa.abs() >= 1)
    return torch.where(too_large, mantissa / 2, mantissa).to(x.dtype), (exponent + too_large).int()


@implements("ldexp.Tensor", direct=True)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """PyTorch's own version has a kernel for integer exponents that it cannot find here."""
    if exponent.is_floating_point() or not x.is_floating_point():
        return x * 2.0**exponent
    # In three steps, since the whole power may not be representable.
    wide = widened(x)
    most = 1000 if wide.dtype == torch.float64 else 120
    whole = exponent.to(x.device, wide.dtype).clamp(-3 * most, 3 * most)
    third = (whole / 3).trunc()
    return (wide * (whole - 2 * third).exp2() * third.exp2() * third.exp2()).to(x.dtype)


@implements("logit_backward")
def logit_backward(gradient: Tensor, x: Tensor, margin: float | None) -> Tensor:
    low, outside = (0, math.nan) if margin is None else (margin, 0)
    slopes = gradient / (widened(x) * (1 - widened(x)))
    return slopes.masked_fill((x < low) | (x > 1 - low), outside).to(gradient.dtype)


@implements("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    require(order >= 0, "polygamma(n, x) does not support negative n.")
    if order == 0:
        return x.digamma()
    factor = (-1) ** (order + 1) * math.gamma(order + 1)
    result: Tensor = factor * torch.special.zeta(order + 1, _as_real(x))
    return result


def _shifted_chebyshev(plain: Any, x: Tensor, degree: Tensor) -> Any:
    return plain(2 * _as_real(x) - 1, degree)


for _kind in "tuvw":
    implements(f"special_shifted_chebyshev_polynomial_{_kind}")(
        partial(_shifted_chebyshev, getattr(torch.special, f"chebyshev_polynomial_{_kind}"))
    )


@implements("hardshrink_backward", "softshrink_backward")
def shrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return gradient.masked_fill(x.abs() <= limit, 0)


@implements("tril")
def tril(x: Tensor, diagonal: int) -> Tensor:
    return x.masked_fill(_diagonals(x) > diagonal, 0)


@implements("triu")
def triu(x: Tensor, diagonal: int) -> Tensor:
    return x.masked_fill(_diagonals(x) < diagonal, 0)


def _diagonals(x: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows[:, None]


@implements("isin.Scalar_Tensor")
def has_number(number: float, x: Tensor, _unique: bool, invert: bool) -> Tensor:
    return (x == number).any() != invert


@implements("equal")
def equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool((one == other).all())


@implements("_assert_async", "_assert_async.msg")
def assert_true(condition: Tensor, message: str = "Expected a nonzero value, but got zero") -> None:
    require(bool(condition), message)
