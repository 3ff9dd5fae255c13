"""An MLP as plain torch.nn layers."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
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


class _SkippingMlp(nn.Module):
    """The layers in `skips` also read the input, after the layer before."""

    def __init__(self, layers: Sequence[Sequence[nn.Module]], skips: Collection[int]) -> None:
        super().__init__()
        self.layers, self.skips = nn.ModuleList(nn.Sequential(*each) for each in layers), skips

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index, layer in enumerate(self.layers):
            y = layer(torch.cat([y, x], -1) if index in self.skips else y)
        return y


def plain_mlp(
    views: Mapping[str, Tensor], config: Mapping[str, Any], inputs: int, outputs: int
) -> nn.Module:
    """Copies the weights, without their padding. Without skips it is a Sequential."""
    last, skips = config["n_hidden_layers"], config.get("skip_connections", ())
    padding = views["layers.0.weight"].shape[1] - inputs
    layers = []
    for index in range(last + 1):
        weight, bias = views[f"layers.{index}.weight"], views.get(f"layers.{index}.bias")
        if padding and (index == 0 or index in skips):  # The input is padded with ones.
            bias = weight[:, -padding:].sum(1) + (0 if bias is None else bias)
            weight = weight[:, :-padding]
        rows = outputs if index == last else len(weight)
        linear = nn.Linear(weight.shape[1], rows, bias is not None, device="meta")
        linear.weight = nn.Parameter(weight[:rows].clone())
        if bias is not None:
            linear.bias = nn.Parameter(bias[:rows].clone())
        layers.append([linear, *_activation(config, is_hidden=index < last)])
    if skips:
        return fx.symbolic_trace(_SkippingMlp(layers, skips))
    return nn.Sequential(*itertools.chain(*layers))


def _activation(config: Mapping[str, Any], is_hidden: bool) -> list[nn.Module]:
    if is_hidden and (frequency := config.get("sine_frequency")):
        return [fx.symbolic_trace(lambda x: torch.sin(frequency * x))]
    name = config["activation" if is_hidden else "output_activation"]
    return [] if name in ("None", "Linear") else [_ACTIVATIONS[name]()]
