"""torch.compile gives every graph to Inductor, which cannot emit the device's kernels."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from smalt.torch._adapters.patching import Function, around


def adapt_inductor(compile_fx: ModuleType) -> None:
    """Every way to ask for Inductor ends in this function, and looks it up at each compile."""

    @around(compile_fx, "compile_fx")
    def route(
        original: Function, graph: GraphModule, inputs: Sequence[Any], *others: Any, **named: Any
    ) -> Any:
        if not _uses_device(graph, inputs):
            return original(graph, inputs, *others, **named)
        return _compile(graph, inputs, options=named.get("config_patches"))


def adapt_registry(registry: ModuleType) -> None:
    registry.register_backend(_compile, name="smalt")


def _compile(
    graph: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Function:
    """Modes and options are Inductor's. All but the one that asks for graphs tune its own code."""
    from torch._inductor import config, list_mode_options

    from smalt.torch._compiler.backend import compile_graph

    chosen = list_mode_options(mode) if mode else options or {}
    return compile_graph(graph, inputs, chosen.get("triton.cudagraphs", config.triton.cudagraphs))


def _uses_device(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    values = [
        node.meta.get("example_value", node.meta.get("val"))
        for module in graph.modules()
        if isinstance(module, GraphModule)
        for node in module.graph.nodes
    ]
    return any(
        isinstance(value, torch.Tensor) and value.device.type == "smalt"
        for value in tree_leaves((list(inputs), values))
    )
