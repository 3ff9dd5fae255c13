"""Borrowing other libraries' arrays, and making results of the same kind.

Each library has one adapter. None is imported here: a library that the caller has not loaded cannot
have made the array.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt._core import Array, Device
from smalt._interop.adapter import Adapter
from smalt._interop.cupy import CuPy
from smalt._interop.dlpack import DLPack
from smalt._interop.native import Native
from smalt._interop.numpy import Masked, NumPy, to_numpy
from smalt._interop.torch import (
    PlainTorch,
    Torch,
    borrow_tensor,
    device_of_tensor,
    is_reachable,
    is_tensor,
    xpu_device,
)
from smalt._interop.usm import Usm

__all__ = [
    "borrow",
    "borrow_tensor",
    "device_of_tensor",
    "empty_of_kind",
    "finish",
    "is_reachable",
    "is_tensor",
    "to_device",
    "to_numpy",
    "xpu_device",
]

# The first that takes a type serves it.
_ADAPTERS = (Masked(), NumPy(), Native(), PlainTorch(), Torch(), CuPy(), Usm(), DLPack())


@lru_cache
def _adapter(kind: type) -> Adapter:
    return next(adapter for adapter in _ADAPTERS if adapter.takes(kind))


def borrow(array: Any, what: str, *, write: bool = False) -> Array:
    """Describes `array` to the core, in place if its layout allows. `what` names it in errors.

    To `write`, it must say that it is writable and need no copy. Autograd is told of the write.
    """
    adapter = _adapter(array.__class__)
    borrowed = adapter.borrow(array, what)
    if write:
        adapter.prepare_to_write(array, borrowed, what)
    return borrowed


def empty_of_kind(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """An uninitialised array on `like`'s device, to `borrow`, fill and pass to `finish`."""
    return _adapter(like.__class__).empty(like, shape, dtype)


def finish(like: Any, result: Any) -> Any:
    """A filled array from `empty_of_kind`, as `like`'s library knows it."""
    return result if type(result) is type(like) else _adapter(like.__class__).finish(like, result)


def to_device(array: NDArray[Any], device: Device) -> Array:
    """A copy of a NumPy array in a device's own memory."""
    host = borrow(np.ascontiguousarray(array), "array")
    copy = Array.empty(device, host.shape, host.dtype)
    copy.copy_from(host)
    return copy
