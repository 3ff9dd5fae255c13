"""Listing and selecting devices."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from smalt import _core
from smalt._core import Device

_selected: ContextVar[str] = ContextVar("smalt_device", default="auto")

# NVRTC comes as a Python package. The working directory must not supply code.
for _entry in sys.path:
    if os.path.basename(_entry) in ("site-packages", "dist-packages") and os.path.isabs(_entry):
        _core.add_package_directory(_entry)


def devices() -> list[Device]:
    """Every usable device, the CPU first."""
    return _core.devices()


def empty_cache() -> None:
    """Returns to each device the freed memory that Smalt was keeping for later work."""
    _core.empty_cache()


@contextmanager
def use_device(device: str | Device) -> Iterator[Device]:
    """Makes `device` the one that "auto" means, in this thread or task.

    It takes precedence over the SMALT_DEVICE environment variable.
    """
    name = _name_of(device)
    found = _core.find_device(name)
    token = _selected.set(name)
    try:
        yield found
    finally:
        _selected.reset(token)


def resolve_device(device: str | Device = "auto", *, float64: bool = False) -> Device:
    """The device for a job, given the caller's argument."""
    name = _name_of(device)
    return _core.find_device(_selected.get() if name == "auto" else name, float64)


def device_was_chosen() -> bool:
    """Whether use_device or SMALT_DEVICE says what "auto" means."""
    return _selected.get() != "auto" or os.environ.get("SMALT_DEVICE", "") not in ("", "auto")


def emulator_was_chosen() -> bool:
    """By use_emulator or use_device."""
    return _selected.get() == "emu"


def _name_of(device: str | Device) -> str:
    torch = sys.modules.get("torch")
    if isinstance(device, str | Device) or (torch and isinstance(device, torch.device)):
        return str(device)
    raise TypeError(f"device is {device!r}; give a name such as 'auto', 'cpu' or 'cuda:0'")
