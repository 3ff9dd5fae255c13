"""Common subexpression elimination, which is PyTorch's but for the choice of what may be merged."""

from contextlib import AbstractContextManager
from unittest import mock

import torch
from torch._functorch import compile_utils
from torch.fx import Graph, GraphModule


def keeping_draws_apart(graph: Graph) -> AbstractContextManager[object]:
    """PyTorch lists only the draws that Inductor's decompositions leave, so two calls of
    `randn_like(x)` would become one. A custom operator may draw without saying so.
    """
    operators = {
        node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)
    }
    draws = [
        operator.overloadpacket
        for operator in operators
        if torch.Tag.nondeterministic_seeded in operator.tags
        or operator.namespace not in ("aten", "prims")
    ]
    return mock.patch.object(compile_utils, "rand_ops", [*compile_utils.rand_ops, *draws])


def merge_repeats(module: GraphModule) -> None:
    """For a graph without gradients. The partitioner does this to the others."""
    with keeping_draws_apart(module.graph):
        module.graph = compile_utils.fx_graph_cse(module.graph)
