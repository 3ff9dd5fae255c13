"""A kernel's struct as bytes, laid out as the compiler does."""

import numbers
import struct
from collections.abc import Sequence

import numpy as np

from smalt._kernel.signature import Member

_VIEW_BYTES = 16
_VIEW_ALIGNMENT = 8
_FORMATS = {
    "float16": "=e", "bfloat16": "=H", "float32": "=f", "float64": "=d",
    "int8": "=b", "int16": "=h", "int32": "=i", "int64": "=q",
    "uint8": "=B", "uint16": "=H", "uint32": "=I", "uint64": "=Q", "bool": "=?",
}  # fmt: skip


def lay_out(members: Sequence[Member]) -> tuple[list[int], int]:
    """Each member's offset, and the struct's size."""
    offsets, end, widest = [], 0, 1
    for member in members:
        size = _VIEW_BYTES if member.is_view else struct.calcsize(_FORMATS[member.dtype])
        alignment = min(size, _VIEW_ALIGNMENT)
        offsets.append(end + -end % alignment)
        end, widest = offsets[-1] + size, max(widest, alignment)
    return offsets, max(end + -end % widest, 1)


def scalar_bytes(value: object, dtype: str, what: str) -> bytes:
    """`value` as a `dtype`. Numbers round to a floating type, but are never cut to an integer."""
    floating = "float" in dtype
    if not isinstance(value, (numbers.Real if floating else numbers.Integral, np.bool_)):
        wanted = "a number" if floating else "True or False" if dtype == "bool" else "an integer"
        raise TypeError(f"{what} is a {type(value).__name__}; give {wanted} ({dtype})")
    try:
        if dtype == "bfloat16":
            (word,) = struct.unpack("I", struct.pack("=f", value))
            return struct.pack("H", (word + 0x7FFF + (word >> 16 & 1)) >> 16 & 0xFFFF)
        if dtype == "bool" and value not in (0, 1):
            raise OverflowError
        return struct.pack(_FORMATS[dtype], value.item() if isinstance(value, np.bool_) else value)
    except (struct.error, OverflowError):
        raise ValueError(f"{what} is {value}, which does not fit in {dtype}") from None
