"""`module.derivatives`: the outputs with their derivatives along each axis of the input.

A plain call and its backward pass are each one call to the core. Anything more, such as a tracer,
a transform or a second backward pass, gets the same results from `_autograd`'s nodes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from smalt.tcnn._autograd import gradients, is_plain, outputs, total_gradients, wanted_by
from smalt.tcnn._batching import may_be_legacy_batch
from smalt.tcnn._function import (
    DTYPE_NAMES,
    Function,
    function_of,
    is_jit_tracing,
    unsupported,
)
from smalt.tcnn._operators import BEFORE_TRANSFORMS, is_compiling, is_one_row, wrong_shape


def derivatives(
    x: Tensor, params: Tensor, spec: str, dtype: torch.dtype, max_level: Tensor | None, order: int
) -> tuple[Tensor, ...]:
    """For autograd and for any tracer."""
    if is_compiling():
        return tuple(torch.ops.smalt.tcnn_derivatives(x, params, spec, dtype, order, max_level))
    if is_jit_tracing():
        raise unsupported("torch.jit.trace cannot record the derivatives of")
    return tuple(_evaluate(x, params, spec, dtype, order, max_level))


def _evaluate(
    x: Tensor,
    params: Tensor,
    spec: str,
    dtype: torch.dtype,
    order: int,
    max_level: Tensor | None = None,
) -> Sequence[Tensor]:
    function = function_of(spec).up_to(max_level)
    if is_one_row(x, function.inputs):
        return [each[0] for each in _evaluate(x[None], params, spec, dtype, order, max_level)]
    if x.dim() != 2 or x.shape[1] != function.inputs:
        raise wrong_shape(x, function.inputs)
    x, params = x if x.dtype in DTYPE_NAMES else x.float(), params.float().flatten()
    if is_plain(x, params):
        results: Sequence[Tensor] = _apply(function, (order, dtype), x, params)
        return results
    return [outputs(function, dtype, x, params)] + [
        torch.stack([outputs(function, dtype, x, params, *axis * times) for axis in _axes(x)], 2)
        for times in range(1, order + 1)
    ]


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, form: Any, x: Tensor, params: Tensor) -> Any:
        ctx.function = function
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, params)
        return function.launch_derivatives(x, params, *form)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        (x, params), wanted = ctx.saved_tensors, wanted_by(ctx)
        given = [each for each in upstream if each is not None]
        if is_plain(x, params) and not (
            torch.is_grad_enabled() or any(map(may_be_legacy_batch, given))
        ):
            return (
                None,
                None,
                *ctx.function.launch_derivatives_backward(x, params, upstream, wanted),
            )
        terms = [gradients(ctx.function, wanted, x, params, *each) for each in _terms(x, upstream)]
        return None, None, *total_gradients(terms)


_apply: Any = _Derivatives.apply


def _axes(x: Tensor) -> list[tuple[Tensor, None]]:
    """A direction along each."""
    units = torch.eye(x.shape[1], dtype=torch.float32, device=x.device)
    return [(unit.expand(x.shape), None) for unit in units]


def _terms(x: Tensor, upstream: Sequence[Tensor | None]) -> Iterator[tuple[Any, ...]]:
    """Each part of the results' gradients, followed by its directions' parts."""
    for order, gradient in enumerate(upstream):
        if gradient is not None and order == 0:
            yield (gradient,)
        elif gradient is not None:
            for index, axis in enumerate(_axes(x)):
                yield gradient.select(2, index), *axis * order


_library: Any = torch.library.Library("smalt", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "tcnn_derivatives(Tensor x, Tensor params, str spec, ScalarType dtype, int order,"
    " Tensor? max_level=None) -> Tensor[]"
)
_library.impl("tcnn_derivatives", _evaluate, "CompositeImplicitAutograd")
_library.impl("tcnn_derivatives", _evaluate, BEFORE_TRANSFORMS)
