"""Upsampling and grid sampling. Both weigh a few taps along each dimension."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smalt.torch._operators.registry import aten, implements, require, widened

# The places along one dimension that each output reads, and their weights.
_Taps = list[tuple[Tensor, Tensor | float]]


def _cubic(distance: Tensor, sharpness: float) -> Tensor:
    """Keys's interpolating kernel."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _taps_around(position: Tensor, cubic: bool) -> _Taps:
    below = position.detach().floor()
    fraction = position - below
    if cubic:
        distances = (1 + fraction, fraction, 1 - fraction, 2 - fraction)
        return [(below + k, _cubic(d, -0.75)) for k, d in enumerate(distances, -1)]
    return [(below, 1 - fraction), (below + 1, fraction)]


def _smoothing_taps(centres: Tensor, step: float, size: int, cubic: bool) -> _Taps:
    """The kernel is stretched to the step, so that shrinking does not alias."""
    stretch = max(step, 1)
    radius = (2 if cubic else 1) * stretch
    first = (centres - radius + 0.5).floor()
    places = first + torch.arange(2 * math.ceil(radius) + 1, device=centres.device)[:, None]
    distance = (places + 0.5 - centres).abs() / stretch
    weights = _cubic(distance, -0.5) if cubic else (1 - distance).clamp(min=0)
    weights = weights * ((places >= 0) & (places < size))
    return list(zip(places, weights / weights.sum(0), strict=True))


def _taps(
    name: str, size: int, count: int, corners: bool, scale: float | None, like: Tensor
) -> _Taps:
    outputs = torch.arange(count, device=like.device, dtype=like.dtype)
    step = (
        (size - 1) / max(count - 1, 1) * (count > 1)
        if corners
        else 1 / scale
        if scale
        else size / count
    )
    if "nearest" in name:
        return [(((outputs + 0.5 if "exact" in name else outputs) * step).floor(), 1.0)]
    if name.endswith("_aa"):
        return _smoothing_taps((outputs + 0.5) * step, step, size, "cubic" in name)
    position = outputs * step if corners else (outputs + 0.5) * step - 0.5
    if "cubic" in name:
        return _taps_around(position, True)
    return [(outputs, 1.0)] if size == count else _taps_around(position.clamp(0, size - 1), False)


def _upsample(name: str, x: Tensor, sizes: list[int], *options: Any) -> Tensor:
    require(min(sizes) > 0 and x.dim() == len(sizes) + 2, f"cannot resize {x.shape} to {sizes}")
    corners, scales = "nearest" not in name and options[0], options[-len(sizes) :]
    result = widened(x)
    for dim, (count, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        lines, size = result.movedim(dim, -1), x.size(dim)
        terms = [
            lines.index_select(-1, places.clamp(0, size - 1).long()) * weights
            for places, weights in _taps(name, size, count, corners, scale, result)
        ]
        result = sum(terms[1:], terms[0]).movedim(-1, dim)
    if not x.is_floating_point():
        result = result.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return result.to(x.dtype).contiguous()


for _name in (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *(f"upsample_{kind}d" for kind in ("linear1", "bilinear2", "trilinear3", "bicubic2")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
):
    implements(getattr(aten, _name).default, traced=True)(partial(_upsample, _name))

_ZEROS, _BORDER, _REFLECTION = range(3)
_LINEAR, _NEAREST, _CUBIC = range(3)


def _padded(position: Tensor, size: int, padding: int, corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if corners else (-0.5, size)
        position = span - ((position - low) % max(2 * span, 1) - span).abs() + low
    if padding == _ZEROS:
        return position
    inside = (position > 0) & (position < size - 1)
    return torch.where(inside, position, position.detach().clamp(0, size - 1))


def _grid_taps(coordinate: Tensor, size: int, mode: int, padding: int, corners: bool) -> _Taps:
    position = (coordinate + 1) / 2 * (size - 1) if corners else ((coordinate + 1) * size - 1) / 2
    if mode == _CUBIC:
        return [(_padded(at, size, padding, corners), w) for at, w in _taps_around(position, True)]
    position = _padded(position, size, padding, corners)
    nearest = position.detach().round(), 1 + 0 * position
    return [nearest] if mode == _NEAREST else _taps_around(position, False)


@implements(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, traced=True)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    sizes: Sequence[int] = x.shape[2:]
    require(
        grid.dim() == x.dim() and len(grid) == len(x) and grid.size(-1) == len(sizes),
        f"grid_sampler(): a grid of {grid.shape} does not suit an input of {x.shape}",
    )
    coordinates = reversed(widened(grid).flatten(1, -2).unsqueeze(1).unbind(-1))
    taps = [
        _grid_taps(c, size, mode, padding, corners)
        for c, size in zip(coordinates, sizes, strict=True)
    ]
    planes = widened(x).flatten(2)
    terms: list[Tensor] = []
    for corner in itertools.product(*taps):
        offset: Any = 0
        weight: Any = 1
        for (place, factor), size in zip(corner, sizes, strict=True):
            inside = (place >= 0) & (place < size)
            offset, weight = (
                offset * size + torch.where(inside, place, 0).long(),
                weight * factor * inside,
            )
        terms.append(planes.gather(2, offset.expand(-1, x.size(1), -1)) * weight)
    return sum(terms[1:], terms[0]).to(x.dtype).view(*x.shape[:2], *grid.shape[1:-1])
