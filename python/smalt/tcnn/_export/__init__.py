"""Copies of modules and models in plain PyTorch, which need no Smalt to run, unpickle or export.

What torch.nn has no layer for is traced by torch.fx, whose modules pickle as source text. They use
only operators that both of PyTorch's ONNX exporters know.
"""

import json
from collections import OrderedDict
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx, nn

from smalt.tcnn import _C
from smalt.tcnn._export.encodings import plain_encoding
from smalt.tcnn._export.mlp import plain_mlp
from smalt.tcnn._function import function_of

if TYPE_CHECKING:
    from smalt._model import Model


def plain_copy(spec: str, params: Tensor, max_level: int | None) -> nn.Module:
    """On the device of `params`. A bare MLP has its dtype too, but an encoding needs float32."""
    function, network = function_of(spec), json.loads(spec)["network"]
    layout = json.loads(function.native().encoding_layout())
    if network is not None and layout["kind"] == "identity" and layout["map"] == [1, 0]:
        views = function.named_views(params.detach())
        return plain_mlp(views, network, function.inputs, function.outputs)
    params = params.detach().to(torch.promote_types(params.dtype, torch.float32))
    if network is None:
        return _traced(plain_encoding(layout, function.outputs, params, max_level), params)
    views = function.named_views(params)
    columns = views["layers.0.weight"].shape[1]
    first = sum(view.numel() for name, view in views.items() if name.startswith("layers."))
    encoding = _traced(plain_encoding(layout, columns, params[first:], max_level), params)
    mlp = plain_mlp(views, network, columns, function.outputs)
    return nn.Sequential(OrderedDict(encoding=encoding, network=mlp))


def copy_of_model(model: "Model") -> nn.Module:
    handle = _C.create(
        model.n_input_dims,
        n_output_dims=model.n_output_dims,
        encoding_config=model.config["encoding"],
        network_config=model.config["network"],
    )
    params = torch.tensor(model.inference_params, device="cpu")
    return plain_copy(handle.spec, params, model.max_level)


def _traced(module: nn.Module, like: Tensor) -> nn.Module:
    return fx.symbolic_trace(module).to(like.device, like.dtype)
