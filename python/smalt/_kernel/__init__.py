"""Custom operators: a kernel in a user's own file, called from Python."""

import dataclasses
import numbers
import os
from functools import cache
from pathlib import Path
from typing import Any

from smalt import _core
from smalt._core import Array
from smalt._devices import resolve_device
from smalt._interop import borrow
from smalt._kernel.arguments import lay_out, scalar_bytes
from smalt._kernel.signature import SPELLINGS, Member, Signature, read_signature
from smalt._kernel.source import Source, line_directive


class Kernel:
    """A kernel from `load_kernel`."""

    def __init__(self, source: "_Text", signature: Signature) -> None:
        self._source = source
        self._signature = signature
        self._instances: dict[tuple[str, ...], _Instance] = {}

    def __call__(
        self,
        *arguments: Any,
        groups: int | None = None,
        group_size: int | None = None,
        scratch_bytes: int | None = None,
    ) -> None:
        """Launches the kernel, with one argument for each member of its struct, in order.

        A view takes a contiguous array of any shape, and the kernel writes to it in place. It runs
        where the arrays are; if all are on the host, on the selected device.

        By default there are enough `groups` for the longest array. `group_size` is a wish that
        only GPUs heed. `scratch_bytes` defaults to 16 KiB, or the device's scratchpad if less.
        """
        name, members = self._signature.name, self._signature.members
        if len(arguments) != len(members):
            names = ", ".join(member.name for member in members)
            raise TypeError(f"{name}({names}) takes {len(members)} arguments, not {len(arguments)}")
        shape = (
            _option("groups", groups, 0),
            _option("group_size", group_size, 1),
            _option("scratch_bytes", scratch_bytes, 0),
        )
        views = [pair for pair in zip(members, arguments, strict=True) if pair[0].is_view]
        arrays = [_borrow(value, member, self._describe(member)) for member, value in views]
        instance = self._instance_for([member for member, _ in views], arrays)

        packed = bytearray(instance.size)
        for member, offset, value in zip(
            instance.members, instance.offsets, arguments, strict=True
        ):
            if not member.is_view:
                scalar = scalar_bytes(value, member.dtype, self._describe(member))
                packed[offset : offset + len(scalar)] = scalar
        device = next(filter(None, (array.device for array in arrays)), None) or resolve_device(
            float64=any(member.dtype == "float64" for member in instance.members)
        )
        instance.kernel.launch(device, bytes(packed), arrays, *shape)

    def __repr__(self) -> str:
        signature = self._signature
        names = ", ".join(member.name for member in signature.members)
        return f"<smalt.Kernel {signature.name}({names}) from {signature.position}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._source, self._signature)

    def _describe(self, member: Member) -> str:
        return f"{self._signature.name}'s argument {member.name!r}"

    def _instance_for(self, views: list[Member], arrays: list[Array]) -> "_Instance":
        """Checks the arrays' dtypes, and gives the template's parameters theirs."""
        dtypes = tuple(array.dtype for array in arrays)
        if dtypes not in self._instances:
            parameters = self._signature.parameters
            chosen: dict[str, str] = {}
            for view, dtype in zip(views, dtypes, strict=True):
                generic = view.dtype in parameters
                wanted = chosen.setdefault(view.dtype, dtype) if generic else view.dtype
                if dtype != wanted:
                    reason = f", as an earlier View<{view.dtype}> is" if generic else ""
                    raise TypeError(
                        f"{self._describe(view)} has dtype {dtype}; it must be {wanted}{reason}"
                    )
            types = tuple(chosen[parameter] for parameter in parameters)
            # What it reads from elsewhere may have changed since it was last loaded.
            may_differ = _core.may_read_other_files(self._source.main, dict(self._source.headers))
            instantiate = _instantiate if may_differ else _instantiate_once
            self._instances[dtypes] = instantiate(self._source, self._signature, types)
        return self._instances[dtypes]


def load_kernel(path: str | os.PathLike[str], name: str | None = None) -> Kernel:
    """Reads a C++ file in the kernel language. `name` picks a struct, if it has several kernels.

    The kernel is compiled on its first call for each device, and kept on disk until the file or
    one that it includes changes.
    """
    file = Path(path).resolve()
    if not file.is_file():
        raise ValueError(f"there is no kernel file {str(file)!r}")
    source = Source()
    text = _Text(source.add(file), tuple(source.headers.items()))
    return Kernel(text, read_signature(source, str(file), name))


@dataclasses.dataclass(frozen=True)
class _Text:
    """What the compiler is given."""

    main: str
    headers: tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class _Instance:
    """A kernel with its template's types chosen."""

    kernel: _core.CustomKernel
    members: list[Member]
    offsets: list[int]
    size: int


def _instantiate(source: _Text, signature: Signature, types: tuple[str, ...]) -> _Instance:
    chosen = dict(zip(signature.parameters, types, strict=True))
    members = [
        dataclasses.replace(m, dtype=chosen.get(m.dtype, m.dtype)) for m in signature.members
    ]
    offsets, size = lay_out(members)
    name = signature.name
    if signature.is_template:
        name += f"<{', '.join(SPELLINGS[dtype][0] for dtype in types)}>"
    conditions = [f"sizeof(::{name}) == {size}"]
    for member in members:
        spelled = SPELLINGS[member.dtype][0]
        if member.is_view:
            spelled = f"smalt::View<{'' if member.writable else 'const '}{spelled}>"
        conditions.append(
            f"smalt::is_same<smalt::Plain<decltype(::{name}::{member.name})>, {spelled}>"
        )
    file, _, line = signature.position.rpartition(":")
    confirmation = (
        f"\n{line_directive(file, int(line))}\nstatic_assert({' && '.join(conditions)}, "
        '"declare each argument in the struct itself, with no macro, base class or alignas");'
    )
    views = [
        _core.ViewMember(member.name, offset, member.writable)
        for member, offset in zip(members, offsets, strict=True)
        if member.is_view
    ]
    kernel = _core.CustomKernel(
        name.replace("smalt::", ""),
        f"::{name}",
        source.main + confirmation,
        dict(source.headers),
        views,
    )
    return _Instance(kernel, members, offsets, size)


# Compiled code is never unloaded, so loading one file twice must not load it twice.
_instantiate_once = cache(_instantiate)


def _option(name: str, value: Any, lowest: int) -> int | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; give an integer")
    if not lowest <= int(value) < 2**31:
        raise ValueError(f"{name} is {value}; give a number from {lowest} to {2**31 - 1}")
    return int(value)


def _borrow(value: Any, member: Member, what: str) -> Array:
    # Anything else would be converted, and what the kernel wrote to the copy would be lost.
    if not (isinstance(value, Array) or hasattr(value, "__dlpack__")):
        raise TypeError(f"{what} is a {type(value).__name__}; give a NumPy array or a tensor")
    try:
        return borrow(value, what, write=member.writable)
    except ValueError as error:
        if not member.writable:
            raise
        raise ValueError(f"{error}. If it is only read, declare it as a View<const T>") from None
