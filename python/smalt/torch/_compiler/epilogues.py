"""Folds a bias, and then an activation, into the matrix product before it."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def fold_epilogues(graph: Graph) -> None:
    """Only what must reach memory anyway is folded. The rest is free in the next fused kernel."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for sums, bias in (node.args, node.args[::-1]):
            product = _product_behind(sums, aten.mm.default)
            if product and not node.kwargs and _is_bias(bias, product, node) and _pays(node):
                _replace(node, sums, aten.addmm.default, (bias, *product.args), product, {})
                break
    for node in [node for node in graph.nodes if _is_activation(node)]:
        product = _product_behind(node.args[0], aten.addmm.default)
        if product and _is_stored(node):
            options = {**product.kwargs, "use_gelu": node.target is aten.gelu.default}
            target = aten._addmm_activation.default
            _replace(node, node.args[0], target, product.args, product, options)


def _is_activation(node: Node) -> bool:
    """cuBLASLt's GELU is the tanh form."""
    is_gelu = node.target is aten.gelu.default and node.kwargs.get("approximate") == "tanh"
    return is_gelu or node.target is aten.relu.default


def _product_behind(value: Any, target: Any) -> Node | None:
    """The product that `value` is or reshapes, if nothing else reads it."""
    while isinstance(value, Node) and len(value.users) == 1:
        if value.target is target:
            result = value.meta["val"]
            return value if result.is_floating_point() and result.device.type == "smalt" else None
        if value.target not in _RESHAPES:
            break
        value = value.args[0]
    return None


def _is_bias(bias: Any, product: Node, total: Node) -> bool:
    if not isinstance(bias, Node) or not isinstance(row := bias.meta["val"], torch.Tensor):
        return False
    matrix, result = product.meta["val"], total.meta["val"]
    return (
        row.ndim == 1
        and row.dtype == matrix.dtype
        and statically_known_true(row.shape[0] == matrix.shape[1])
        and statically_known_true(result.shape[-1] == matrix.shape[1])
        and statically_known_true(result.numel() == matrix.numel())
    )


def _pays(total: Node) -> bool:
    return _is_stored(total) or all(_is_activation(u) and _is_stored(u) for u in total.users)


def _is_stored(node: Node) -> bool:
    return any(
        _is_stored(user)
        if user.target in _RESHAPES
        else torch.Tag.pointwise not in getattr(user.target, "tags", ())
        for user in node.users
    )


def _replace(
    node: Node, operand: Any, target: Any, arguments: Any, product: Node, options: dict[str, Any]
) -> None:
    """`operand` is `product`, or its last reshape, which the new product then gets too."""
    graph, value = node.graph, node.meta["val"]
    with graph.inserting_before(node):
        result = graph.call_function(target, arguments, options)
        result.meta = node.meta | {"val": value.view(product.meta["val"].shape)}
        if operand is not product:
            result = graph.call_function(aten._unsafe_view.default, (result, operand.args[1]))
    result.meta = node.meta
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    while operand is not product:
        operand, reshape = operand.args[0], operand
        graph.erase_node(reshape)
    graph.erase_node(product)
