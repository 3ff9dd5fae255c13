"""A module as PyTorch operators, which tracers record. Eager calls skip them.

`smalt::tcnn_module` is a whole call, and decomposes into `smalt::tcnn_forward`. That and
`smalt::tcnn_backward` are opaque, and differentiable wherever a recorded graph is run.
"""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from smalt.tcnn._autograd import gradients, is_transforming, outputs, pairs
from smalt.tcnn._function import (
    DTYPE_NAMES,
    Direction,
    Function,
    empty_gradients,
    function_of,
    is_jit_tracing,
    is_traced,
    unsupported,
)

# An operator's kernel under this key runs before any torch.func transform has seen the call, so
# the nodes' own rules still apply.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"

# The public name came with PyTorch 2.3.
is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def call(
    x: Tensor, params: Tensor, spec: str, dtype: torch.dtype, max_level: Tensor | None
) -> Tensor:
    """A module's outputs, for autograd and for any tracer."""
    if not is_compiling():
        if not is_traced(x, params):
            return _evaluate(x, params, spec, dtype, max_level)
        if is_jit_tracing():
            _refuse_onnx_of_traces()
    y: Tensor = torch.ops.smalt.tcnn_module(x, params, spec, dtype, max_level)
    return y


def is_one_row(x: Tensor, inputs: int) -> bool:
    """As `vmap` shows each row of a batch."""
    return x.shape == (inputs,) and is_transforming()


def wrong_shape(x: Tensor, inputs: int) -> RuntimeError:
    return RuntimeError(f"the input has shape {tuple(x.shape)}; give (batch, {inputs})")


def _evaluate(
    x: Tensor, params: Tensor, spec: str, dtype: torch.dtype, max_level: Tensor | None
) -> Tensor:
    function = function_of(spec) if max_level is None else function_of(spec).up_to(max_level)
    if x.dim() != 2 or x.shape[1] != function.inputs:
        if is_one_row(x, function.inputs):
            return _evaluate(x[None], params, spec, dtype, max_level)[0]
        raise wrong_shape(x, function.inputs)
    if x.dtype not in DTYPE_NAMES:
        x = x.float()
    if params.dtype != torch.float32 or params.dim() != 1:
        params = params.float().flatten()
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


def _function(spec: str, max_level: Tensor | None = None) -> Function:
    """The dispatcher leaves out a last argument that has its default."""
    return function_of(spec).up_to(max_level)


def _module(
    x: Tensor, params: Tensor, spec: str, dtype: torch.dtype, max_level: Tensor | None = None
) -> Tensor:
    _refuse_onnx()
    return _evaluate(x, params, spec, dtype, max_level)


def _forward(x: Tensor, params: Tensor, parts: Any, spec: str, dtype: Any, *level: Any) -> Tensor:
    return _function(spec, *level).launch_forward(x, params, pairs(parts), dtype)


def _forward_node(
    x: Tensor, params: Tensor, parts: Any, spec: str, dtype: Any, *level: Any
) -> Tensor:
    return outputs(_function(spec, *level), dtype, x, params, *parts)


def _forward_shape(x: Tensor, params: Tensor, parts: Any, spec: str, dtype: Any, *_: Any) -> Tensor:
    _refuse_onnx()
    return function_of(spec).empty_outputs(x, dtype)


def _backward(
    x: Tensor, params: Tensor, w: Tensor, parts: Any, spec: str, wanted: Any, *level: Any
) -> Any:
    found = _function(spec, *level).launch_backward(x, params, w, pairs(parts), wanted)
    return _filled(found, params)


def _backward_node(
    x: Tensor, params: Tensor, w: Tensor, parts: Any, spec: str, wanted: Any, *level: Any
) -> Any:
    return _filled(gradients(_function(spec, *level), wanted, x, params, w, *parts), params)


def _backward_shape(
    x: Tensor, params: Tensor, w: Tensor, parts: Any, spec: str, wanted: Any, *_: Any
) -> Any:
    return _filled(empty_gradients(x, params, wanted), params)


_library: Any = torch.library.Library("smalt", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "tcnn_module(Tensor x, Tensor params, str spec, ScalarType dtype, Tensor? max_level=None)"
    " -> Tensor"
)
_library.define(
    "tcnn_forward(Tensor x, Tensor params, Tensor?[] directions, str spec, ScalarType dtype,"
    " Tensor? max_level=None) -> Tensor"
)
_library.define(
    "tcnn_backward(Tensor x, Tensor params, Tensor upstream, Tensor?[] directions, str spec,"
    " bool[] wanted, Tensor? max_level=None) -> (Tensor, Tensor)"
)
_library.impl("tcnn_module", _module, "CompositeImplicitAutograd")
_library.impl("tcnn_module", _module, BEFORE_TRANSFORMS)
_library.impl("tcnn_forward", _forward, "CompositeExplicitAutograd")
_library.impl("tcnn_forward", _forward_node, "Autograd")
_library.impl("tcnn_forward", _forward_node, BEFORE_TRANSFORMS)
_library.impl("tcnn_forward", _forward_shape, "Meta")
_library.impl("tcnn_backward", _backward, "CompositeExplicitAutograd")
_library.impl("tcnn_backward", _backward_node, "Autograd")
_library.impl("tcnn_backward", _backward_node, BEFORE_TRANSFORMS)
_library.impl("tcnn_backward", _backward_shape, "Meta")
