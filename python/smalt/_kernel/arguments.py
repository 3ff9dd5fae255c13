"""From a call's arguments to a kernel's struct, laid out as the compiler does."""

import numbers
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from smalt import _core
from smalt._kernel.signature import Member, Signature

_WORD = 8
_FORMATS = {
    "float16": "=e", "bfloat16": "=H", "float32": "=f", "float64": "=d",
    "int8": "=b", "int16": "=h", "int32": "=i", "int64": "=q",
    "uint8": "=B", "uint16": "=H", "uint32": "=I", "uint64": "=Q", "bool": "=?",
}  # fmt: skip


def take_own_keywords(
    signature: Signature, positional: int, options: dict[str, Any]
) -> dict[str, Any]:
    """Removes those of a launch's options whose names the kernel needs for itself."""
    names = [member.name for member in signature.members[positional:]]
    names += [parameter.name for parameter in signature.parameters]
    return {name: options.pop(name) for name in names if options.get(name) is not None}


def bind(
    signature: Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Sequence[Any]:
    """A value for each member. Keywords may also name the template's numbers."""
    count = len(signature.members)
    if len(arguments) > count or (len(arguments) < count and not keywords):
        raise TypeError(f"{signature} takes {count} arguments, not {len(arguments)}")
    if not keywords:
        return arguments
    names = [member.name for member in signature.members]
    numbers = [parameter.name for parameter in signature.parameters if not parameter.is_type]
    for keyword in keywords:
        if keyword in names[: len(arguments)]:
            raise TypeError(f"{signature} got {keyword!r} twice")
        if keyword not in names and keyword not in numbers:
            raise TypeError(
                f"{signature} has no {keyword!r}; it takes {', '.join(names + numbers)}"
            )
    if missing := [name for name in names[len(arguments) :] if name not in keywords]:
        raise TypeError(f"{signature} also needs {', '.join(missing)}")
    return [*arguments, *(keywords[name] for name in names[len(arguments) :])]


def view_dtypes(signature: Signature, dtypes: Mapping[str, str]) -> dict[str, str]:
    """Checks the dtypes of some views, given by name, and finds the template's types from them."""
    chosen: dict[str, str] = {}
    for view in signature.members:
        if (dtype := dtypes.get(view.name)) is None:
            continue
        is_generic = view.dtype not in _FORMATS
        wanted = chosen.setdefault(view.dtype, dtype) if is_generic else view.dtype
        if dtype != wanted:
            reason = f", as an earlier View<{view.dtype}> is" if is_generic else ""
            raise TypeError(
                f"{signature.describe(view)} has dtype {dtype}; it must be {wanted}{reason}"
            )
    return chosen


def network_sizes(
    signature: Signature, models: Sequence[_core.Model], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Checks each Network's model, and adds the template's numbers that they give to `keywords`."""
    known = dict(keywords)
    numbers = {parameter.name for parameter in signature.parameters}
    for member, model in zip((m for m in signature.members if m.network), models, strict=True):
        sizes = model.n_input_dims, model.n_output_dims
        for written, size, side in zip(member.network, sizes, ("inputs", "outputs"), strict=True):
            if written in numbers:
                wanted = known.setdefault(written, size)
            else:  # The compiler checks any other constant.
                wanted = int(written) if written.isdigit() else size
            if size != wanted:
                raise ValueError(
                    f"{signature.describe(member)} is a model with {size} {side}; "
                    f"it must have {wanted}"
                )
    return known


def template_arguments(
    signature: Signature, dtypes: Mapping[str, str], keywords: Mapping[str, Any]
) -> tuple[str | int, ...]:
    """Those after the last that is given keep their defaults."""
    given: dict[str, str | int] = {**view_dtypes(signature, dtypes)}
    for parameter in signature.parameters:
        if parameter.dtype is not None and parameter.name in keywords:
            value = keywords[parameter.name]
            scalar_bytes(value, parameter.dtype, signature.describe(parameter))
            given[parameter.name] = int(value)
    for index, parameter in enumerate(signature.parameters):
        if parameter.name not in given and (index < len(given) or not parameter.has_default):
            raise TypeError(f"{signature} needs its template's {parameter.name}=, by name")
    return tuple(given[parameter.name] for parameter in signature.parameters[: len(given)])


def lay_out(members: Sequence[Member]) -> tuple[list[int], int]:
    """Each member's offset, and the struct's size."""
    offsets, end, widest = [], 0, 1
    for member in members:
        if member.is_view:  # A pointer, then a size, or sizes and strides.
            size = (1 + (2 * member.rank or 1)) * _WORD
        else:
            size = (
                _core.NETWORK_BYTES if member.network else struct.calcsize(_FORMATS[member.dtype])
            )
        alignment = min(size, _WORD)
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
