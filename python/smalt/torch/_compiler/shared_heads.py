"""Gives attention its shared heads, where a model repeats them for each head of the queries.

In decoding, that copy is of the whole cache, for each token.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_fused_attention_overrideable.default


def share_heads(graph: Graph) -> None:
    """For a graph without gradients. The copies stay in it, but no kernel makes what none reads."""
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        key, value = map(_groups_behind, node.args[1:3])
        if not (key and value and _equal(key.meta["val"].shape[:3], value.meta["val"].shape[:3])):
            continue
        for place, groups in (1, key), (2, value):
            with graph.inserting_before(node):
                heads = graph.call_function(_aten.select.int, (groups, 2, 0))
            heads.meta["val"] = groups.meta["val"].select(2, 0)
            node.update_arg(place, heads)


def _groups_behind(heads: Any) -> Node | None:
    """The (batch, groups, repeats, length, features) that it is a copy of, if repeats are views."""
    if heads.target not in (_aten.view.default, _aten._unsafe_view.default):
        return None
    copy = heads.args[0]
    if copy.target is not _aten.clone.default or copy.meta["val"].ndim != 5:
        return None
    groups: Node = copy.args[0]
    batch, count, repeats, *rest = groups.meta["val"].shape
    found = (*heads.meta["val"].shape, groups.meta["val"].stride(2))
    return groups if _equal(found, (batch, count * repeats, *rest, 0)) else None


def _equal(sizes: Any, others: Any) -> bool:
    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))
