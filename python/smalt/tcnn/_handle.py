"""`native_tcnn_module`, tinycudann's low-level handle."""

import enum
import json
from typing import Any

import torch
from torch import Tensor

from smalt.tcnn._function import Direction, function_of

_PADDING = 16


class Precision(enum.Enum):
    Fp32 = "float32"
    Fp16 = "float16"
    Bf16 = "bfloat16"


class Handle:
    """Calls outside autograd. A network's outputs are padded to a multiple of 16."""

    def __init__(self, spec: str, device: torch.device) -> None:
        self._spec, self._device = json.loads(spec), device
        if self._spec["outputs"] is not None:
            self._spec["outputs"] += -self._spec["outputs"] % _PADDING
        self._function = function_of(json.dumps(self._spec))
        self._dtype = getattr(torch, self._spec["precision"])

    def fwd(self, x: Tensor, params: Tensor) -> tuple[None, Tensor]:
        """A context, which holds nothing, and the outputs."""
        _check_devices(x, params)
        return None, self._function.forward(x, params.float(), (), self._dtype)

    def bwd(self, ctx: None, x: Tensor, params: Tensor, y: Tensor, upstream: Tensor) -> Direction:
        """The gradients for whichever of x and params require one."""
        return self._gradients(x, params, upstream, [])

    def bwd_bwd_input(
        self, ctx: None, x: Tensor, params: Tensor, cotangent: Tensor, upstream: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Given a cotangent of x's gradient, the gradients for upstream, params and x."""
        _check_devices(x, cotangent)
        directions: list[Direction] = [(cotangent, None)]
        dx, dparams = self._gradients(x, params, upstream, directions)
        if not upstream.requires_grad:
            return None, dparams, dx
        return self._function.forward(x, params.float(), directions, upstream.dtype), dparams, dx

    def initial_params(self, seed: int) -> Tensor:
        return torch.from_numpy(self._function.native().initial_params(seed)).to(self._device)

    def n_params(self) -> int:
        return self._function.native().n_params

    def n_input_dims(self) -> int:
        return self._function.native().n_input_dims

    def n_output_dims(self) -> int:
        return self._function.outputs

    def param_precision(self) -> Precision:
        return Precision(self._spec["precision"])

    output_precision = param_precision

    def hyperparams(self) -> dict[str, Any]:
        return dict(json.loads(self._function.native().hyperparams))

    def name(self) -> str:
        return str(self.hyperparams()["otype"])

    def _gradients(
        self, x: Tensor, params: Tensor, upstream: Tensor, directions: list[Direction]
    ) -> Direction:
        _check_devices(x, params, upstream)
        wanted = x.requires_grad, params.requires_grad
        dx, dparams = self._function.backward(x, params.float(), upstream, directions, wanted)
        return dx, None if dparams is None else dparams.to(params.dtype)


def _check_devices(x: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.device != x.device:
            raise RuntimeError(f"the tensors are on {x.device} and {other.device}; use one device")
