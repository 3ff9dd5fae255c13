"""The encodings in plain PyTorch, from the core's `encoding_layout()`. They are for tracing."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from smalt.tcnn._export.grid import Grid


def plain_encoding(
    layout: Mapping[str, Any], columns: int, params: Tensor, max_level: int | None
) -> nn.Module:
    """It pads its features to `columns`, and its parameters are the first of `params`."""
    if layout["kind"] == "grid":
        return Grid(layout, columns, params, max_level)
    if "parts" in layout:
        return Composite(layout, columns, params, max_level)
    return _FIXED[layout["kind"]](layout, columns)


class _Fixed(nn.Module):
    """An encoding without parameters. It pads with ones."""

    pads_in_front = False

    def __init__(self, layout: Mapping[str, Any], columns: int) -> None:
        super().__init__()
        self.layout, self.padding = layout, columns - layout["width"]

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        sides = (self.padding, 0) if self.pads_in_front else (0, self.padding)
        y = self.features(x).flatten(1)
        return nn.functional.pad(y, sides, value=1.0) if self.padding else y


class Identity(_Fixed):
    def features(self, x: Tensor) -> Tensor:
        scale, offset = map(float, self.layout["map"])
        return x[:, : self.layout["width"]] * scale + offset  # `Empty` has no width.


class Frequency(_Fixed):
    octaves: Tensor

    def __init__(self, layout: Mapping[str, Any], columns: int) -> None:
        super().__init__(layout, columns)
        self.register_buffer("octaves", 2.0 ** torch.arange(layout["count"]))

    def features(self, x: Tensor) -> Tensor:
        half_turns = x.unsqueeze(-1) * self.octaves
        # Whole turns go first, exactly, so high frequencies lose no accuracy.
        angle = (half_turns - 2 * torch.round(0.5 * half_turns)) * math.pi
        return torch.stack([angle.sin(), angle.cos()], -1)


class TriangleWave(_Fixed):
    rates: Tensor
    phases: Tensor

    def __init__(self, layout: Mapping[str, Any], columns: int) -> None:
        super().__init__(layout, columns)
        self.register_buffer("rates", 2.0 ** (torch.arange(layout["count"]) - 1))
        self.register_buffer("phases", torch.arange(layout["count"]) / 4)

    def features(self, x: Tensor) -> Tensor:
        phase = x.unsqueeze(-1) * self.rates + self.phases
        centred = phase - phase.floor() - 0.5
        return torch.where(centred < 0, -centred, centred) * 4 - 1


class OneBlob(_Fixed):
    edges: Tensor

    def __init__(self, layout: Mapping[str, Any], columns: int) -> None:
        super().__init__(layout, columns)
        bins = layout["count"]
        images = torch.tensor([[-bins], [0], [bins]])  # The kernel repeats at x - 1 and x + 1.
        self.register_buffer("edges", images + torch.arange(bins + 1.0))

    def features(self, x: Tensor) -> Tensor:
        u: Tensor = (x.unsqueeze(-1).unsqueeze(-1) * -self.layout["count"] + self.edges).clamp(
            -1.0, 1.0
        )
        square = u * u
        integral = u * ((square * 0.1875 - 0.625) * square + 0.9375)
        return (integral[:, :, :, 1:] - integral[:, :, :, :-1]).sum(2)


class SphericalHarmonics(_Fixed):
    pads_in_front = True

    def features(self, x: Tensor) -> Tensor:
        degree, norms = self.layout["degree"], self.layout["norms"]
        x, y, z = (x[:, axis] * 2 - 1 for axis in range(3))
        zero = z * 0
        cosine, sine, diagonal = zero + 1, zero, 1.0  # Of (x + iy)^m.
        columns = {}
        for m in range(degree):
            legendre, previous = zero + diagonal, zero
            for band in range(m, degree):
                radial = legendre * norms[band * (band + 1) // 2 + m]
                columns[band * band + band - m] = radial * sine
                columns[band * band + band + m] = radial * cosine
                following = (z * legendre * (2 * band + 1) - previous * (band + m)) / (band + 1 - m)
                legendre, previous = following, legendre
            cosine, sine = cosine * x - sine * y, cosine * y + sine * x
            diagonal *= -2 * m - 1
        return torch.stack([columns[index] for index in range(degree * degree)], 1)


class Composite(nn.Module):
    def __init__(
        self, layout: Mapping[str, Any], columns: int, params: Tensor, max_level: int | None
    ) -> None:
        super().__init__()
        self.kind, self.parts = layout["kind"], layout["parts"]
        ends = [part["first_column"] for part in self.parts[1:]] + [columns]
        self.nested = nn.ModuleList(
            plain_encoding(
                part["encoding"],
                end - part["first_column"] if self.kind == "concatenation" else columns,
                params[part["first_parameter"] :],
                max_level,
            )
            for part, end in zip(self.parts, ends, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [
            encoding(x[:, part["first_input"] : part["first_input"] + part["inputs"]])
            for encoding, part in zip(self.nested, self.parts, strict=True)
        ]
        if self.kind == "concatenation":
            return torch.cat(features, 1)
        combined: Tensor = reduce(torch.add if self.kind == "sum" else torch.mul, features)
        return combined


_FIXED: dict[str, type[_Fixed]] = {
    "identity": Identity,
    "frequency": Frequency,
    "triangle_wave": TriangleWave,
    "one_blob": OneBlob,
    "harmonics": SphericalHarmonics,
}
