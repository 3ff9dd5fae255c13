"""Activation checkpointing draws again in the backward pass, from the generator's saved state.

PyTorch's operators for that know only its own devices' generators.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from smalt.torch import get_rng_state, set_rng_state


def redirect_redraws(graph: Graph) -> None:
    for theirs, ours in ((run_and_save_rng_state, _draw_and_save), (run_with_rng_state, _redraw)):
        for node in graph.find_nodes(op="call_function", target=theirs):
            parts = [user for user in node.users if user.target is operator.getitem]
            results = tree_leaves([each.meta.get("val") for each in (node, *parts)])
            devices = [x.device for x in results if isinstance(x, Tensor)]
            if device := next((device for device in devices if device.type == "smalt"), None):
                node.target, node.args = ours, (device, *node.args)


def _draw_and_save(
    place: torch.device, draw: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> tuple[Tensor, Any]:
    return get_rng_state(place), draw(*arguments, **keywords)


def _redraw(
    place: torch.device,
    state: Tensor,
    draw: Callable[..., Any],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    latest = get_rng_state(place)
    set_rng_state(state, place)
    try:
        return draw(*arguments, **keywords)
    finally:
        set_rng_state(latest, place)
