"""From Dynamo's graph, through AOTAutograd, to a program for each pass."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule

from smalt.torch._compiler.constants import upload_constants
from smalt.torch._compiler.decompositions import DECOMPOSITIONS
from smalt.torch._compiler.epilogues import fold_epilogues
from smalt.torch._compiler.program import Program, build
from smalt.torch._compiler.redrawing import redirect_redraws
from smalt.torch._compiler.repeats import keeping_draws_apart, merge_repeats
from smalt.torch._compiler.replay import Replayer
from smalt.torch._compiler.shared_heads import share_heads
from smalt.torch._compiler.usage import Usage


def compile_graph(graph: GraphModule, inputs: Sequence[Any], records: bool) -> Callable[..., Any]:
    """With `records`, the programs are recorded and replayed."""
    passes = _Passes(records)
    return aot_autograd(
        fw_compiler=passes.forward,
        bw_compiler=lambda graph, inputs: passes.backward(graph, inputs),  # It gets attributes.
        partition_fn=passes.partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(graph, inputs)


class _Passes:
    """AOTAutograd calls these in order. Without gradients, it calls only `forward`."""

    def __init__(self, records: bool) -> None:
        self._records = records
        self._visible: int | None = None
        self._forward: Replayer | None = None

    def partition(
        self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._visible = num_fwd_outputs
        with keeping_draws_apart(joint.graph):
            return min_cut_rematerialization_partition(
                joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
            )

    def forward(self, graph: GraphModule, _inputs: Sequence[Any]) -> Program:
        upload_constants(graph)
        if self._visible is None:
            merge_repeats(graph)
            share_heads(graph.graph)
        fold_epilogues(graph.graph)
        if not self._records:
            return _boxed(_build(graph))
        context = TracingContext.try_get()
        static = context.fw_metadata.static_input_indices if context and context.fw_metadata else ()
        usage = Usage(graph.graph)
        replayer = Replayer(_build(graph), usage, static, self._visible)
        self._forward = None if usage.refusal else replayer
        return _boxed(replayer)

    def backward(self, graph: GraphModule, _inputs: Sequence[Any]) -> Program:
        upload_constants(graph)
        if self._forward is None:
            return _boxed(_build(graph))
        usage = Usage(graph.graph)
        return _boxed(Replayer(_build(graph), usage, forward=self._forward))


def _build(graph: GraphModule) -> Program:
    redirect_redraws(graph.graph)
    return build(graph)


def _boxed(program: Program) -> Program:
    """AOTAutograd then hands over its list of inputs, so each can be freed after its last use."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        return program(inputs)

    vars(run)["_boxed_call"] = True
    return run
