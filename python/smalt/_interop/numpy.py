"""NumPy's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt._core import Array, refuse_if_recording
from smalt._interop.adapter import Adapter, element_strides, is_subclass
from smalt._interop.watch import watched


class NumPy(Adapter):
    def takes(self, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def borrow(self, array: NDArray[Any], what: str) -> Array:
        dtype = array.dtype
        if dtype.kind not in "fiub" or dtype.itemsize > 8:
            if dtype.name == "bfloat16":
                return self.borrow(array.view(np.uint16), what).viewed_as("bfloat16")
            raise TypeError(
                f"{what} has dtype {dtype}; give an array of real numbers, such as float32"
            )
        flags = array.flags
        is_plain = flags.c_contiguous or element_strides(array.strides, dtype.itemsize) is not None
        if not (dtype.isnative and flags.aligned and is_plain):
            refuse_if_recording(f"{what} must first be copied; give np.ascontiguousarray(it)")
            return Array.from_numpy(np.array(array, dtype.newbyteorder("="), order="C"), False)
        if arrays := watched.get():
            arrays.note(array, what)
        return Array.from_numpy(array, flags.writeable)

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        result = super().empty(like, shape, dtype)
        if arrays := watched.get():
            arrays.results.append(result)
        return result


class Masked(NumPy):
    def takes(self, kind: type) -> bool:
        return is_subclass(kind, "numpy.ma", "MaskedArray")

    def borrow(self, array: Any, what: str) -> Array:
        if count := np.count_nonzero(array.mask):
            raise ValueError(
                f"{what} has {count} masked values, and Smalt would use what lies under the mask; "
                "drop those rows, or pass it.filled(value)"
            )
        return super().borrow(array.data, what)


def borrow_converted(array: Any, what: str) -> Array:
    """Through NumPy's conversion, which may copy."""
    refuse_if_recording(f"{what} must first be converted; give a NumPy array or a smalt.Array")
    try:
        converted = np.asanyarray(array).view()
    except ValueError as error:
        raise ValueError(f"{what} is not a rectangular array: {error}") from None
    converted.flags.writeable = False
    return (Masked() if hasattr(converted, "mask") else NumPy()).borrow(converted, what)


def to_numpy(array: Array) -> NDArray[Any]:
    """A copy of a row-major array that is on a device."""
    host = np.empty(array.shape, array.dtype)
    NumPy().borrow(host, "array").copy_from(array)
    return host
