"""The emulator's settings."""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager

from smalt import _core
from smalt._core import Device
from smalt._devices import use_device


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
    previous, settings = _core.emulator_settings(), _core.emulator_settings()
    if tiles is not None:
        grid = re.fullmatch(r"(\d{1,4})x(\d{1,4})", tiles) if isinstance(tiles, str) else None
        if not grid:
            raise ValueError(f"tiles is {tiles!r}; give a grid from '1x1' to '32x32'")
        settings.columns, settings.rows = int(grid[1]), int(grid[2])
    if scratch_bytes is not None:
        settings.scratchpad_bytes = operator.index(scratch_bytes)
    if seed is not None:
        settings.seed = operator.index(seed)
    if checks is not None:
        settings.checks = bool(checks)
    _core.configure_emulator(settings)
    try:
        with use_device("emu") as device:
            yield device
    finally:
        _core.configure_emulator(previous)
