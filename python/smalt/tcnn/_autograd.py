"""Autograd for a module. The two nodes here are each other's derivatives, at every order.

Both come from the scalar S = sum(w * D^k f[d1, ..., dk]): `Outputs` is its gradient for w, and
`Gradients` its gradient for (x, params). S is linear in w and in each direction, and symmetric in
the directions. Only inputs are saved, since the backward kernels recompute the forward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, _add_batch_dim, _unwrap_batched, unwrap_if_dead
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad

from smalt.tcnn._batching import Batch, LegacyBatch, may_be_legacy_batch
from smalt.tcnn._function import Direction, Function

# A node's inputs are (function, option, x, params, ...), and end with the directions' parts.
_X = 2

is_transforming = torch._C._are_functorch_transforms_active


def outputs(function: Function, dtype: torch.dtype, *tensors: Any) -> Tensor:
    """Takes x, params and the directions' parts."""
    if is_transforming():
        y = _transformed_outputs(function, dtype, tensors)
    elif len(tensors) > 2 and (batch := LegacyBatch.of(tensors)):
        y = batch.wrapped(_batched_outputs(batch, function, dtype))
    elif torch.is_grad_enabled() or forward_ad._current_level >= 0:
        y = _apply_outputs(function, dtype, *tensors)
    else:
        y = function.forward(tensors[0], tensors[1], pairs(tensors[2:]), dtype)
    return y


def gradients(function: Function, wanted: Sequence[bool], *tensors: Any) -> Direction:
    """Takes x, params, w and the directions' parts."""
    if not any(wanted):
        return None, None
    x, params, upstream, *parts = tensors
    if is_transforming():
        found = _spread(wanted, _apply_transformed_gradients(function, tuple(wanted), *tensors))
    elif (parts or may_be_legacy_batch(upstream)) and (batch := LegacyBatch.of(tensors)):
        dx, dparams = _batched_gradients(batch, function, wanted)
        found = batch.wrapped(dx), batch.wrapped(dparams)
    elif torch.is_grad_enabled() or forward_ad._current_level >= 0:
        found = _spread(wanted, _apply_gradients(function, wanted, *tensors))
    else:
        found = function.backward(x, params, upstream, pairs(parts), wanted)
    return found


def pairs(parts: Sequence[Tensor | None]) -> list[Direction]:
    return [(parts[first], parts[first + 1]) for first in range(0, len(parts), 2)] if parts else []


class Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, dtype: torch.dtype, *tensors: Any) -> Tensor:
        _save(ctx, function, dtype, tensors)
        x, params, *parts = tensors
        return function.forward(x, params, pairs(parts), dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        x, params, *parts = _saved(ctx)
        point = x, params, upstream
        own = gradients(ctx.function, wanted_by(ctx), *point, *parts)
        return None, None, *own, *(_for_directions(ctx, point, parts, ()) if parts else ())

    @staticmethod
    def jvp(ctx: Any, _function: None, _dtype: None, *tangents: Tensor | None) -> Tensor | None:
        with forward_ad._set_fwd_grad_enabled(True):
            x, params, *parts = _primals(ctx)
            varied = _varied_directions(parts, tangents[:2], tangents[2:])
            return _total([outputs(ctx.function, ctx.option, x, params, *each) for each in varied])


class Gradients(torch.autograd.Function):
    """It gives only those that are wanted: forward mode in PyTorch 2.1 fails on a None."""

    @staticmethod
    def forward(ctx: Any, function: Function, wanted: Sequence[bool], *tensors: Any) -> Any:
        _save(ctx, function, wanted, tensors)
        x, params, upstream, *parts = tensors
        return _present(function.backward(x, params, upstream, pairs(parts), wanted))

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        direction = _spread(ctx.option, given)
        if direction[0] is None and direction[1] is None:
            return (None,) * len(ctx.needs_input_grad)
        x, params, upstream, *parts = _saved(ctx)
        point = x, params, upstream
        own = gradients(ctx.function, wanted_by(ctx), *point, *parts, *direction)
        for_upstream = None
        if ctx.needs_input_grad[_X + 2]:
            for_upstream = outputs(ctx.function, upstream.dtype, x, params, *parts, *direction)
        return None, None, *own, for_upstream, *_for_directions(ctx, point, parts, direction)

    @staticmethod
    def jvp(ctx: Any, _function: None, _wanted: Any, *tangents: Tensor | None) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            x, params, upstream, *parts = _primals(ctx)
            varied = [
                [upstream, *each] for each in _varied_directions(parts, tangents[:2], tangents[3:])
            ]
            if tangents[2] is not None:
                varied.append([tangents[2], *parts])
            terms = [gradients(ctx.function, ctx.option, x, params, *each) for each in varied]
            return _present(total_gradients(terms))


# `apply`'s Python layer serves torch.func alone, and takes a sixth of a small call's time.
_apply_outputs: Any = super(torch.autograd.Function, Outputs).apply
_apply_gradients: Any = super(torch.autograd.Function, Gradients).apply


class _TransformedOutputs(Outputs):
    """The form that torch.func needs, which costs the host more."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        function, dtype, x, params, *parts = inputs
        y: Tensor = function.forward(x, params, pairs(parts), dtype)
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, inputs[0], inputs[1], inputs[_X:], transformed=True)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], function: Function, dtype: Any, *tensors: Any) -> Any:
        return _batched_outputs(Batch(info.batch_size, tensors, dims[_X:]), function, dtype), 0


class _TransformedGradients(Gradients):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        function, wanted, x, params, upstream, *parts = inputs
        return _present(function.backward(x, params, upstream, pairs(parts), wanted))

    setup_context = staticmethod(_TransformedOutputs.setup_context)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], function: Function, wanted: Any, *tensors: Any) -> Any:
        found = _batched_gradients(Batch(info.batch_size, tensors, dims[_X:]), function, wanted)
        return _present(found), (0,) * sum(wanted)


_apply_transformed_outputs: Any = _TransformedOutputs.apply
_apply_transformed_gradients: Any = _TransformedGradients.apply


def _transformed_outputs(function: Function, dtype: torch.dtype, tensors: Sequence[Any]) -> Tensor:
    """Under `vmap` it applies the rule itself: PyTorch's way to it would double a small step."""
    transform: Any = retrieve_current_functorch_interpreter()
    if transform.key() == TransformType.Vmap:
        level = transform.level()
        exposed = [
            (None, None) if each is None else _unwrap_batched(unwrap_if_dead(each), level)
            for each in tensors
        ]
        dims = [dim for _, dim in exposed]
        if any(dim is not None for dim in dims):
            with transform.lower():
                batch = Batch(transform.batch_size(), [each for each, _ in exposed], dims)
                y = _batched_outputs(batch, function, dtype)
            return _add_batch_dim(y, 0, level)
    unbatched: Tensor = _apply_transformed_outputs(function, dtype, *tensors)
    return unbatched


def _batched_outputs(batch: Batch, function: Function, dtype: torch.dtype) -> Tensor:
    return batch.unfolded_rows(outputs(function, dtype, *batch.folded()))


def _batched_gradients(batch: Batch, function: Function, wanted: Sequence[bool]) -> Direction:
    dx, dparams = gradients(function, wanted, *batch.folded(as_ensemble=wanted[1]))
    return (
        None if dx is None else batch.unfolded_rows(dx),
        None if dparams is None else batch.unfolded_parameters(dparams),
    )


def _present(found: Direction) -> Sequence[Tensor | None]:
    return found[1:] if found[0] is None else found[:1] if found[1] is None else found


def _spread(wanted: Sequence[bool], present: Sequence[Tensor | None]) -> Direction:
    return present[0] if wanted[0] else None, present[-1] if wanted[1] else None


def _save(
    ctx: Any, function: Function, option: Any, tensors: Sequence[Any], transformed: bool = False
) -> None:
    ctx.function, ctx.option, ctx.transformed = function, option, transformed
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    if transformed or forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors)


