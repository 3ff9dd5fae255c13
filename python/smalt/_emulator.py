"""The emulator's settings."""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager

from smalt import _core
from smalt._core import Device
from smalt._devices import use_device
from smalt._overrides import Overrides


def _configure(changes: dict[str, int]) -> None:
    settings = _core.emulator_settings()
    for name, value in changes.items():
        setattr(settings, name, value)
    _core.configure_emulator(settings)


_overrides = Overrides(lambda name: getattr(_core.emulator_settings(), name), _configure)


@contextmanager
def use_emulator(
    tiles: str | None = None,
    *,
    scratch_bytes: int | None = None,
    seed: int | None = None,
    checks: bool | None = None,
) -> Iterator[Device]:
    """Selects the emulator as `use_device("emu")` does, and changes its settings meanwhile.

    `tiles` is a grid from "1x1" to "32x32". Any `seed` but 0 shuffles the order of groups and
    tiles. `checks=False` lets races and uninitialised reads pass. What is not given stays as it
    is. There is one emulator, so the settings apply to every thread.
    """
    changes: dict[str, int] = {}
    if tiles is not None:
        grid = re.fullmatch(r"(\d{1,4})x(\d{1,4})", tiles) if isinstance(tiles, str) else None
        if not grid:
            raise ValueError(f"tiles is {tiles!r}; give a grid from '1x1' to '32x32'")
        changes |= {"columns": int(grid[1]), "rows": int(grid[2])}
    if scratch_bytes is not None:
        changes["scratchpad_bytes"] = operator.index(scratch_bytes)
    if seed is not None:
        changes["seed"] = operator.index(seed)
    if checks is not None:
        changes["checks"] = bool(checks)
    with _overrides.applying(changes), use_device("emu") as device:
        yield device
