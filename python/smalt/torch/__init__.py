"""Importing this registers the PyTorch device "smalt". The module is also `torch.smalt`, and is
shaped like `torch.cuda`.
"""

import sys as _sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from smalt import _torch_shim
from smalt._core import Device, is_recording
from smalt.torch import _install
from smalt.torch._graphs import SmaltGraph, graph, graph_pool_handle

__all__ = [
    "Event",
    "SmaltGraph",
    "Stream",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "graph_pool_handle",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

_Place = torch.device | str | int | None
_DEVICES = _install.one_for_each_rank(_torch_shim.choose_devices())
_initialized = True  # Or else checkpointing would not save the generators' states.

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
empty_cache = torch.accelerator.empty_cache
set_stream = torch.accelerator.set_stream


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
    """How many devices of the selected kind its back end has."""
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


def set_device(device: _Place) -> None:
    """Makes a device the current one. Negative numbers change nothing."""
    if not (isinstance(device, int) and device < 0):
        torch.accelerator.set_device_index(_index_of(device))


def synchronize(device: _Place = None) -> None:
    """Waits for all of a device's streams."""
    torch.accelerator.synchronize(_index_of(device))


def current_stream(device: _Place = None) -> torch.Stream:
    """The stream that this thread's work on a device goes to."""
    return torch.accelerator.current_stream(_index_of(device))


def is_current_stream_capturing() -> bool:
    """Whether this thread is within `graph`, or `smalt.record`'s recorded call."""
    return is_recording()


def default_stream(device: _Place = None) -> torch.Stream:
    """The stream that is current until another is chosen."""
    current = current_stream(_index_of(device))
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


@contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    """Makes a stream and its device the current ones."""
    with stream or current_stream():
        yield


def memory_stats(device: _Place = None) -> dict[str, Any]:
    """The counters of `torch.accelerator.memory_stats`."""
    return torch.accelerator.memory_stats(_index_of(device))


def memory_allocated(device: _Place = None) -> int:
    """The bytes in use."""
    return torch.accelerator.memory_allocated(_index_of(device))


def max_memory_allocated(device: _Place = None) -> int:
    """The most bytes that were in use at once."""
    return torch.accelerator.max_memory_allocated(_index_of(device))


def memory_reserved(device: _Place = None) -> int:
    """The bytes in use or cached."""
    return torch.accelerator.memory_reserved(_index_of(device))


def max_memory_reserved(device: _Place = None) -> int:
    """The most bytes that were in use or cached at once."""
    return torch.accelerator.max_memory_reserved(_index_of(device))


def mem_get_info(device: _Place = None) -> tuple[int, int]:
    """The bytes that can still be allocated, and the device's total."""
    return torch.accelerator.get_memory_info(_index_of(device))


def memory_summary(device: _Place = None, abbreviated: bool = False) -> str:
    """One line about a device's memory."""
    return (
        f"smalt:{_index_of(device)}: {memory_allocated(device) >> 20} MiB allocated (at most "
        f"{max_memory_allocated(device) >> 20}), {memory_reserved(device) >> 20} MiB reserved"
    )


def reset_peak_memory_stats(device: _Place = None) -> None:
    """Starts the peaks again from the present values."""
    torch.accelerator.reset_peak_memory_stats(_index_of(device))


def reset_accumulated_memory_stats(device: _Place = None) -> None:
    """Starts the counts of allocations, frees and failures again."""
    torch.accelerator.reset_accumulated_memory_stats(_index_of(device))


def manual_seed(seed: int) -> None:
    """Seeds the current device's generator."""
    _get_generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seeds every device's generator, as `torch.manual_seed` does too."""
    for generator in default_generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    """Seeds the current device's generator unpredictably."""
    _get_generator(None).seed()


def seed_all() -> None:
    """Gives every device's generator one unpredictable seed."""
    manual_seed_all(_get_generator(None).seed())


def initial_seed() -> int:
    """The current device's last seed."""
    return _get_generator(None).initial_seed()


def get_rng_state(device: _Place = None) -> torch.Tensor:
    """A generator's state, as bytes on the CPU."""
    return _get_generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Place = None) -> None:
    """Restores what `get_rng_state` gave."""
    _get_generator(device).set_state(new_state.cpu().contiguous())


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
    _install.check_autograd(len(_DEVICES))


def _lazy_call(call: Callable[[], None], **_kinds: bool) -> None:
    """For what PyTorch puts off until a device is initialised, which this one always is."""
    call()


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


def _get_generator(place: _Place) -> torch.Generator:
    return default_generators[_index_of(place)]


_install.register(_DEVICES, _sys.modules[__name__])
default_generators: tuple[torch.Generator, ...] = tuple(
    torch.ops.smalt_device.default_generator(torch.device("smalt", index))
    for index in range(len(_DEVICES))
)
