"""The function f(x, params) that a module computes, and its derivatives, on PyTorch's tensors.

A direction is a pair (dx, dparams), either of which may be None. With directions, each result is
differentiated along every one of them in turn.

Parameters with two dimensions are an ensemble's, whose members take equal runs of x's rows.

A tape is a list of byte tensors, in which a wide network leaves its work for later calls; see
`smalt::Tape`. A call that `extends` it appends its own segment, if it has a use for one.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from smalt import _core
from smalt._core import Array
from smalt._interop import borrow_tensor, device_of_tensor

Direction: TypeAlias = tuple[Tensor | None, Tensor | None]

DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}

_MAX_DIRECTIONS = 2
_CPU = torch.device("cpu")
_PLAIN = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch

# PyTorch is removing TorchScript.
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)


class Function:
    """Runs on the tensors' device and current stream, outside autograd.

    A tracer cannot see a kernel fill a tensor, so under one `forward` and `backward` go through
    the operators of `_operators`, which come back to `launch_forward` and `launch_backward`.

    Args:
        spec: JSON with `inputs`, `outputs`, `encoding`, `network` and `precision`. Pickles and
            compiled graphs hold this text.

    Attributes:
        max_level: A CPU scalar, or None for all levels. It is a tensor so that a compiled graph
            takes it as an input, and it is never written, so that a backward pass sees the value
            that its forward pass saw.
    """

    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.max_level: Tensor | None = None
        self._natives: dict[torch.device, _core.Module] = {}
        self.inputs, self.outputs = self.native().n_input_dims, self.native().n_output_dims

    def up_to(self, max_level: Tensor | None) -> "Function":
        """The same function with that many levels."""
        if max_level is self.max_level:
            return self
        limited = Function.__new__(Function)  # `copy.copy` would take as long as a small call.
        limited.__dict__ = self.__dict__ | {"max_level": max_level}
        return limited

    def native(self, x: Tensor | None = None) -> _core.Module:
        """The core's module for `x`'s device, or else for the CPU."""
        place = _CPU if x is None else x.device
        return self._natives.get(place) or self._add_native(place, x)

    def _add_native(self, place: torch.device, x: Tensor | None) -> _core.Module:
        spec = json.loads(self.spec)
        native = _core.Module(
            _core.find_device("cpu") if x is None else device_of_tensor(x),
            spec["inputs"],
            spec["outputs"],
            json.dumps(spec["encoding"]),
            None if spec["network"] is None else json.dumps(spec["network"]),
            spec["precision"],
        )
        return self._natives.setdefault(place, native)

    def named_views(self, flat: Tensor) -> dict[str, Tensor]:
        views = {}
        for name, offset, rows, columns in self.native().parameter_blocks():
            block = flat[offset : offset + rows * max(columns, 1)]
            views[name] = block.view(rows, columns) if columns else block
        return views

    def forward(
        self,
        x: Tensor,
        params: Tensor,
        directions: Sequence[Direction],
        dtype: torch.dtype,
        extends: list[Tensor] | None = None,
    ) -> Tensor:
        """The outputs."""
        if not is_traced(x, params):
            if extends is not None and not directions and params.dim() == 1:
                self._extend(extends, x)
            return self.launch_forward(x, params, directions, dtype, extends or ())
        with torch._C._AutoDispatchBelowAutograd():
            y: Tensor = torch.ops.smalt.tcnn_forward(
                x, params, _parts(directions), self.spec, dtype, self.max_level
            )
        return y

    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        directions: Sequence[Direction],
        wanted: Sequence[bool],
        tape: list[Tensor] | None = None,
        extends: bool = False,
    ) -> Direction:
        """The float32 gradients of sum(upstream * outputs) for x and params, where wanted."""
        if not is_traced(x, params):
            if tape and extends and len(tape) == 1 + len(directions):
                self._extend(tape, x)
            return self.launch_backward(x, params, upstream, directions, wanted, tape or ())
        if is_jit_tracing():
            raise unsupported("torch.jit.trace cannot record the derivatives of")
        with torch._C._AutoDispatchBelowAutograd():
            dx, dparams = torch.ops.smalt.tcnn_backward(
                x, params, upstream, _parts(directions), self.spec, list(wanted), self.max_level
            )
        return dx if wanted[0] else None, dparams if wanted[1] else None

    def _extend(self, tape: list[Tensor], x: Tensor) -> None:
        size = self.native(x).tape_bytes(x.shape[0], len(tape))
        if size and x.is_cpu:  # See `_allocator`.
            segment = Array.empty(device_of_tensor(x), (size,), "uint8")
            tape.append(from_dlpack(segment.to_dlpack(1, 0)))
        elif size:
            tape.append(x.new_empty(size, dtype=torch.uint8))

    def launch_forward(
        self,
        x: Tensor,
        params: Tensor,
        directions: Sequence[Direction],
        dtype: torch.dtype,
        tape: Sequence[Tensor] = (),
    ) -> Tensor:
        y = x.new_empty(x.shape[0], self.outputs, dtype=dtype)
        self.native(x).forward(
            borrow_tensor(x, "the input"),
            borrow_tensor(params.contiguous(), "params"),
            borrow_tensor(y, "the output"),
            _borrow_directions(directions) if directions else (),
            _allocator(x.device),
            None if self.max_level is None else int(self.max_level),
            [borrow_tensor(segment, "the tape") for segment in tape] if tape else (),
        )
        return y

    def launch_backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        directions: Sequence[Direction],
        wanted: Sequence[bool],
        tape: Sequence[Tensor] = (),
        of_values: Tensor | None = None,
    ) -> Direction:
        """`of_values` adds the gradients of sum(of_values * outputs), with no direction."""
        dx, dparams = empty_gradients(x, params, wanted)
        self.native(x).backward(
            borrow_tensor(x, "the input"),
            borrow_tensor(params.contiguous(), "params"),
            borrow_tensor(upstream, "the output's gradient"),
            None if dx is None else borrow_tensor(dx, "a gradient"),
            None if dparams is None else borrow_tensor(dparams, "a gradient"),
            _borrow_directions(directions) if directions else (),
            _allocator(x.device),
            torch.are_deterministic_algorithms_enabled(),
            None if self.max_level is None else int(self.max_level),
            [borrow_tensor(segment, "the tape") for segment in tape] if tape else (),
            None if of_values is None else borrow_tensor(of_values, "the output's gradient"),
        )
        return dx, dparams

    def launch_derivatives(
        self, x: Tensor, params: Tensor, order: int, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """The outputs, and `order` tensors of their derivatives along each axis."""
        y = x.new_empty(x.shape[0], self.outputs, dtype=dtype)
        results = y, *(y.new_empty(*y.shape, self.inputs) for _ in range(order))
        self.native(x).derivatives(
            borrow_tensor(x, "the input"),
            borrow_tensor(params.contiguous(), "params"),
            [borrow_tensor(each.flatten(1), "the output") for each in results],
            _allocator(x.device),
            None if self.max_level is None else int(self.max_level),
        )
        return results

    def launch_derivatives_backward(
        self, x: Tensor, params: Tensor, upstream: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Direction:
        dx, dparams = empty_gradients(x, params, wanted)
        self.native(x).derivatives_backward(
            borrow_tensor(x, "the input"),
            borrow_tensor(params.contiguous(), "params"),
            [_borrow_optional(None if each is None else each.flatten(1)) for each in upstream],
            _borrow_optional(dx),
            _borrow_optional(dparams),
            _allocator(x.device),
            torch.are_deterministic_algorithms_enabled(),
            None if self.max_level is None else int(self.max_level),
        )
        return dx, dparams


@cache
def function_of(spec: str) -> Function:
    """Kept for good, since a captured CUDA graph may outlive its module."""
    return Function(spec)


def is_traced(x: Tensor, params: Tensor) -> bool:
    """Whether something records or fakes PyTorch's operators."""
    return (
        type(x) not in _PLAIN
        or type(params) not in _PLAIN
        or torch._C._len_torch_dispatch_stack() > 0
        or is_jit_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def unsupported(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} a smalt.tcnn module. Replace it by its to_torch(), a copy in plain PyTorch"
    )


