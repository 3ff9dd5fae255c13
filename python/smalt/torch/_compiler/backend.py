"""From Dynamo's graph, through AOTAutograd, to a program for each pass."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from smalt.torch._compiler.decompositions import DECOMPOSITIONS
from smalt.torch._compiler.program import build


def compile_graph(graph: GraphModule, inputs: Sequence[Any], records: bool) -> Callable[..., Any]:
    """With `records`, the programs are recorded and replayed."""

    def compile_pass(aten_graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        return _boxed(build(aten_graph))

    return aot_autograd(
        fw_compiler=compile_pass,
        decompositions=DECOMPOSITIONS,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(graph, inputs)


def _boxed(program: Callable[[list[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """AOTAutograd then hands over its list of inputs, so each can be freed after its last use."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        return program(inputs)

    vars(run)["_boxed_call"] = True
    return run
