"""Autograd for a module. The two nodes here are each other's derivatives, at every order.

Both come from the scalar S = sum(w * D^k f[d1, ..., dk]): `Outputs` is its gradient for w, and
`Gradients` its gradient for (x, params). S is linear in w and in each direction, and symmetric in
the directions. Only inputs are saved, since the backward kernels recompute the forward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from smalt.tcnn._function import Direction, Function

# A node's inputs are (function, option, x, params, ...), and end with the directions' parts.
_X = 2


def outputs(function: Function, dtype: torch.dtype, *tensors: Tensor | None) -> Tensor:
    """Takes x, params and the directions' parts."""
    y: Tensor = _apply(Outputs, function, dtype, *tensors)
    return y


def pairs(parts: Sequence[Tensor | None]) -> list[Direction]:
    return [(parts[first], parts[first + 1]) for first in range(0, len(parts), 2)]


class Outputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Function, dtype: torch.dtype, x: Tensor, params: Tensor, *parts: Any
    ) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(x, params, *parts)
        return function.forward(x, params, pairs(parts), dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        x, params, *parts = ctx.saved_tensors
        point = x, params, upstream
        own = gradients(ctx.function, _wanted(ctx), *point, *parts)
        return None, None, *own, *_for_directions(ctx, point, parts, ())


class Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, wanted: Sequence[bool], *tensors: Any) -> Direction:
        ctx.function = function
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        x, params, upstream, *parts = tensors
        return function.backward(x, params, upstream, pairs(parts), wanted)

    @staticmethod
    def backward(ctx: Any, *direction: Tensor | None) -> Any:
        if all(part is None for part in direction):
            return (None,) * len(ctx.needs_input_grad)
        x, params, upstream, *parts = ctx.saved_tensors
        point = x, params, upstream
        own = gradients(ctx.function, _wanted(ctx), *point, *parts, *direction)
        for_upstream = None
        if ctx.needs_input_grad[_X + 2]:
            for_upstream = outputs(ctx.function, upstream.dtype, x, params, *parts, *direction)
        return None, None, *own, for_upstream, *_for_directions(ctx, point, parts, direction)


def gradients(function: Function, wanted: Sequence[bool], *tensors: Any) -> Direction:
    """Takes x, params, w and the directions' parts."""
    if not any(wanted):
        return None, None
    if torch.is_grad_enabled():
        found: Direction = _apply(Gradients, function, wanted, *tensors)
        return found
    x, params, upstream, *parts = tensors
    return function.backward(x, params, upstream, pairs(parts), wanted)


def _apply(node: Any, *inputs: Any) -> Any:
    """`apply`'s Python layer serves torch.func alone, and takes a sixth of a small call's time."""
    if torch._C._are_functorch_transforms_active():
        return node.apply(*inputs)
    return super(torch.autograd.Function, node).apply(*inputs)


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


def _wanted(ctx: Any) -> tuple[bool, bool]:
    """`needs_input_grad` alone would have `autograd.grad(y, x)` fill a whole grid's gradient."""
    for_x, for_params = ctx.needs_input_grad[_X : _X + 2]
    if for_x and for_params:
        try:
            for_params = torch._C._will_engine_execute_node(ctx.next_functions[1][0])
        except RuntimeError:  # Its answer for a leaf that `autograd.grad` was asked about.
            for_params = True
    return for_x, for_params
