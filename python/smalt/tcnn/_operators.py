"""A module as PyTorch operators, which torch.compile can trace. Eager calls skip them.

`smalt::tcnn_module` is differentiable, and decomposes into the two opaque ones.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from smalt.tcnn._autograd import outputs, pairs
from smalt.tcnn._function import Direction, Function, empty_gradients, function_of


class _Dispatched(Function):
    """Makes each call through an operator, where a tracer sees it."""

    def forward(
        self, x: Tensor, params: Tensor, directions: Sequence[Direction], dtype: torch.dtype
    ) -> Tensor:
        y: Tensor = torch.ops.smalt.tcnn_forward(x, params, _parts(directions), self.spec, dtype)
        return y

    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        directions: Sequence[Direction],
        wanted: Sequence[bool],
    ) -> Direction:
        dx, dparams = torch.ops.smalt.tcnn_backward(
            x, params, upstream, _parts(directions), self.spec, list(wanted)
        )
        return dx if wanted[0] else None, dparams if wanted[1] else None


_dispatched = cache(_Dispatched)


def _parts(directions: Sequence[Direction]) -> list[Tensor | None]:
    return [part for direction in directions for part in direction]


def _filled(gradients: Direction, like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if each is None else each for each in gradients)


def _module(x: Tensor, params: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    return outputs(_dispatched(spec), dtype, x, params)


def _forward(x: Tensor, params: Tensor, parts: Any, spec: str, dtype: torch.dtype) -> Tensor:
    return function_of(spec).forward(x, params, pairs(parts), dtype)


def _forward_shape(x: Tensor, params: Tensor, parts: Any, spec: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], function_of(spec).outputs), dtype=dtype)


def _backward(x: Tensor, params: Tensor, w: Tensor, parts: Any, spec: str, wanted: Any) -> Any:
    return _filled(function_of(spec).backward(x, params, w, pairs(parts), wanted), params)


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
_library.impl("tcnn_forward", _forward_shape, "Meta")
_library.impl("tcnn_backward", _backward_shape, "Meta")
for _key in ("CPU", "CUDA", "XPU"):
    _library.impl("tcnn_forward", _forward, _key)
    _library.impl("tcnn_backward", _backward, _key)