def empty_gradients(x: Tensor, params: Tensor, wanted: Sequence[bool]) -> Direction:
    return (
        x.new_empty(*x.shape, dtype=torch.float32) if wanted[0] else None,
        params.new_empty(*params.shape) if wanted[1] else None,
    )


def _parts(directions: Sequence[Direction]) -> list[Tensor | None]:
    return [part for direction in directions for part in direction]


def _borrow_optional(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else borrow_tensor(tensor, "a gradient")


def _borrow_directions(directions: Sequence[Direction]) -> list[tuple[Array | None, Array | None]]:
    if len(directions) > _MAX_DIRECTIONS:
        raise RuntimeError(
            f"this needs derivatives of order {_MAX_DIRECTIONS + 2} of a smalt.tcnn module, or of "
            f"order {_MAX_DIRECTIONS + 1} in forward mode alone, and the limit is "
            f"{_MAX_DIRECTIONS + 1} with a backward pass; to_torch() gives a copy with no limit"
        )
    return [
        (_borrow_optional(dx), _borrow_optional(None if dp is None else dp.contiguous()))
        for dx, dp in directions
    ]


@cache
def _allocator(place: torch.device) -> Callable[[int], Any] | None:
    """On a CPU the core's own cache is better: PyTorch's allocator would fault in new pages."""

    def allocate(size: int) -> tuple[Tensor, int]:
        block = torch.empty(size, dtype=torch.uint8, device=place)
        return block, block.data_ptr()

    return None if place.type == "cpu" else allocate
