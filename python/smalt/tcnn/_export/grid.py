"""A grid in plain PyTorch. It is for tracing.

ONNX has no exclusive or of integers before opset 18, and the TorchScript exporter has none at all.
So hashes are computed a digit at a time, from a table.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_WORD = 2**32
_DIGIT_BITS = 8
_BASE = 2**_DIGIT_BITS

# PCG32, as the Rng hash uses it.
_MULTIPLIER, _INCREMENT, _SEED, _STATES = 6364136223846793005, 3, 1337, 2**64


class Grid(nn.Module):
    """Only the levels below `max_level` are copied."""

    origin: Tensor

    def __init__(
        self, layout: Mapping[str, Any], columns: int, params: Tensor, max_level: int | None
    ) -> None:
        super().__init__()
        levels, features = layout["levels"][:max_level], layout["features"]
        entries = sum(level["entries"] for level in levels)
        self.table = nn.Parameter(params[: entries * features].reshape(entries, features).clone())
        self.register_buffer("origin", torch.tensor(layout["origin"], dtype=torch.float32))
        self.runs = nn.ModuleList(
            _LEVELS[mixing](list(run), layout["interpolation"])
            for mixing, run in itertools.groupby(levels, lambda level: level["mixing"])
        )
        self.padding = columns - len(levels) * features

    def forward(self, x: Tensor) -> Tensor:
        x = x - self.origin
        y = torch.cat([run(x, self.table) for run in self.runs], 1) if self.runs else x[:, :0]
        return nn.functional.pad(y, (0, self.padding)) if self.padding else y


class _Levels(nn.Module):
    """Consecutive levels that mix their coordinates alike. Tensors are (rows, levels, ...)."""

    scales: Tensor
    sides: Tensor
    factors: Tensor
    entries: Tensor
    first_entries: Tensor

    def __init__(self, levels: Sequence[Mapping[str, Any]], interpolation: str) -> None:
        super().__init__()
        self.dims, self.interpolation = len(levels[0]["scales"]), interpolation
        self.register_buffer(
            "scales", torch.tensor([level["scales"] for level in levels], dtype=torch.float32)
        )
        self.register_buffer("sides", torch.arange(1 if interpolation == "nearest" else 2))
        self.register_buffer(
            "factors", torch.tensor([level["factors"] for level in levels])[..., None]
        )
        self.register_buffer("entries", torch.tensor([[level["entries"]] for level in levels]))
        self.register_buffer(
            "first_entries", torch.tensor([[level["first_entry"]] for level in levels])
        )

    def mix(self, coordinates: Tensor) -> Tensor:
        """From (rows, levels, axes, sides) to (rows, levels, corners), which are 32-bit words."""
        terms = coordinates * self.factors % _WORD
        words = terms[:, :, 0]
        for axis in range(1, self.dims):
            words = (terms[:, :, axis].unsqueeze(3) + words.unsqueeze(2)).flatten(2)
        return words % _WORD

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        position = x.unsqueeze(1) * self.scales + 0.5
        floored = position.floor()
        lower = floored.clamp(-(2.0**31), 2.0**31).long().clamp(-(2**31), 2**31 - 1)
        corners = self.mix(lower.unsqueeze(3) + self.sides) % self.entries + self.first_entries
        weights = self._weights(position - floored).unsqueeze(3)
        return (weights * nn.functional.embedding(corners, table)).sum(2).flatten(1)

    def _weights(self, t: Tensor) -> Tensor:
        if self.interpolation == "nearest":
            return 1 + 0 * t.sum(2, keepdim=True)  # NaN passes.
        if self.interpolation == "smoothstep":
            t = t * t * (3 - 2 * t)
        sides = torch.stack([1 - t, t], 3)
        weights = sides[:, :, 0]
        for axis in range(1, self.dims):
            weights = (sides[:, :, axis].unsqueeze(3) * weights.unsqueeze(2)).flatten(2)
        return weights


class _HashedLevels(_Levels):
    exclusive_or: Tensor
    places: Tensor

    def __init__(self, levels: Sequence[Mapping[str, Any]], interpolation: str) -> None:
        super().__init__(levels, interpolation)
        self.size = max(level["entries"] for level in levels)  # Each is a power of two.
        digits, bits = torch.arange(_BASE), max(self.size.bit_length() - 1, 1)
        self.register_buffer("exclusive_or", (digits[:, None] ^ digits).view(-1, 1))
        self.register_buffer("places", 2 ** torch.arange(0, bits, _DIGIT_BITS))

    def mix(self, coordinates: Tensor) -> Tensor:
        digits = _digits(coordinates * self.factors % self.size, self.places)
        return (self.combined(digits) * self.places).sum(3)

    def combined(self, digits: Tensor) -> Tensor:
        """From (rows, levels, axes, sides, digits) to (rows, levels, corners, digits)."""
        found = digits[:, :, 0]
        for axis in range(1, self.dims):
            found = self.xor(digits[:, :, axis].unsqueeze(3), found.unsqueeze(2)).flatten(2, 3)
        return found

    def xor(self, first: Tensor, second: Tensor) -> Tensor:
        return _look_up(self.exclusive_or, first * _BASE + second)


class _RandomLevels(_HashedLevels):
    """A corner's word is PCG32's output after as many draws as its packed coordinates say."""

    shifts: Tensor
    divisors: Tensor
    jumps: Tensor
    jump_offsets: Tensor
    powers: Tensor

    def __init__(self, levels: Sequence[Mapping[str, Any]], interpolation: str) -> None:
        super().__init__(levels, interpolation)
        self.places = _BASE ** torch.arange(4)
        shifts = [divmod(axis * (64 // self.dims), _DIGIT_BITS) for axis in range(self.dims)]
        self.register_buffer("shifts", torch.tensor([[2**bits] for _, bits in shifts]))
        # A divisor that is too large gives the zeros below a shifted coordinate.
        divisors = [
            [[_BASE ** (place - first) if place >= first else 2**62 for place in range(8)]]
            for first, _ in shifts
        ]
        self.register_buffer("divisors", torch.tensor(divisors))
        jumps = [_jump(digit * _BASE**place) for place in range(8) for digit in range(_BASE)]
        self.register_buffer("jumps", torch.tensor(jumps))
        self.register_buffer("jump_offsets", _BASE * torch.arange(8))
        self.register_buffer("powers", 2 ** torch.arange(33)[:, None])

    def mix(self, coordinates: Tensor) -> Tensor:
        draws = self.combined(_digits(coordinates % _WORD * self.shifts, self.divisors))
        jumps = nn.functional.embedding(draws + self.jump_offsets, self.jumps)
        state: Any = _signed((_INCREMENT + _SEED) * _MULTIPLIER + _INCREMENT)
        for place in range(8):  # Products wrap around, as they should.
            state = jumps[:, :, :, place, 0] * state + jumps[:, :, :, place, 1]
        low = state % _WORD
        high = _quotient(state - low, _WORD) % _WORD
        halves = _quotient(low, 2**27) + high % 2**27 * 2**5, _quotient(high, 2**13)
        word = (self.xor(*(_digits(half, self.places) for half in halves)) * self.places).sum(3)
        turn = _quotient(high, 2**27)
        below = _look_up(self.powers, turn)
        rotated: Tensor = _quotient(word, below) + word % below * _look_up(self.powers, 32 - turn)
        return rotated


def _look_up(column: Tensor, indices: Tensor) -> Tensor:
    """torch.fx cannot trace a subscript of a buffer."""
    return nn.functional.embedding(indices, column).squeeze(-1)


def _quotient(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return torch.div(dividend, divisor, rounding_mode="trunc")


def _digits(values: Tensor, places: Tensor) -> Tensor:
    return _quotient(values.unsqueeze(-1), places).remainder(_BASE)


def _signed(state: int) -> int:
    return (state + _STATES // 2) % _STATES - _STATES // 2


def _jump(draws: int) -> tuple[int, int]:
    """The multiplier and the increment that take the state over so many draws."""
    power = pow(_MULTIPLIER, draws, _STATES * (_MULTIPLIER - 1))
    return _signed(power), _signed(_INCREMENT * ((power - 1) // (_MULTIPLIER - 1)))


_LEVELS = {"sum": _Levels, "exclusive_or": _HashedLevels, "random": _RandomLevels}
