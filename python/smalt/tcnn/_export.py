"""An MLP as plain torch.nn layers, which need no Smalt to run or to unpickle."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

_SHARPNESS = 10  # Of tiny-cuda-nn's Softplus and Squareplus.


def _squareplus(x: Tensor) -> Tensor:
    return (x + torch.sqrt(x * x + 4 / _SHARPNESS**2)) / 2


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "ReLU": nn.ReLU,
    "LeakyReLU": nn.LeakyReLU,
    "SiLU": nn.SiLU,
    "Sigmoid": nn.Sigmoid,
    "Tanh": nn.Tanh,
    "Softplus": lambda: nn.Softplus(_SHARPNESS),
    "Exponential": lambda: fx.symbolic_trace(lambda x: torch.exp(x)),
    "Sine": lambda: fx.symbolic_trace(lambda x: torch.sin(x)),
    "Squareplus": lambda: fx.symbolic_trace(_squareplus),
}


def as_sequential(
    views: Mapping[str, Tensor], config: Mapping[str, Any], inputs: int, outputs: int
) -> nn.Sequential:
    """Copies the weights, without their padding."""
    sequence = nn.Sequential()
    last = config["n_hidden_layers"]
    for layer in range(last + 1):
        weight, bias = views[f"layers.{layer}.weight"], views.get(f"layers.{layer}.bias")
        if layer == 0 and weight.shape[1] > inputs:  # The input is padded with ones.
            bias = weight[:, inputs:].sum(1) + (0 if bias is None else bias)
            weight = weight[:, :inputs]
        rows = outputs if layer == last else len(weight)
        linear = nn.Linear(weight.shape[1], rows, bias is not None, device="meta")
        linear.weight = nn.Parameter(weight[:rows].detach().clone())
        if bias is not None:
            linear.bias = nn.Parameter(bias[:rows].detach().clone())
        sequence.append(linear)
        activation = config["output_activation" if layer == last else "activation"]
        if activation not in ("None", "Linear"):
            sequence.append(_ACTIVATIONS[activation]())
    return sequence
