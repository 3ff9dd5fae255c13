"""Makes a function the kernel of an operator's functional, in-place and out= forms."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
own = torch.ops.smalt_device

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("aten", "IMPL")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
# Like the pointwise operators, these cast their results to an out= tensor's dtype.
_CASTING = {"addr", "cholesky", "cholesky_inverse", "nansum", "std", "var"}


def find(name: str) -> OpOverload | None:
    """The operator "name" or "name.overload", if this version of PyTorch has it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet, None), overload or "default", None)


def implements(
    *names: str, direct: bool = False, traced: bool = False, apart: bool = False
) -> Callable[[_Function], _Function]:
    """The function takes all of the operator's arguments by position, and returns new tensors.

    Where it can, PyTorch checks the arguments and then calls the out= form. A `direct` function
    replaces every form. Autograd differentiates through a `traced` one, which needs no backward
    operator. If `apart`, an out= tensor may share no memory with the inputs.
    """

    def decorate(function: _Function) -> _Function:
        for operator in filter(None, map(find, names)):
            forms = [form for form in _forms_of(operator) if direct or _needs_kernel(form)]
            if operator not in forms and (traced or not forms):
                forms.append(operator)
            for form in forms:
                kernel = _kernel(form, operator, function, apart)
                keys = ["PrivateUse1"] + ["AutogradPrivateUse1"] * (traced and form is operator)
                for key in keys:
                    _library.impl(form, kernel, key)
        return function

    return decorate


def call(function: Callable[..., Any], operator: OpOverload, values: Sequence[Any]) -> Any:
    """Calls `function` as the operator is called, given all its arguments by position."""
    pairs = list(zip(operator._schema.arguments, values, strict=True))
    return function(
        *(value for declared, value in pairs if not declared.kwarg_only),
        **{declared.name: value for declared, value in pairs if declared.kwarg_only},
    )


def require(condition: object, message: str, kind: type[Exception] = RuntimeError) -> None:
    """PyTorch's operators raise RuntimeError for most bad arguments."""
    if not condition:
        raise kind(message)


def widened(x: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return x if x.dtype == torch.float64 else x.float()


def _needs_kernel(form: OpOverload) -> bool:
    name = form.name()
    return (
        torch._C._dispatch_has_kernel(name)
        and _has_kernel(name, "CPU")
        and not _has_kernel(name, "CompositeExplicitAutogradNonFunctional")
    )


def _inputs_of(form: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in form._schema.arguments if not each.is_out]


def _forms_of(operator: OpOverload) -> Iterator[OpOverload]:
    if operator._schema.is_mutable:
        yield operator
        return
    name = operator.overloadpacket.__name__
    for packet in filter(None, (getattr(aten, each, None) for each in (name, name + "_"))):
        for form in (getattr(packet, overload) for overload in packet.overloads()):
            if _inputs_of(form) == _inputs_of(operator):
                yield form


def _default_of(argument: Any) -> Any:
    """A schema gives a dtype as a number. The only one that is ever a default is int64."""
    is_dtype = argument.name == "dtype" and argument.default_value is not None
    return torch.int64 if is_dtype else argument.default_value


def _kernel(
    form: OpOverload, operator: OpOverload, function: Callable[..., Any], apart: bool
) -> Any:
    declared = form._schema.arguments
    outs = [each.name for each in declared if each.is_out and form is not operator]
    defaults = [(each.name, _default_of(each)) for each in declared if each.name not in outs]
    in_place = form.overloadpacket is not operator.overloadpacket
    casts = torch.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in _CASTING

    def kernel(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *(kwargs.get(name, default) for name, default in defaults[len(args) :])]
        if apart:
            for name, read in itertools.product(outs, tree_leaves(values) if outs else ()):
                own.require_apart(kwargs[name], read if isinstance(read, Tensor) else None)
        real = not any(isinstance(v, Tensor) and v.is_complex() for v in values)
        results = function(*values) if real else _fall_back(operator, values)
        destinations = [args[0]] if in_place else [kwargs[name] for name in outs]
        if not destinations:
            return results
        if len(destinations) > 1:
            starts = [to.data_ptr() for to in destinations if to.numel()]
            require(len(set(starts)) == len(starts), "out= tensors must not overlap", ValueError)
        several = isinstance(results, tuple)
        for to, result in zip(destinations, results if several else [results], strict=True):
            _store(to, result, in_place, casts)
        return tuple(destinations) if several else destinations[0]

    return kernel


def _store(destination: Tensor, result: Tensor, in_place: bool, casts: bool) -> None:
    require(
        result.dtype == destination.dtype
        or (casts and torch.can_cast(result.dtype, destination.dtype)),
        f"result type {result.dtype} can't be cast to the desired output type {destination.dtype}",
    )
    require(
        destination.device == result.device,
        f"Expected out tensor to have device {result.device}, but got {destination.device} instead",
    )
    if destination.shape != result.shape:
        require(not in_place, f"a result of {result.shape} does not fit in {destination.shape}")
        destination.resize_(result.shape)
    destination.copy_(result)


def _fall_back(operator: OpOverload, values: list[Any]) -> Any:
    device = next(v.device for v in values if isinstance(v, Tensor) and not v.is_cpu)
    own.announce_fallback(operator.name(), device)
    start = time.perf_counter()
    on_host = tree_map_only(Tensor, Tensor.cpu, values)
    for place, declared in enumerate(operator._schema.arguments):
        if declared.name == "generator":
            on_host[place] = own.host_generator(values[place], device)
    results = call(operator, operator, on_host)
    for declared, value, changed in zip(operator._schema.arguments, values, on_host, strict=True):
        if declared.is_write:
            results = value.copy_(changed)
    own.count_fallback(operator.name(), device, time.perf_counter() - start)
    return tree_map_only(Tensor, lambda result: result.to(device), results)
