"""`torch.tensor(values, device=...)` is traced as an upload, which each call would repeat."""

import operator

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

_aten = torch.ops.aten


def upload_constants(module: GraphModule) -> None:
    """A single number becomes a fill, which fuses. Longer ones are kept on the device."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_aten._to_copy.default):
        fresh, result = node.args[0], node.meta["val"]
        if result.device.type != "smalt" or not _is_literal(fresh):
            continue
        source = fresh.args[0]
        with _disable_current_modes():
            values = operator.attrgetter(source.target)(module).to(result.dtype)
            if values.numel() > 1:
                name = f"_uploaded{node.name}"
                module.register_buffer(name, values.to(result.device))
                with graph.inserting_before(node):
                    uploaded = graph.get_attr(name)
                uploaded.meta["val"] = result
                node.target, node.args, node.kwargs = _aten.clone.default, (uploaded,), {}
            else:
                number = values.item() if values.numel() else 0
                node.target, node.args = _aten.full.default, (list(values.shape), number)
                node.kwargs = {"dtype": result.dtype, "device": result.device}
        for unused in (fresh, source):
            if not unused.users:
                graph.erase_node(unused)


def _is_literal(value: object) -> bool:
    return (
        isinstance(value, Node)
        and value.target is _aten.lift_fresh_copy.default
        and value.all_input_nodes[0].op == "get_attr"
        and value.meta["val"].is_cpu
    )
