"""Smalt's own arrays: the public type, and the core's."""

from collections.abc import Sequence
from typing import Any

from smalt import _array
from smalt._core import Array, joining_capture
from smalt._interop.adapter import Adapter


class Native(Adapter):
    def takes(self, kind: type) -> bool:
        return issubclass(kind, (Array, _array.Array))

    def borrow(self, array: Array | _array.Array, what: str) -> Array:
        return array if isinstance(array, Array) else joining_capture(array._native)

    def empty(self, like: Array | _array.Array, shape: Sequence[int], dtype: str) -> Any:
        if like.device is None:
            return super().empty(like, shape, dtype)
        made = Array.empty(like.device, shape, dtype)
        return made if isinstance(like, Array) else _array.Array(made)
