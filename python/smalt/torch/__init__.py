"""Importing this registers the PyTorch device "smalt". The module is also `torch.smalt`, and is
shaped like `torch.cuda`.
"""

import sys as _sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from smalt._core import Device
from smalt.torch import _install

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

_Place = torch.device | str | int | None
_DEVICES = _install.choose_devices()

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
empty_cache = torch.accelerator.empty_cache
max_memory_allocated = torch.accelerator.max_memory_allocated
memory_allocated = torch.accelerator.memory_allocated
memory_reserved = torch.accelerator.memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
set_device = torch.accelerator.set_device_index
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


def is_available() -> bool:
    """Always true: there is at least the CPU back end."""
    return True


def is_initialized() -> bool:
    """Always true: importing has done it."""
    return True


def init() -> None:
    """Does nothing: importing has done it."""


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Always true."""
    return True


def device_count() -> int:
    """How many devices `smalt.devices()` lists."""
    return len(_DEVICES)


def get_device_properties(device: _Place = None) -> Device:
    """The entry of `smalt.devices()` behind a device index."""
    return _DEVICES[_index_of(device)]


def get_device_name(device: _Place = None) -> str:
    """The hardware's name."""
    return get_device_properties(device).description


@contextmanager
def device(device: _Place) -> Iterator[None]:
    """Makes a device the current one. None and negative numbers change nothing."""
    unchanged = isinstance(device, int) and device < 0
    with torch.accelerator.device_index(None if unchanged else _index_of(device)):
        yield


def default_stream(device: _Place = None) -> torch.Stream:
    """The stream that is current until another is chosen."""
    current = current_stream(_index_of(device))
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


@contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    """Makes a stream and its device the current ones."""
    with stream or current_stream():
        yield


def manual_seed(seed: int) -> None:
    """Seeds the current device's generator."""
    _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seeds every device's generator, as `torch.manual_seed` does too."""
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    """Seeds the current device's generator unpredictably."""
    _generator(None).seed()


def initial_seed() -> int:
    """The current device's last seed."""
    return _generator(None).initial_seed()


def get_rng_state(device: _Place = None) -> torch.Tensor:
    """A generator's state, as bytes on the CPU."""
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Place = None) -> None:
    """Restores what `get_rng_state` gave."""
    _generator(device).set_state(new_state.cpu().contiguous())


def get_rng_state_all() -> list[torch.Tensor]:
    """Every device's generator state."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restores what `get_rng_state_all` gave."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """For `torch.autocast`."""
    return [torch.float16, torch.bfloat16]


def _lazy_init() -> None:
    """PyTorch calls this before it first uses the device."""
    _install.check_autograd(_DEVICES)


def _is_in_bad_fork() -> bool:
    """For `torch.manual_seed`. Generators live on the host, so a fork does them no harm."""
    return False


def _index_of(place: _Place) -> int:
    if isinstance(place, str):
        place = torch.device(place)
    if isinstance(place, torch.device):
        if place.type != "smalt":
            raise ValueError(f"expected a smalt device, but got {place}")
        place = place.index
    if place is None:
        return current_device()
    if not 0 <= place < device_count():
        raise ValueError(
            f"there is no device smalt:{place}; the last is smalt:{device_count() - 1}"
        )
    return place


def _generator(place: _Place) -> torch.Generator:
    device = torch.device("smalt", _index_of(place))
    generator: torch.Generator = torch.ops.smalt_device.default_generator(device)
    return generator


_install.register(_DEVICES, _sys.modules[__name__])
