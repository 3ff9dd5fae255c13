"""The function f(x, params) that a module computes, and its derivatives, on PyTorch's tensors.

A direction is a pair (dx, dparams), either of which may be None. With directions, each result is
differentiated along every one of them in turn.

All of x's dimensions but the last are rows, and results have the same ones. Parameters with more
than one dimension are an ensemble's, whose members take equal runs of those rows.

A tape is a list of byte tensors, in which a wide network leaves its work for later calls; see
`smalt::Tape`. A call that `extends` it appends its own segment, if it has a use for one.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from smalt import _core
from smalt._core import Array
from smalt._interop import borrow_tensor, device_of_tensor

Direction: TypeAlias = tuple[Tensor | None, Tensor | None]
_Allocator: TypeAlias = Callable[[int], tuple[Tensor, int]]
_Place: TypeAlias = tuple[_core.Module, _Allocator | None]

DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}

_MAX_DIRECTIONS = 2
_LONG_PARAMS = 1 << 20
_CPU = torch.device("cpu")
_PLAIN = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_is_deterministic = torch._C._get_deterministic_algorithms
_tape_bytes = lru_cache(_core.Module.tape_bytes)  # Asking takes a fiftieth of a small step.
_is_portable = _core.settings().portable.get
_is_mma_sync = _core.settings().cuda_mma_sync.get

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
        self._places: dict[torch.device, _Place] = {}
        self.inputs, self.outputs = self.native().n_input_dims, self.native().n_output_dims
        self._has_long_params = self.native().n_params >= _LONG_PARAMS

    def up_to(self, max_level: Tensor | None) -> "Function":
        """The same function with that many levels."""
        if max_level is self.max_level:
            return self
        limited = Function.__new__(Function)  # `copy.copy` would take as long as a small call.
        limited.__dict__ = self.__dict__ | {"max_level": max_level}
        return limited

    def native(self, x: Tensor | None = None) -> _core.Module:
        """The core's module for `x`'s device, or else for the CPU."""
        return (self._places.get(_CPU if x is None else x.device) or self._add_place(x))[0]

    def _add_place(self, x: Tensor | None) -> _Place:
        place, spec = _CPU if x is None else x.device, json.loads(self.spec)
        native = _core.Module(
            _core.find_device("cpu") if x is None else device_of_tensor(x),
            spec["inputs"],
            spec["outputs"],
            json.dumps(spec["encoding"]),
            None if spec["network"] is None else json.dumps(spec["network"]),
            spec["precision"],
        )
        return self._places.setdefault(place, (native, _allocator(place)))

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
        size = _tape_bytes(self.native(x), x.numel() // self.inputs, len(tape))
        if size and x.is_cpu:
            tape.append(_from_the_cache((size,), "uint8"))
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
        if directions:
            _check_order(directions)
        native, allocate = self._places.get(x.device) or self._add_place(x)
        level = None if self.max_level is None else int(self.max_level)
        y = self.empty_outputs(x, dtype)
        native.forward(x, params, y, directions, allocate, level, tape, _borrow)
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
        if directions:
            _check_order(directions)
        native, allocate = self._places.get(x.device) or self._add_place(x)
        level = None if self.max_level is None else int(self.max_level)
        dx, dparams = empty_gradients(x, params, wanted, self._has_long_params and x.is_cpu)
        options = allocate, _is_deterministic(), level, tape, of_values, _borrow
        native.backward(x, params, upstream, dx, dparams, directions, *options)
        return dx, dparams

    def launch_derivatives(
        self, x: Tensor, params: Tensor, order: int, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """The outputs, and `order` tensors of their derivatives along each axis."""
        native, allocate = self._places.get(x.device) or self._add_place(x)
        level = None if self.max_level is None else int(self.max_level)
        y = self.empty_outputs(x, dtype)
        results = y, *(y.new_empty(*y.shape, self.inputs) for _ in range(order))
        matrices = [each.flatten(1) for each in results]
        native.derivatives(x, params, matrices, allocate, level, _borrow)
        return results

    def launch_derivatives_backward(
        self, x: Tensor, params: Tensor, upstream: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Direction:
        native, allocate = self._places.get(x.device) or self._add_place(x)
        level = None if self.max_level is None else int(self.max_level)
        dx, dparams = empty_gradients(x, params, wanted, self._has_long_params and x.is_cpu)
        matrices = [None if each is None else each.flatten(1) for each in upstream]
        native.derivatives_backward(
            x, params, matrices, dx, dparams, allocate, _is_deterministic(), level, _borrow
        )
        return dx, dparams

    def empty_outputs(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        *rows, _ = x.shape
        return x.new_empty(*rows, self.outputs, dtype=dtype)


def function_of(spec: str) -> Function:
    """A function plans its kernels once, so each choice of them has its own."""
    return _function_under(spec, _is_portable(), _is_mma_sync())


@cache
def _function_under(spec: str, *_settings: bool) -> Function:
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


def empty_gradients(
    x: Tensor, params: Tensor, wanted: Sequence[bool], cached: bool = False
) -> Direction:
    dx = x.new_empty(*x.shape, dtype=torch.float32) if wanted[0] else None
    if not wanted[1]:
        return dx, None
    shape = params.shape
    return dx, _from_the_cache(shape, "float32") if cached else params.new_empty(*shape)


def _from_the_cache(shape: Sequence[int], dtype: str) -> Tensor:
    """A large CPU tensor in the core's memory. PyTorch's allocator would fault in new pages."""
    return from_dlpack(Array.empty(_core.find_device("cpu"), tuple(shape), dtype).to_dlpack(1, 0))


def _parts(directions: Sequence[Direction]) -> list[Tensor | None]:
    return [part for direction in directions for part in direction]


def _borrow(tensor: Tensor, what: str, contiguous: bool) -> Array:
    """For a tensor that the core cannot take as it is."""
    tensor = tensor.contiguous() if contiguous else tensor
    return borrow_tensor(tensor.flatten(0, -2) if tensor.dim() > 2 else tensor, what)


def _check_order(directions: Sequence[Direction]) -> None:
    if len(directions) > _MAX_DIRECTIONS:
        raise RuntimeError(
            f"this needs derivatives of order {_MAX_DIRECTIONS + 2} of a smalt.tcnn module, or of "
            f"order {_MAX_DIRECTIONS + 1} in forward mode alone, and the limit is "
            f"{_MAX_DIRECTIONS + 1} with a backward pass; to_torch() gives a copy with no limit"
        )


def _allocator(place: torch.device) -> _Allocator | None:
    """None on a CPU, where the core's own cache is better."""

    def allocate(size: int) -> tuple[Tensor, int]:
        block = torch.empty(size, dtype=torch.uint8, device=place)
        return block, block.data_ptr()

    return None if place.type == "cpu" else allocate
