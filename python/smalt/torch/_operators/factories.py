"""Tensors that are made from numbers alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from smalt.torch._operators.registry import implements, require


def _triangle_indices(
    triangle: Any,
    rows: int,
    columns: int,
    diagonal: int,
    dtype: Any,
    _layout: Any,
    device: Any,
    _pinned: Any,
) -> Any:
    require(min(rows, columns) >= 0, f"sizes must not be negative, but are {rows} and {columns}")
    inside = triangle(torch.ones(rows, columns, dtype=torch.bool, device=device), diagonal)
    return inside.nonzero().T.to(dtype or torch.int64).contiguous()


implements("tril_indices")(partial(_triangle_indices, torch.tril))
implements("triu_indices")(partial(_triangle_indices, torch.triu))


def _evenly(start: float, end: float, count: int, out: Tensor) -> Tensor:
    require(count >= 0, "number of steps must be non-negative")
    if not out.is_floating_point():
        start, end = (int(torch.full((), x, dtype=out.dtype, device="cpu")) for x in (start, end))
    wide = torch.get_device_module("smalt").get_device_properties(out.device).has_float64
    places = torch.arange(count, device=out.device, dtype=torch.float64 if wide else torch.float32)
    step = (end - start) / max(count - 1, 1)
    # Each half counts from its own end, so that both ends are exact.
    return torch.where(
        places < max(count // 2, 1), start + step * places, end - step * (count - 1 - places)
    )


@implements("linspace.out")
def linspace(start: float, end: float, count: int, out: Tensor) -> Tensor:
    values = _evenly(start, end, count, out)
    return out.resize_(count).copy_(values)


@implements("logspace.out")
def logspace(start: float, end: float, count: int, base: float, out: Tensor) -> Tensor:
    exponents = _evenly(start, end, count, out)
    values = base**exponents
    if float(base).is_integer():  # A GPU's pow can fall just short of a whole power.
        values = torch.where((exponents >= 0) & (exponents.frac() == 0), values.round(), values)
    return out.resize_(count).copy_(values)


@implements("eye.m_out")
def eye(rows: int, columns: int, out: Tensor) -> Tensor:
    require(min(rows, columns) >= 0, f"sizes must not be negative, but are {rows} and {columns}")
    out.resize_(rows, columns).zero_().diagonal().fill_(1)
    return out


implements("eye.out")(lambda rows, out: eye(rows, rows, out))


@implements("_efficientzerotensor")
def zeros(size: list[int], dtype: torch.dtype, _layout: Any, device: Any, _pinned: Any) -> Tensor:
    return torch.zeros(size, dtype=dtype, device=device)
