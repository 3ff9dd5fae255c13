"""One backward pass for a loss on both a module's outputs and their gradient for the input.

Autograd has a node for each, and would run the network twice. But a pass over jets of order 1 also
gives the plain outputs' share, at no cost. The two nodes send their results to the same inputs, so
the gradient's node may leave its term to the outputs' node, and return nothing itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Term(NamedTuple):
    upstream: Tensor
    direction: Tensor
    tape: Sequence[Tensor]


class Merger:
    """An outputs' node has one, from when its backward pass first makes a gradient's node."""

    def __init__(self) -> None:
        # By backward pass, since a graph may be in several. None once the outputs' node has run.
        self._terms: dict[int, Term | None] = {}

    @staticmethod
    def link(of_outputs: Any, of_gradient: Any) -> None:
        of_outputs.merger = of_outputs.merger or Merger()
        of_gradient.origin = of_outputs
        # Of the nodes that are ready, the latest runs first. But each thread counts its own, and on
        # a GPU these two come from different threads. The setter came with PyTorch 2.2.
        if hasattr(of_gradient, "_set_sequence_nr"):
            of_gradient._set_sequence_nr(of_outputs._sequence_nr() + 1)

    def offer(self, of_outputs: Any, term: Term) -> bool:
        """Takes the term if the outputs' node is still to run in this pass, and has no other."""
        if not torch._C._will_engine_execute_node(of_outputs):
            return False
        # Its graph may lead back to this object, in a cycle that Python could not collect.
        term = term._replace(upstream=term.upstream.detach())
        return self._terms.setdefault(torch._C._current_graph_task_id(), term) is term

    def collect(self) -> Term | None:
        """Called by the outputs' node as it runs."""
        task = torch._C._current_graph_task_id()
        term, self._terms[task] = self._terms.get(task), None
        return term
