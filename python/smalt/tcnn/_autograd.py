"""Autograd for a module. The two nodes here are each other's derivatives, at every order.

Both come from the scalar S = sum(w * D^k f[d1, ..., dk]): `Outputs` is its gradient for w, and
`Gradients` its gradient for (x, params). S is linear in w and in each direction, and symmetric in
the directions. A narrow network saves only its inputs, since the backward kernels recompute the
forward pass. A wide one also saves a tape, which each node hands to those that its backward makes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import _add_batch_dim, _unwrap_batched, unwrap_if_dead
from torch.autograd import forward_ad

from smalt.tcnn._batching import LegacyBatch, may_be_legacy_batch, stacked
from smalt.tcnn._function import Direction, Function, is_traced
from smalt.tcnn._merging import Merger, Term

# A node's inputs are (function, option, x, params, ...), and end with the directions' parts.
_X = 2

_functorch: Any = torch._C._functorch
is_transforming = torch._C._are_functorch_transforms_active


def is_plain(x: Tensor, params: Tensor) -> bool:
    """Whether nothing traces or transforms a call."""
    return not (is_traced(x, params) or is_transforming() or forward_ad._current_level >= 0)


def outputs(function: Function, dtype: torch.dtype, *tensors: Any) -> Tensor:
    """Takes x, params and the directions' parts."""
    if is_transforming():
        y = _transformed_outputs(function, dtype, tensors)
    elif len(tensors) > 2 and (batch := LegacyBatch.of(tensors)):
        y = batch.wrapped(outputs(function, dtype, *batch.stacked()))
    elif torch.is_grad_enabled() or forward_ad._current_level >= 0:
        y = _apply_outputs(function, dtype, *tensors)
    else:
        y = function.forward(tensors[0], tensors[1], pairs(tensors[2:]), dtype)
    return y


def gradients(
    function: Function,
    wanted: Sequence[bool],
    *tensors: Any,
    tape: list[Tensor] | None = None,
    origin: Any = None,
) -> Direction:
    """Takes x, params, w and the directions' parts. `origin` is an `Outputs` node that asks."""
    if not any(wanted):
        return None, None
    x, params, upstream, *parts = tensors
    if is_transforming():
        found = _spread(wanted, _apply_transformed_gradients(function, tuple(wanted), *tensors))
    elif (parts or may_be_legacy_batch(upstream)) and (batch := LegacyBatch.of(tensors)):
        dx, dparams = gradients(function, wanted, *batch.stacked(as_ensemble=wanted[1]))
        found = batch.wrapped(dx), batch.wrapped(dparams)
    elif torch.is_grad_enabled() or forward_ad._current_level >= 0:
        found = _spread(wanted, _apply_gradients(function, (wanted, tape, origin), *tensors))
    else:
        found = function.backward(x, params, upstream, pairs(parts), wanted, tape)
    return found


def pairs(parts: Sequence[Tensor | None]) -> list[Direction]:
    return [(parts[first], parts[first + 1]) for first in range(0, len(parts), 2)] if parts else []


class Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, dtype: torch.dtype, *tensors: Any) -> Tensor:
        x, params, *parts = tensors
        tape: list[Tensor] | None = [] if x.requires_grad or params.requires_grad else None
        y = function.forward(x, params, pairs(parts), dtype, tape)
        _save(ctx, function, dtype, tensors, tape)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        if ctx.merger is not None and (term := ctx.merger.collect()):
            return None, None, *_merged_gradients(ctx, upstream, term)
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        (x, params, *parts), tape = _saved(ctx)
        is_first_order = not (parts or torch.is_grad_enabled() or may_be_legacy_batch(upstream))
        if is_first_order and is_plain(x, params):  # The usual pass takes the shortest way.
            own = ctx.function.launch_backward(x, params, upstream, (), wanted_by(ctx), tape or ())
            return None, None, *own
        point, origin = (x, params, upstream), None if parts or ctx.transformed else ctx
        own = gradients(ctx.function, wanted_by(ctx), *point, *parts, tape=tape, origin=origin)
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
    def forward(ctx: Any, function: Function, options: Any, *tensors: Any) -> Any:
        (wanted, tape, origin), (x, params, upstream, *parts) = options, tensors
        found = function.backward(x, params, upstream, pairs(parts), wanted, tape, extends=True)
        _save(ctx, function, wanted, tensors, tape)
        if origin is not None:
            Merger.link(origin, ctx)
        return _present(found)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        direction = _spread(ctx.option, given)
        if direction[0] is None and direction[1] is None:
            return (None,) * len(ctx.needs_input_grad)
        (x, params, upstream, *parts), tape = _saved(ctx)
        point = x, params, upstream
        own: Direction = None, None
        if not _hands_over(ctx, point, direction, tape):
            own = gradients(ctx.function, wanted_by(ctx), *point, *parts, *direction, tape=tape)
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
        _save(ctx, inputs[0], inputs[1], inputs[_X:], None, transformed=True)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], function: Function, dtype: Any, *tensors: Any) -> Any:
        return outputs(function, dtype, *stacked(info.batch_size, tensors, dims[_X:])), 0


