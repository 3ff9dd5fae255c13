"""The core's own arrays."""

from collections.abc import Sequence
from typing import Any

from smalt._core import Array
from smalt._interop.adapter import Adapter


class Native(Adapter):
    def takes(self, kind: type) -> bool:
        return issubclass(kind, Array)

    def borrow(self, array: Array, what: str) -> Array:
        return array

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Any:
        if like.device is None:
            return super().empty(like, shape, dtype)
        return Array.empty(like.device, shape, dtype)
