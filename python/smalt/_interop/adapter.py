"""What Smalt needs to know of an array library, and the helpers that adapters share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from smalt import _core
from smalt._core import Array, Device


class Adapter(ABC):
    @abstractmethod
    def takes(self, kind: type) -> bool:
        """Whether arrays of this type are its library's."""

    @abstractmethod
    def borrow(self, array: Any, what: str) -> Array:
        """If that needs a copy, it is read-only, since writes to it would be lost."""

    def prepare_to_write(self, array: Any, borrowed: Array, what: str) -> None:
        if not borrowed.writable:
            raise ValueError(
                f"{what} is written, so it must be writable, aligned and not reversed; "
                "pass a copy in a library whose arrays can change, such as np.array(it)"
            )

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return np.empty(shape, dtype)

    def finish(self, like: Any, result: Any) -> Any:
        """Turns what `empty` made into one of the library's arrays."""
        return result


def is_subclass(kind: type, module: str, name: str) -> bool:
    """Of a class in a module that may not have been imported."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@cache
def cuda_device(index: int) -> Device:
    return _core.find_device(f"cuda:{index}")


@cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache
def element_strides(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    """None unless they are whole and not negative."""
    if any(stride < 0 or stride % itemsize for stride in strides):
        return None
    return tuple(stride // itemsize for stride in strides)
