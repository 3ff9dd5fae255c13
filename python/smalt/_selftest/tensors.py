"""The PyTorch device's operators, and the modules' derivatives, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import smalt.torch  # noqa: F401
from smalt import tcnn
from smalt._core import Device
from smalt._devices import use_device
from smalt._selftest import Case

_BATCH = {"gpu": 64, "cpu": 2, "emulator": 1}
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
torch.backends.cudnn.allow_tf32 = False


def _with_gradients(y: torch.Tensor, *leaves: torch.Tensor) -> list[Any]:
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [
        each.detach().cpu().float().numpy()
        for each in (y, *torch.autograd.grad(y, leaves, weights))
    ]


def _apply(
    function: Callable[..., torch.Tensor],
    shapes: list[list[int]],
    dtype: torch.dtype,
    device: Device,
) -> list[Any]:
    """A size of -1 is the batch's."""
    random = torch.Generator().manual_seed(0)
    sizes = ([_BATCH[device.kind] if size == -1 else size for size in shape] for shape in shapes)
    inputs = [
        torch.randn(size, generator=random).to("smalt", dtype).requires_grad_() for size in sizes
    ]
    return _with_gradients(function(*inputs), *inputs)


def _derivatives(device: Device) -> list[Any]:
    config = {"n_neurons": 64, "n_hidden_layers": 3, "activation": "Tanh"}
    with use_device("cpu"):  # A module cannot start on a device that PyTorch itself lacks.
        network = tcnn.Network(3, 1, config).to("smalt")
    x = torch.rand(_BATCH[device.kind] * 257, 3, generator=torch.Generator().manual_seed(0))
    parts = network.derivatives(x.to("smalt"), order=2)
    return _with_gradients(torch.cat([part.flatten(1) for part in parts], 1), network.params)


def _normalize(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.layer_norm(x, weight.shape, weight)).log_softmax(-1)


_attend = partial(F.scaled_dot_product_attention, is_causal=True)
_OPERATORS: list[tuple[str, Callable[..., torch.Tensor], list[list[int]]]] = [
    ("product", F.linear, [[-1, 129, 256], [200, 256], [200]]),
    ("convolution", partial(F.conv2d, padding=1), [[-1, 32, 17, 17], [32, 32, 3, 3]]),
    ("attention", _attend, [[-1, 4, 128, 64]] * 3),
    ("normalization", _normalize, [[-1, 65, 384], [384]]),
]
CASES = [
    *(
        Case(
            f"{name}, {str(dtype).removeprefix('torch.')}",
            partial(_apply, function, shapes, dtype),
            _TOLERANCE[dtype],
        )
        for name, function, shapes in _OPERATORS
        for dtype in (torch.float32, torch.bfloat16)
    ),
    Case("second derivatives", _derivatives, 2e-2),
]
