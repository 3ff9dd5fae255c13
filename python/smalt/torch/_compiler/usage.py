"""What an ATen graph does with its inputs, and whether a replay could repeat it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_CHANGE_MEMORY = {"set_", "resize_", "resize_as_", "resize_storage_bytes_"}
_UNSAFE = torch.Tag.cudagraph_unsafe


class Usage:
    """Inputs are given by position.

    Attributes:
        varying: Numbers, scalars on the CPU, and tensors with dynamic sizes.
        written: Those that the graph changes.
        addressed: Those that it reads by their place in their storage, so a copy would not do.
        refusal: Completes "it cannot be recorded, because"; or is empty.
    """

    def __init__(self, graph: Graph) -> None:
        inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        calls = [node for node in graph.nodes if isinstance(node.target, OpOverload)]

        def sharing(nodes: list[Node]) -> set[int]:
            used = {x.untyped_storage()._cdata for node in nodes for x in _tensors(node)}
            return {
                i
                for i, x in enumerate(inputs)
                if isinstance(x, Tensor) and x.untyped_storage()._cdata in used
            }

        devices = (x.device for node in graph.nodes for x in _tensors(node))
        self.device = next((device for device in devices if device.type == "smalt"), None)
        self.varying = [i for i, x in enumerate(inputs) if _varies(x)]
        self.written = sharing([operand for node in calls for operand in _written_by(node)])
        self.addressed = sharing(
            [node.all_input_nodes[0] for node in calls if "as_strided" in str(node.target)]
        )
        self.refusal = next(filter(None, map(_refusal, graph.nodes)), "")


def _tensors(node: Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def _varies(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_cpu:
        return True
    return any(isinstance(n, torch.SymInt) for n in (*value.shape, *value.stride()))


def _written_by(node: Node) -> Iterator[Node]:
    assert isinstance(node.target, OpOverload)
    for place, formal in enumerate(node.target._schema.arguments):
        if formal.is_write:
            given = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name)
            yield from (x for x in tree_leaves(given) if isinstance(x, Node))


def _refusal(node: Node) -> str:
    """Scalars on the CPU are allowed as long as the inputs determine them."""
    target, value = node.target, node.meta.get("val")
    if node.op == "placeholder" and not isinstance(value, (Tensor, *_NUMBERS, type(None))):
        return f"it takes a {type(value).__name__}"
    if isinstance(target, HigherOrderOperator):
        if not target.name().startswith("auto_functionalized"):
            return f"the host takes part in {target.name()}"
        target = node.args[0]  # type: ignore[assignment]
    for tensor in _tensors(node):
        if tensor.device.type not in ("smalt", "meta") and not (tensor.is_cpu and tensor.ndim == 0):
            return f"{node.name} is on {tensor.device}; move it to the smalt device"
        if node.op == "placeholder" and (tensor.is_conj() or tensor.is_neg()):
            return f"{node.name} is a lazy conjugate or negation; resolve it first"
    if not isinstance(target, OpOverload):
        return ""
    if _UNSAFE in target.tags or target.overloadpacket.__name__ in _CHANGE_MEMORY:
        return f"a replay could not repeat {target}"
    if any(tensor.is_cpu for tensor in _tensors(node)) and (
        target._schema.is_mutable
        or target.namespace not in ("aten", "prims")
        or torch.Tag.nondeterministic_seeded in target.tags
    ):
        return f"{target} runs on the CPU; an optimizer needs capturable=True or fused=True"
    return ""
