"""Custom operators: a kernel in a user's own source, called from Python."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from smalt import _core
from smalt._core import Array, Device
from smalt._devices import emulator_was_chosen, resolve_device
from smalt._interop import borrow
from smalt._kernel.arguments import (
    bind,
    network_sizes,
    scalar_bytes,
    take_own_keywords,
    template_arguments,
)
from smalt._kernel.instance import Instance, ModelSizes, TemplateArguments, instantiate
from smalt._kernel.random import COUNT_LAUNCH, RandomSource
from smalt._kernel.signature import Member, Signature, read_signature
from smalt._kernel.source import Source
from smalt._kernel.source import Text as _Text
from smalt._model import Model

__all__ = ["Kernel", "RandomSource", "load_kernel"]


class Kernel:
    """A kernel from `load_kernel` or `Kernel.from_source`."""

    def __init__(self, source: "_Text", signature: Signature) -> None:
        self._source = source
        self._signature = signature
        self._instances: dict[tuple[TemplateArguments, ModelSizes], Instance] = {}

    @classmethod
    def from_source(cls, text: str, name: str | None = None) -> "Kernel":
        """As `load_kernel`, from a string."""
        if not isinstance(text, str):
            raise TypeError(f"text is a {type(text).__name__}; give C++ source, or use load_kernel")
        source = Source()
        return cls(source.of_string(text), read_signature(source, "the source", name))

    def __call__(
        self,
        /,
        *arguments: Any,
        groups: int | None = None,
        group_size: int | None = None,
        scratch_bytes: int | None = None,
        **keywords: Any,
    ) -> None:
        """Launches it, with one argument for each member of its struct, in order or by name.

        A template's integer parameters are given by name too, and each value is compiled apart.
        The kernel writes to its arrays in place. It runs where they and its models are; if all
        are on the host, on the selected device; and within `use_emulator`, on the emulator.

        By default there are enough `groups` for the longest array. `group_size` is a wish that
        only GPUs heed. `scratch_bytes` defaults to 16 KiB, or the device's scratchpad if less.
        """
        signature = self._signature
        options = {"groups": groups, "group_size": group_size, "scratch_bytes": scratch_bytes}
        keywords |= take_own_keywords(signature, len(arguments), options)
        values = bind(signature, arguments, keywords)
        shape = (
            _option("groups", options.get("groups"), 0),
            _option("group_size", options.get("group_size"), 1),
            _option("scratch_bytes", options.get("scratch_bytes"), 0),
        )
        given = list(zip(signature.members, values, strict=True))
        views = [pair for pair in given if pair[0].is_view]
        arrays = [_borrow(value, member, signature.describe(member)) for member, value in views]
        dtypes = {
            member.name: array.dtype for (member, _), array in zip(views, arrays, strict=True)
        }
        models = [_model(value, signature.describe(m)) for m, value in given if m.network]
        sizes: ModelSizes = ()
        if models:
            keywords = network_sizes(signature, models, keywords)
            sizes = tuple((model.n_input_dims, model.n_output_dims) for model in models)
        chosen = template_arguments(signature, dtypes, keywords), sizes
        if (instance := self._instances.get(chosen)) is None:
            instance = self._instances[chosen] = instantiate(self._source, signature, *chosen)

        packed = bytearray(instance.size)
        for member, offset, value in zip(instance.members, instance.offsets, values, strict=True):
            if not (member.is_view or member.network):
                scalar = scalar_bytes(value, member.dtype, signature.describe(member))
                packed[offset : offset + len(scalar)] = scalar
        device = _device_for(arrays, models, instance)
        instance.kernel.launch(device, bytes(packed), arrays, models, *shape)
        for source in dict.fromkeys(value for member, value in views if member.is_random):
            _count_launch()(source._state, groups=1, group_size=1, scratch_bytes=0)

    def torch_operator(
        self,
        name: str,
        backward: "Kernel | None" = None,
        *,
        shapes: Callable[..., Mapping[str, Sequence[int]]] | None = None,
        **keywords: Any,
    ) -> Callable[..., Any]:
        """Registers it as a PyTorch operator, which allocates and returns what the kernel writes.

        The operator takes the other members. It works with autograd and `torch.compile`, and needs
        PyTorch 2.4 or later.

        Args:
            name: Such as "mylibrary::blur".
            backward: A kernel with any of this one's members, and `grad_` before the name of any
                result, which it reads, or input, which it writes.
            shapes: Takes the operator's arguments, and gives each result's shape by name. It may
                raise to refuse them. Without it, all the tensors must have one shape.
            **keywords: For each launch, such as a template's integers or `group_size`.
        """
        from smalt._kernel.torch_operator import register

        return register(name, self, backward, shapes, keywords)

    def __repr__(self) -> str:
        return f"<smalt.Kernel {self._signature} from {self._signature.position}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._source, self._signature)


def load_kernel(path: str | os.PathLike[str], name: str | None = None) -> Kernel:
    """Reads a C++ file in the kernel language. `name` picks a struct, if it has several kernels.

    The kernel is compiled on its first call for each device, and kept on disk until the file or
    one that it includes changes.
    """
    file = Path(path).resolve()
    if not file.is_file():
        raise ValueError(f"there is no kernel file {str(file)!r}")
    source = Source()
    return Kernel(source.of_file(file), read_signature(source, str(file), name))


@cache
def _count_launch() -> Kernel:
    return Kernel.from_source(COUNT_LAUNCH)


def _device_for(arrays: list[Array], models: list[_core.Model], instance: Instance) -> Device:
    places = (each.device for kind in (arrays, models) for each in kind)
    home = None if emulator_was_chosen() else next(filter(None, places), None)
    return home or resolve_device(float64=any(m.dtype == "float64" for m in instance.members))


def _option(name: str, value: Any, lowest: int) -> int | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; give an integer")
    if not lowest <= int(value) < 2**31:
        raise ValueError(f"{name} is {value}; give a number from {lowest} to {2**31 - 1}")
    return int(value)


def _model(value: Any, what: str) -> _core.Model:
    if not isinstance(value, Model):
        raise TypeError(
            f"{what} is a {type(value).__name__}; give a smalt.Model. One with a PyTorch module's "
            "config takes that module's params"
        )
    return value._native


def _borrow(value: Any, member: Member, what: str) -> Array:
    if member.is_random:
        if not isinstance(value, RandomSource):
            raise TypeError(f"{what} is a {type(value).__name__}; give a smalt.RandomSource(seed)")
        return borrow(value._state, what)
    # Anything else would be converted, and what the kernel wrote to the copy would be lost.
    if not (isinstance(value, Array) or hasattr(value, "__dlpack__")):
        raise TypeError(f"{what} is a {type(value).__name__}; give a NumPy array or a tensor")
    try:
        array = borrow(value, what, write=member.writable)
    except ValueError as error:
        if not member.writable:
            raise
        raise ValueError(f"{error}. If it is only read, declare it as a View<const T>") from None
    if member.is_output and 0 in array.strides and 0 not in array.shape:
        for axis, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
            if size > 1 and stride == 0:
                raise ValueError(
                    f"{what} is broadcast along axis {axis}, so its elements would overwrite each "
                    "other; give a copy"
                )
    return array
