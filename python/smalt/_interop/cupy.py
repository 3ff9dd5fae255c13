"""CuPy's arrays."""

import sys
from collections.abc import Sequence
from typing import Any

from smalt._core import Array
from smalt._interop.adapter import Adapter, cuda_device, dtype_name, element_strides, is_subclass


class CuPy(Adapter):
    def takes(self, kind: type) -> bool:
        return is_subclass(kind, "cupy", "ndarray")

    def borrow(self, array: Any, what: str, writable: bool = True) -> Array:
        strides = element_strides(array.strides, array.itemsize)
        if strides is None:
            with array.device:
                return self.borrow(array.copy(), what, writable=False)
        memory, dtype = array.data, dtype_name(array.dtype)
        index = memory.device_id
        stream = sys.modules["cupy"].cuda.get_current_stream(index).ptr
        return Array.from_pointer(
            memory.ptr, dtype, array.shape, strides, cuda_device(index), stream, array, writable
        )

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        # Selecting a device takes a microsecond, even if it is the current one.
        cupy = sys.modules["cupy"]
        if like.data.device_id == cupy.cuda.runtime.getDevice():
            return cupy.ndarray(shape, dtype)
        with like.device:
            return cupy.ndarray(shape, dtype)
