"""A module as PyTorch operators, which tracers record. Eager calls skip them.

`smalt::tcnn_module` is a whole call, and decomposes into `smalt::tcnn_forward`. That and
`smalt::tcnn_backward` are opaque, and differentiable wherever a recorded graph is run.
"""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from smalt.tcnn._autograd import gradients, outputs, pairs
from smalt.tcnn._function import (
    DTYPE_NAMES,
    Direction,
    empty_gradients,
    function_of,
    is_jit_tracing,
    is_traced,
    unsupported,
)

# The public name came with PyTorch 2.3.
is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def call(x: Tensor, params: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    """A module's outputs, for autograd and for any tracer."""
    if not is_compiling():
        if not is_traced(x, params):
            return _evaluate(x, params, spec, dtype)
        if is_jit_tracing():
            _refuse_onnx_of_traces()
    y: Tensor = torch.ops.smalt.tcnn_module(x, params, spec, dtype)
    return y


def _evaluate(x: Tensor, params: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    function = function_of(spec)
    if x.dim() != 2 or x.shape[1] != function.inputs:
        raise RuntimeError(f"the input has shape {tuple(x.shape)}; give (batch, {function.inputs})")
    if x.dtype not in DTYPE_NAMES:
        x = x.float()
    if params.dtype != torch.float32:
        params = params.float()
    return outputs(function, dtype, x, params)


def _refuse_onnx(*_: Any) -> None:
    """The exporters' own errors would name an operator, and no remedy."""
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise unsupported("ONNX has no operator for")


@cache
def _refuse_onnx_of_traces() -> None:
    """A trace is exported without being run. Importing torch.onnx is too slow to do sooner."""
    onnx: Any = torch.onnx
    onnx.register_custom_op_symbolic("smalt::tcnn_module", _refuse_onnx, 9)


def _filled(found: Direction, like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if each is None else each for each in found)


def _module(x: Tensor, params: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    _refuse_onnx()
    return _evaluate(x, params, spec, dtype)


def _forward(x: Tensor, params: Tensor, parts: Any, spec: str, dtype: torch.dtype) -> Tensor:
    return function_of(spec).launch_forward(x, params, pairs(parts), dtype)


def _forward_node(x: Tensor, params: Tensor, parts: Any, spec: str, dtype: torch.dtype) -> Tensor:
    return outputs(function_of(spec), dtype, x, params, *parts)


def _forward_shape(x: Tensor, params: Tensor, parts: Any, spec: str, dtype: torch.dtype) -> Tensor:
    _refuse_onnx()
    return x.new_empty((x.shape[0], function_of(spec).outputs), dtype=dtype)


def _backward(x: Tensor, params: Tensor, w: Tensor, parts: Any, spec: str, wanted: Any) -> Any:
    return _filled(function_of(spec).launch_backward(x, params, w, pairs(parts), wanted), params)


def _backward_node(x: Tensor, params: Tensor, w: Tensor, parts: Any, spec: str, wanted: Any) -> Any:
    return _filled(gradients(function_of(spec), wanted, x, params, w, *parts), params)


def _backward_shape(
    x: Tensor, params: Tensor, w: Tensor, parts: Any, spec: str, wanted: Any
) -> Any:
    return _filled(empty_gradients(x, params, wanted), params)


_library: Any = torch.library.Library("smalt", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("tcnn_module(Tensor x, Tensor params, str spec, ScalarType dtype) -> Tensor")
_library.define(
    "tcnn_forward(Tensor x, Tensor params, Tensor?[] directions, str spec, ScalarType dtype)"
    " -> Tensor"
)
_library.define(
    "tcnn_backward(Tensor x, Tensor params, Tensor upstream, Tensor?[] directions, str spec,"
    " bool[] wanted) -> (Tensor, Tensor)"
)
_library.impl("tcnn_module", _module, "CompositeImplicitAutograd")
_library.impl("tcnn_forward", _forward, "CompositeExplicitAutograd")
_library.impl("tcnn_forward", _forward_node, "Autograd")
_library.impl("tcnn_forward", _forward_shape, "Meta")
_library.impl("tcnn_backward", _backward, "CompositeExplicitAutograd")
_library.impl("tcnn_backward", _backward_node, "Autograd")
_library.impl("tcnn_backward", _backward_shape, "Meta")
