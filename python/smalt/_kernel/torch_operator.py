"""A forward and a backward kernel as one PyTorch operator.

Both become operators, so that torch.compile can trace either pass without running a kernel.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from smalt._interop.adapter import dtype_name
from smalt._kernel.arguments import view_dtypes
from smalt._kernel.signature import Member, Signature

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef

Shapes = Callable[..., Mapping[str, Sequence[int]]]
Values = dict[str, Any]
_LAUNCH_OPTIONS = ("groups", "group_size", "scratch_bytes")
_GRADIENT = "grad_"


class Launchable(Protocol):
    _signature: Signature

    def __call__(self, *arguments: Any, **keywords: Any) -> None: ...


def register(
    name: str,
    forward: Launchable,
    backward: Launchable | None,
    shapes: Shapes | None,
    keywords: Values,
) -> "CustomOpDef":
    if not hasattr(torch.library, "custom_op"):
        raise ImportError(f"an operator needs PyTorch 2.4 or later, not {torch.__version__}")
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"name is {name!r}; give a namespace and a name, such as 'mine::blur'")
    kernels = [forward, backward] if backward else [forward]
    known = {p.name for kernel in kernels for p in kernel._signature.parameters if not p.is_type}
    if unknown := keywords.keys() - known - {*_LAUNCH_OPTIONS}:
        raise TypeError(f"{min(unknown)} is neither a template's integer nor a launch's option")
    first = _Pass(forward, keywords, lambda given: _result_shapes(first, shapes, given))
    if backward is None:
        return first.register(name)
    second = _Pass(backward, keywords, lambda given: _gradient_shapes(second, given))
    _check_backward(first, second)
    # It is given each input that it differentiates, whose shape the gradient takes.
    differentiated = {result.name.removeprefix(_GRADIENT) for result in second.results}
    differentiated -= {member.name for member in second.inputs}
    second.inputs += [member for member in first.inputs if member.name in differentiated]
    operator = first.register(name)
    _connect(operator, first, second.register(f"{name}_backward"), second)
    return operator


class _Pass:
    """A kernel as a function from its other members to new tensors for those that it writes."""

    def __init__(
        self,
        kernel: Launchable,
        keywords: Values,
        shapes: Callable[[Values], Mapping[str, Sequence[int]]],
    ) -> None:
        self.signature = signature = kernel._signature
        self.inputs = [member for member in signature.members if not member.writable]
        self.results = [member for member in signature.members if member.writable]
        if not self.results or not any(member.is_view for member in self.inputs):
            raise ValueError(f"{signature} must read a view of const values, and write another")
        if any(member.is_random for member in self.inputs):
            raise ValueError(f"{signature} has a RandomSource; pass an operator a tensor of seeds")
        if any(member.network for member in self.inputs):
            raise ValueError(
                f"{signature} has a Network, which an operator cannot take; call the kernel itself"
            )
        wanted = {*_LAUNCH_OPTIONS, *(parameter.name for parameter in signature.parameters)}
        self._keywords = {key: value for key, value in keywords.items() if key in wanted}
        self._kernel, self._shapes = kernel, shapes

    def register(self, name: str) -> "CustomOpDef":
        taken = ", ".join(f"{_schema_type(member)} {member.name}" for member in self.inputs)
        returned = ", ".join(["Tensor"] * len(self.results))
        returned = returned if len(self.results) == 1 else f"({returned})"

        def run(*arguments: Any) -> Any:
            given = self.named(arguments)
            results = self._allocate(given)
            self._launch(given | results)
            return _one_or_tuple(results)

        operator = torch.library.custom_op(
            name, run, mutates_args=(), schema=f"({taken}) -> {returned}"
        )
        operator.register_fake(lambda *given: _one_or_tuple(self._allocate(self.named(given))))
        return operator

    def named(self, arguments: Sequence[Any]) -> Values:
        return {member.name: value for member, value in zip(self.inputs, arguments, strict=True)}

    def _allocate(self, given: Values) -> dict[str, Tensor]:
        """An Output is left unset, and any other view starts as zeros, to be added to."""
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        chosen = view_dtypes(self.signature, dtypes)
        like, shapes = next(iter(tensors.values())), self._shapes(given)
        results = {}
        for member in self.results:
            dtype = getattr(torch, chosen.get(member.dtype, member.dtype), None)
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"no input gives {self.signature.describe(member)} its dtype")
            make = like.new_empty if member.is_output else like.new_zeros
            results[member.name] = make(tuple(shapes[member.name]), dtype=dtype)
        return results

    def _launch(self, values: Values) -> None:
        arguments = (
            values[m.name].contiguous() if m.is_view and not m.rank else values[m.name]
            for m in self.signature.members
        )
        self._kernel(*arguments, **self._keywords)


def _result_shapes(
    forward: _Pass, shapes: Shapes | None, given: Values
) -> Mapping[str, Sequence[int]]:
    names = [member.name for member in forward.results]
    if shapes is not None:
        found = shapes(*given.values())
        if not isinstance(found, Mapping) or found.keys() != {*names}:
            raise ValueError(f"shapes gave {found!r}; give a dict with a shape for each of {names}")
        return found
    first, *others = (value.shape for value in given.values() if isinstance(value, Tensor))
    for other in others:
        if other != first:
            raise ValueError(
                f"{forward.signature} got shapes {tuple(first)} and {tuple(other)}; give tensors "
                "of one shape, or give torch_operator a `shapes` function"
            )
    return dict.fromkeys(names, first)


def _gradient_shapes(backward: _Pass, given: Values) -> Mapping[str, Sequence[int]]:
    return {m.name: given[m.name.removeprefix(_GRADIENT)].shape for m in backward.results}


def _check_backward(forward: _Pass, backward: _Pass) -> None:
    readable = [member.name for member in forward.signature.members]
    readable += [_GRADIENT + member.name for member in forward.results]
    writable = [_GRADIENT + member.name for member in forward.inputs if member.is_view]
    for member in backward.signature.members:
        if member.name not in (allowed := writable if member.writable else readable):
            raise ValueError(
                f"{backward.signature.describe(member)} is unknown; a backward kernel may "
                f"{'write' if member.writable else 'read'} {', '.join(allowed)}"
            )


def _connect(operator: Any, forward: _Pass, differentiate: Any, backward: _Pass) -> None:
    written = [member.name.removeprefix(_GRADIENT) for member in backward.results]

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        known = forward.named(inputs) | _by_name(forward.results, output)
        needed = {m.name: known[m.name] for m in backward.inputs if m.name in known}
        ctx.saved_names = [name for name, value in needed.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(needed.pop(name) for name in ctx.saved_names))
        ctx.numbers = needed

    def gradients(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        for member, is_needed in zip(forward.inputs, ctx.needs_input_grad, strict=True):
            if is_needed and member.name not in written:
                raise RuntimeError(
                    f"{member.name} requires a gradient, but {backward.signature} has no "
                    f"{_GRADIENT}{member.name}; add it, or pass {member.name}.detach()"
                )
        known = ctx.numbers | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        known |= {_GRADIENT + k: v for k, v in _by_name(forward.results, upstream).items()}
        found = _by_name(backward.results, differentiate(*(known[m.name] for m in backward.inputs)))
        return tuple(found.get(_GRADIENT + member.name) for member in forward.inputs)

    operator.register_autograd(gradients, setup_context=save)


def _schema_type(member: Member) -> str:
    if member.is_view:
        return "Tensor"
    return "bool" if member.dtype == "bool" else "SymInt" if "int" in member.dtype else "Scalar"


def _one_or_tuple(results: dict[str, Tensor]) -> Tensor | tuple[Tensor, ...]:
    values = tuple(results.values())
    return values[0] if len(values) == 1 else values


def _by_name(members: list[Member], values: Tensor | Sequence[Tensor]) -> dict[str, Tensor]:
    each = [values] if isinstance(values, Tensor) else values
    return {member.name: value for member, value in zip(members, each, strict=True)}
