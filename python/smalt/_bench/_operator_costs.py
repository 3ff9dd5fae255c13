"""Times single operators on the smalt device and on PyTorch's CPU, and prints the times as JSON."""

import importlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SECONDS_A_ROUND = 0.004
_ROUNDS = 3
_TOLERANCE = 1e-3

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]


def _with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def both(*inputs: Tensor) -> Any:
        leaves = [each.detach().requires_grad_() for each in inputs]
        output = function(*leaves)
        return torch.autograd.grad(output, leaves, output.detach().flip(0))

    return both


def _recurrent(x: Tensor, *parameters: Tensor) -> Tensor:
    state = x.new_zeros(1, x.size(1), x.size(2))
    return torch.lstm(x, (state, state), parameters, True, 1, 0.0, True, False, False)[0]


def _cases(large: bool) -> Iterator[tuple[str, Case]]:
    rows, width = (2048, 768) if large else (4, 16)
    images, channels, side = (8, 64, 56) if large else (2, 4, 6)
    steps, units = (32, 256) if large else (3, 4)
    x, y, vector = torch.randn(rows, width), torch.randn(rows, width), torch.randn(width)
    planes, scales = torch.randn(images, channels, side, side), torch.randn(channels)
    last = planes.contiguous(memory_format=torch.channels_last)
    plain: dict[str, Case] = {
        "empty": (lambda x: x.new_empty(x.shape)[:0], (x,)),
        "view": (lambda x: x.view(-1, 4).T, (x,)),
        "add": (torch.add, (x, y)),
        "scale": (lambda x: x * 0.5, (x,)),
        "broadcast": (torch.mul, (x, vector)),
        "cast": (Tensor.bfloat16, (x,)),
        "transpose": (lambda x: x.T.contiguous(), (x,)),
        "to channels last": (lambda x: x.contiguous(memory_format=torch.channels_last), (planes,)),
        "concatenate": (lambda x, y: torch.cat([x, y], 1), (x, y)),
        "sum": (lambda x: x.abs().sum(), (x,)),
        "sum of rows": (lambda x: x.sum(1), (x,)),
        "sum of columns": (lambda x: x.sum(0), (x,)),
        "argmax": (lambda x: x.argmax(1), (x,)),
        "foreach": (lambda x, y: torch._foreach_add([x, y], [y, x]), (x, y)),
    }
    yield from plain.items()

    def convolution(groups: int, taps: int, image: Tensor) -> Case:
        weight = torch.randn(channels, channels // groups, taps, taps)
        return partial(F.conv2d, padding=taps // 2, groups=groups), (image, weight, scales)

    def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, training=True)

    recurrent = [torch.randn(4 * units, *rest) / units for rest in ([units], [units], [], [])]
    layers: dict[str, Case] = {
        "linear": (F.linear, (x, torch.randn(width, width), vector)),
        "softmax": (lambda x: x.softmax(1), (x,)),
        "log softmax": (lambda x: x.log_softmax(1), (x,)),
        "layer norm": (lambda x, *rest: F.layer_norm(x, [width], *rest), (x, vector, vector)),
        "lstm": (_recurrent, (torch.randn(steps, steps, units), *recurrent)),
    }
    for layout, image in (("", planes), (", channels last", last)):
        layers |= {
            f"batch norm{layout}": (batch_norm, (image, scales, scales)),
            f"group norm{layout}": (
                lambda x, *rest: F.group_norm(x, 2, *rest),
                (image, scales, scales),
            ),
            f"1 x 1 convolution{layout}": convolution(1, 1, image),
            f"3 x 3 convolution{layout}": convolution(1, 3, image),
            f"3 x 3 depthwise{layout}": convolution(channels, 3, image),
            f"7 x 7 depthwise{layout}": convolution(channels, 7, image),
        }
    for name, (function, inputs) in layers.items():
        yield name, (function, inputs)
        yield f"{name}, and gradients", (_with_gradients(function), inputs)


def _seconds(function: Callable[..., Any], inputs: list[Tensor]) -> float:
    def round_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*inputs)
        return (time.perf_counter() - start) / calls

    calls = max(1, int(_SECONDS_A_ROUND / round_of(1)))
    return min(round_of(calls) for _ in range(_ROUNDS))


def measure(large: bool, only: str = "") -> dict[str, list[float]]:
    """Seconds on the device, which must finish each call before it returns, and on the CPU."""
    importlib.import_module("smalt.torch")
    torch.manual_seed(0)
    # Otherwise a tiny backward pass would time the hand-over to the device's thread.
    torch.autograd.set_multithreading_enabled(False)
    found = {}
    for name, (function, inputs) in _cases(large):
        if only not in name:
            continue
        places = [[each.to(place) for each in inputs] for place in ("smalt", "cpu")]
        results = [torch.utils._pytree.tree_leaves(function(*each)) for each in places]
        for ours, theirs in zip(*results, strict=True):
            if not (ours.cpu() - theirs).double().norm() <= _TOLERANCE * theirs.double().norm():
                raise RuntimeError(f"{name} differs from PyTorch's")
        found[name] = [_seconds(function, each) for each in places]
    return found


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
