"""An ATen graph as a function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def build(graph: torch.fx.GraphModule) -> Callable[[list[Any]], Sequence[Any]]:
    """The result takes the graph's inputs in one list, which it clears."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        arguments = tuple(inputs)
        inputs.clear()
        outputs: Sequence[Any] = graph.forward(*arguments)
        return outputs

    return run