def _saved(ctx: Any) -> Any:
    """The function that `torch.func.vjp` returns runs after its transform has ended."""
    if not ctx.transformed:
        return ctx.saved_tensors
    return [None if each is None else unwrap_if_dead(each) for each in ctx.saved_tensors]


def _primals(ctx: Any) -> list[Any]:
    """The inputs without the tangents that `jvp` is given, but with any of outer transforms.

    PyTorch calls `jvp` with forward mode off, which would make a `jvp` of a `jvp` wrong.
    """
    unpack: Any = forward_ad.unpack_dual
    return [None if each is None else unpack(each, level=0).primal for each in ctx.saved_tensors]


def _varied_directions(
    parts: list[Any], of_point: Sequence[Tensor | None], of_parts: Sequence[Tensor | None]
) -> list[list[Any]]:
    """Each term's directions: one more for the point's tangent, or one replaced by its own."""
    candidates = [(of_point, parts)] + [
        (of_parts[first : first + 2], parts[:first] + parts[first + 2 :])
        for first in range(0, len(parts), 2)
    ]
    return [
        [*others, dx, dparams]
        for (dx, dparams), others in candidates
        if dx is not None or dparams is not None
    ]


def total_gradients(terms: Sequence[Direction]) -> Direction:
    return _total([dx for dx, _ in terms]), _total([dparams for _, dparams in terms])


def _total(terms: list[Any]) -> Tensor | None:
    return None if not terms or terms[0] is None else sum(terms[1:], terms[0])


def _for_directions(
    ctx: Any, point: Sequence[Tensor], parts: list[Any], added: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """S's gradient for a direction is that for (x, params) of S without the direction."""
    found: list[Tensor | None] = []
    for first in range(0, len(parts), 2):
        wanted = ctx.needs_input_grad[-len(parts) :][first : first + 2]
        others = parts[:first] + parts[first + 2 :]
        found += gradients(ctx.function, wanted, *point, *others, *added)
    return found


def wanted_by(ctx: Any) -> tuple[bool, bool]:
    """`needs_input_grad` alone would have `autograd.grad(y, x)` fill a whole grid's gradient."""
    for_x, for_params = ctx.needs_input_grad[_X : _X + 2]
    if for_x and for_params:
        try:
            for_params = torch._C._will_engine_execute_node(ctx.next_functions[1][0])
        except RuntimeError:  # Its answer for a leaf that `autograd.grad` was asked about.
            for_params = True
    return for_x, for_params