class _TransformedGradients(Gradients):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        function, wanted, x, params, upstream, *parts = inputs
        return _present(function.backward(x, params, upstream, pairs(parts), wanted))

    setup_context = staticmethod(_TransformedOutputs.setup_context)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], function: Function, wanted: Any, *tensors: Any) -> Any:
        whole = stacked(info.batch_size, tensors, dims[_X:], as_ensemble=wanted[1])
        return _present(gradients(function, wanted, *whole)), (0,) * sum(wanted)


_apply_transformed_outputs: Any = _TransformedOutputs.apply
_apply_transformed_gradients: Any = _TransformedGradients.apply


def _transformed_outputs(function: Function, dtype: torch.dtype, tensors: Sequence[Any]) -> Tensor:
    """Under `vmap` it applies the rule itself: PyTorch's way to it would double a small step."""
    level, size = _functorch.current_level(), None
    exposed, dims = [], []
    for each in tensors:
        tensor, dim = (None, None) if each is None else _unwrap_batched(unwrap_if_dead(each), level)
        if tensor is not None and dim is not None:  # So the innermost transform is a `vmap`.
            size = tensor.shape[dim]
        exposed.append(tensor)
        dims.append(dim)
    if size is None:
        unbatched: Tensor = _apply_transformed_outputs(function, dtype, *tensors)
        return unbatched
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        y = outputs(function, dtype, *stacked(size, exposed, dims))
    finally:
        _functorch.push_dynamic_layer_stack(layer)
    return _add_batch_dim(y, 0, level)


def _hands_over(
    ctx: Any, point: Sequence[Tensor], direction: Direction, tape: list[Tensor] | None
) -> bool:
    """Whether the `Outputs` node that made this one will work out its share of the gradients."""
    (x, params, upstream), (dx, dparams) = point, direction
    if ctx.origin is None or dx is None or dparams is not None or torch.is_grad_enabled():
        return False
    if may_be_legacy_batch(dx) or not is_plain(x, params):
        return False
    merger: Merger = ctx.origin.merger
    return merger.offer(ctx.origin, Term(upstream, dx, tape or ()))


def _merged_gradients(ctx: Any, of_values: Tensor | None, term: Term) -> Direction:
    ((x, params), _), (upstream, dx, tape) = _saved(ctx), term
    found: Direction = ctx.function.launch_backward(
        x, params, upstream, [(dx, None)], wanted_by(ctx), tape, of_values
    )
    return found


def _present(found: Direction) -> Sequence[Tensor | None]:
    return found[1:] if found[0] is None else found[:1] if found[1] is None else found


def _spread(wanted: Sequence[bool], present: Sequence[Tensor | None]) -> Direction:
    return present[0] if wanted[0] else None, present[-1] if wanted[1] else None


def _save(
    ctx: Any,
    function: Function,
    option: Any,
    tensors: Sequence[Any],
    tape: list[Tensor] | None,
    transformed: bool = False,
) -> None:
    ctx.function, ctx.option, ctx.transformed = function, option, transformed
    ctx.merger = ctx.origin = None
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *tape or ())
    if transformed or forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors)


def _saved(ctx: Any) -> tuple[Any, list[Tensor] | None]:
    """The inputs and any tape. What `torch.func.vjp` returns runs after its transform has ended."""
    saved, count = ctx.saved_tensors, len(ctx.needs_input_grad) - _X
    if ctx.transformed:
        return [None if each is None else unwrap_if_dead(each) for each in saved], None
    return (saved, None) if len(saved) == count else (saved[:count], list(saved[count:]))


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
