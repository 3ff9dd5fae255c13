"""Upsampling and grid sampling. Both weigh a few taps along each dimension."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smalt.torch._operators.registry import implements, require, widened

# The places along one dimension that each output reads, and their weights.
_Taps = list[tuple[Tensor, Tensor]]


def _cubic(distance: Tensor, sharpness: float) -> Tensor:
    """Keys's interpolating kernel."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return torch.where(distance < 1, near, torch.where(distance >= 2, 0, far))


def _taps_around(position: Tensor, cubic: bool) -> _Taps:
    below = position.detach().floor()
    fraction = position - below
    if cubic:
        distances = (1 + fraction, fraction, 1 - fraction, 2 - fraction)
        return [(below + k, _cubic(d, -0.75)) for k, d in enumerate(distances, -1)]
    return [(below, 1 - fraction), (below + 1, fraction)]


def _smoothing_taps(centres: Tensor, step: float, size: int, cubic: bool) -> _Taps:
    """The kernel is stretched to the step, so that shrinking does not alias. Taps outside the
    kernel or the input read place `size`.
    """
    stretch = max(step, 1)
    radius = (2 if cubic else 1) * stretch
    first, end = ((centres + side + 0.5).floor() for side in (-radius, radius))
    places = first + torch.arange(2 * math.ceil(radius) + 1, device=centres.device)[:, None]
    distance = (places + 0.5 - centres).abs() / stretch
    weights = _cubic(distance, -0.5) if cubic else (1 - distance).clamp(min=0)
    inside = (places >= 0) & (places < end.clamp(max=size))
    weights = weights * inside
    return list(zip(places.where(inside, size), weights / weights.sum(0), strict=True))


def _step(size: int, count: int, corners: bool, scale: float | None) -> float:
    if corners:
        return (size - 1) / max(count - 1, 1) * (count > 1)
    return 1 / scale if scale and scale > 0 else size / count


def _nearest(exact: bool, x: Tensor, sizes: list[int], *scales: float | None) -> Tensor:
    _require_resizable(x, sizes)
    # PyTorch's CPU has two kernels. That for small or channels-last images places its taps in
    # float32, and ignores the scale where a size stays or doubles.
    by_pixel = (len(sizes) == 2 and sum(sizes) <= 128) or (
        len(sizes) > 1 and x.size(1) > 3 and x.movedim(1, -1).is_contiguous()
    )
    result = widened(x) if x.requires_grad else x
    dtype = torch.float64 if x.dtype == torch.float64 and not by_pixel else torch.float32
    for dim, (count, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        size = x.size(dim)
        whole = by_pixel and not exact and count in (size, 2 * size)
        outputs = torch.arange(count, device=x.device, dtype=dtype) + exact / 2
        places = outputs * _step(size, count, False, None if whole else scale)
        result = result.index_select(dim, places.float().long().clamp(max=size - 1))
    return result.to(x.dtype)


def _require_resizable(x: Tensor, sizes: list[int]) -> None:
    require(
        x.dim() == len(sizes) + 2 and min(*sizes, *x.shape[1:]) > 0,
        f"cannot resize {list(x.shape)} to {sizes}: only the batch may be empty",
    )


def _taps(name: str, size: int, count: int, step: float, corners: bool, like: Tensor) -> _Taps:
    outputs = torch.arange(count, device=like.device, dtype=like.dtype)
    if name.endswith("_aa"):
        return _smoothing_taps((outputs + 0.5) * step, step, size, "cubic" in name)
    position = outputs * step if corners else (outputs + 0.5) * step - 0.5
    if "cubic" in name:
        return _taps_around(position, True)
    return _taps_around(position.clamp(min=0), False)


def _upsample(
    name: str, x: Tensor, sizes: list[int], corners: bool, *scales: float | None
) -> Tensor:
    _require_resizable(x, sizes)
    result, smooths = widened(x), name.endswith("_aa")
    for dim, (count, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        lines, size = result.movedim(dim, -1), x.size(dim)
        if size == count and (smooths or "linear" in name):
            continue
        if smooths:  # Unlike a weight of zero, a value of zero spreads no infinity.
            lines = torch.nn.functional.pad(lines, (0, 1))
        taps = _taps(name, size, count, _step(size, count, corners, scale), corners, result)
        terms = [
            lines.index_select(-1, places.clamp(0, lines.size(-1) - 1).long()) * weights
            for places, weights in taps
        ]
        result = sum(terms[1:], terms[0]).movedim(-1, dim)
    if not x.is_floating_point():
        result = result.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return result.to(x.dtype, copy=result is x).contiguous()


for _rank in "123":
    implements(f"upsample_nearest{_rank}d", traced=True)(partial(_nearest, False))
    implements(f"_upsample_nearest_exact{_rank}d", traced=True)(partial(_nearest, True))
for _name in (
    *(f"upsample_{kind}d" for kind in ("linear1", "bilinear2", "trilinear3", "bicubic2")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
):
    implements(_name, traced=True)(partial(_upsample, _name))

_ZEROS, _BORDER, _REFLECTION = range(3)
_LINEAR, _NEAREST, _CUBIC = range(3)


def _padded(position: Tensor, size: int, padding: int, corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if corners else (-0.5, size)
        position = span - ((position - low) % max(2 * span, 1) - span).abs() + low
    if padding == _ZEROS:
        return position
    inside = (position > 0) & (position < size - 1)
    return torch.where(inside, position, position.detach().nan_to_num(0).clamp(0, size - 1))


def _grid_taps(coordinate: Tensor, size: int, mode: int, padding: int, corners: bool) -> _Taps:
    position = (coordinate + 1) / 2 * (size - 1) if corners else ((coordinate + 1) * size - 1) / 2
    if mode == _CUBIC:
        return [(_padded(at, size, padding, corners), w) for at, w in _taps_around(position, True)]
    position = _padded(position, size, padding, corners)
    if mode == _LINEAR:
        return _taps_around(position, False)
    # A weight of 1, through which the grid gets a gradient of zeros and not None.
    return [
        (
            position.detach().round(),
            position.masked_fill(position.new_ones((), dtype=torch.bool), 1),
        )
    ]


@implements("grid_sampler_2d", "grid_sampler_3d", traced=True)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    sizes: Sequence[int] = x.shape[2:]
    require(
        grid.dim() == x.dim() and len(grid) == len(x) and grid.size(-1) == len(sizes),
        f"grid_sampler(): a grid of {grid.shape} does not suit an input of {x.shape}",
    )
    require(all(sizes), f"grid_sampler(): an input of {list(x.shape)} has no pixels")
    require(x.dtype == grid.dtype, f"grid_sampler(): got {x.dtype} and a grid of {grid.dtype}")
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
        inside: Any = True
        for (place, factor), size in zip(corner, sizes, strict=True):
            inside = inside & (place >= 0) & (place < size)
            offset, weight = offset * size + place.where(inside, 0).long(), weight * factor
        # A weight of zero would not hide an infinity. A place that is not finite gives NaN in an
        # image and zero in a volume, as on the CPU.
        values = planes.gather(2, offset.expand(-1, x.size(1), -1))
        terms.append(
            values.where(inside, 0) * (weight if x.dim() == 4 else weight.where(inside, 0))
        )
    return sum(terms[1:], terms[0]).to(x.dtype).view(*x.shape[:2], *grid.shape[1:-1])
