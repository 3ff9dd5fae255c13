"""From an ATen graph to values and calls, in the graph's order."""

import math
import operator
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from smalt.torch._compiler.builder import Builder
from smalt.torch._compiler.operators import RULES
from smalt.torch._compiler.sizes import (
    Size,
    Sizes,
    canonical,
    canonical_stride,
    dense_order,
    symbols_in,
)
from smalt.torch._compiler.values import Call, Step, Value, Variable, View, variables_in

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPES = (*_FLOATS, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN_OVERLOADS = ("default", "Tensor", "Scalar")
# Their results' strides and offsets tell all that they do.
_VIEWS = {
    "_reshape_alias", "_unsafe_view", "alias", "detach", "diagonal", "expand", "permute", "select",
    "slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unfold",
    "unsafe_split", "unsqueeze", "view",
}  # fmt: skip

# Each of these copies its first argument, only to draw over all of the copy.
_aten = torch.ops.aten
_OVERWRITING = {
    _aten.cauchy.default: _aten.cauchy_.default,
    _aten.exponential.default: _aten.exponential_.default,
    _aten.geometric.default: _aten.geometric_.default,
    _aten.log_normal.default: _aten.log_normal_.default,
    _aten.normal_functional.default: _aten.normal_.default,
    _aten.random.default: _aten.random_.default,
    getattr(_aten.random, "from"): getattr(_aten.random_, "from"),
    _aten.random.to: _aten.random_.to,
    _aten.uniform.default: _aten.uniform_.default,
}


class Lowering:
    """The graph's inputs, and a list of its values and calls. The last call is its return."""

    def __init__(self, module: GraphModule) -> None:
        self.inputs: list[Variable] = []
        self.items: list[Value | Call] = []
        # Where the program finds each dynamic size: in an input, or in its "size" or "stride".
        self.symbols: dict[sympy.Symbol, tuple[Variable, str, int]] = {}
        self._examples: dict[sympy.Symbol, int] = {}
        self._module = module
        self._lowered: dict[Node, Any] = {}

        placeholders = module.graph.find_nodes(op="placeholder")
        sources = [
            found
            for k, node in enumerate(placeholders)
            for found in self._find_symbols(k, node.meta.get("val"))
        ]
        start = Step()
        for node in placeholders:
            example = node.meta.get("val")
            self.inputs.append(self._variable_like(example))
            self.inputs[-1].home = start
            self._lowered[node] = self._size_like(example, _operands_of(self.inputs[-1]))
        self.symbols = {symbol: (self.inputs[k], how, d) for symbol, k, how, d in sources}
        try:
            for node in module.graph.nodes:
                if node.op != "placeholder":
                    self._lowered[node] = self._lower(node)
        except Exception as error:
            problem = f"the smalt device cannot compile {node.format_node()}: {error}"
            raise RuntimeError(problem) from error

    def example_of(self, size: Size) -> int:
        return size if isinstance(size, int) else int(size.xreplace(self._examples))

    def _count_of(self, sizes: Sizes) -> int:
        return math.prod(map(self.example_of, sizes))

    def _find_symbols(self, place: int, example: Any) -> list[tuple[sympy.Symbol, int, str, int]]:
        candidates = [(example, "", 0)]
        if isinstance(example, torch.Tensor) and _is_strided(example):
            candidates = [(size, "size", d) for d, size in enumerate(example.shape)]
            candidates += [(stride, "stride", d) for d, stride in enumerate(example.stride())]
        found = []
        for size, how, d in candidates:
            symbol = size.node.expr if isinstance(size, torch.SymInt) else None
            if (
                isinstance(symbol, sympy.Symbol)
                and symbol not in self._examples
                and not free_unbacked_symbols(symbol)
            ):
                self._examples[symbol] = sympy.Integer(size.node.hint)
                found.append((symbol, place, how, d))
        return found

    def _knows(self, *sizes: Size) -> bool:
        """Sizes that depend on the data are left to the eager operators."""
        return symbols_in(sizes) <= self._examples.keys()

    def _size_like(self, example: Any, otherwise: Any) -> Any:
        is_size = isinstance(example, torch.SymInt) and self._knows(canonical(example))
        return canonical(example) if is_size else otherwise

    def _layout_of(self, example: Any) -> tuple[Sizes, Sizes] | None:
        if not isinstance(example, torch.Tensor) or not _is_strided(example):
            return None
        sizes = tuple(map(canonical, example.shape))
        strides = tuple(map(canonical_stride, example.stride()))
        return (sizes, strides) if self._knows(*sizes, *strides) else None

    def _variable_like(self, example: Any) -> Variable:
        if (layout := self._layout_of(example)) is None:
            return Variable()
        sizes, strides = layout
        return Value(
            dtype=example.dtype,
            device=example.device,
            sizes=sizes,
            strides=strides,
            count=self._count_of(sizes),
        )

    def _lower(self, node: Node) -> Any:
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self._module)
            return self._call(node, _unchanged, (constant,), {})
        arguments: Any
        arguments, keywords = map_arg((node.args, node.kwargs), self._lowered.__getitem__)
        if node.op == "output":
            return self.items.append(Call(target=None, arguments=arguments))
        if node.target is operator.getitem and isinstance(arguments[0], list):
            return operator.getitem(*arguments)
        example = node.meta.get("val")
        if (size := self._size_like(example, None)) is not None:
            return size
        if node.target in _OVERWRITING and (layout := self._layout_of(example)):
            kind = {"dtype": node.meta["val"].dtype, "device": node.meta["val"].device}
            fresh = self._call(node, _aten.empty_strided.default, layout, kind)
            self.items.append(
                Call(
                    target=_OVERWRITING[node.target],
                    arguments=(fresh, *arguments[1:]),
                    keywords=keywords,
                )
            )
            return fresh
        lowered = None
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
            if _name_of(node.target).partition(".")[0] in _VIEWS:
                lowered = self._view(arguments[0], node.all_input_nodes[0].meta.get("val"), example)
            elif (make := self._builder_for(node, node.target)) is not None:
                lowered = RULES[make.name](make, **_by_name(node.target, arguments, keywords))
        return lowered or self._call(node, node.target, arguments, keywords)

    def _view(self, base: Any, of: Any, example: Any) -> Any:
        if isinstance(example, list | tuple):
            views = [self._view(base, of, each) for each in example]
            return views if all(views) else None
        layout = self._layout_of(example)
        if not isinstance(base, View) or layout is None or example.dtype != base.dtype:
            return None
        offset = canonical(
            base.offset
            + canonical_stride(example.storage_offset())
            - canonical_stride(of.storage_offset())
        )
        return View(base.value, *layout, offset) if self._knows(offset) else None

    def _builder_for(self, node: Node, target: Any) -> Builder | None:
        """None unless there is a rule, and kernels take the node's result and its operands."""
        result: Any = node.meta.get("val")
        if _name_of(target) not in RULES:
            return None
        result = result[0] if isinstance(result, list | tuple) else result
        layout = self._layout_of(result)
        if layout is None or result.device.type != "smalt" or result.dtype not in _DTYPES:
            return None
        if self._count_of(layout[0]) == 0 or dense_order(*layout) is None:
            return None
        if not all(self._is_operand(source, result.device) for source in node.all_input_nodes):
            return None
        if any(isinstance(argument, complex) for argument in (*node.args, *node.kwargs.values())):
            return None
        return Builder(
            _name_of(target),
            node.name,
            list(map_arg(node.args, lambda source: source.meta["val"])),
            result.dtype,
            result.device,
            *layout,
            self._count_of,
            self.items.append,
        )

    def _is_operand(self, node: Node, device: torch.device) -> bool:
        """A number, which may be in a tensor on the host, or a tensor that a kernel can read."""
        view = self._lowered[node]
        if not isinstance(view, View):
            return isinstance(node.meta.get("val"), _NUMBERS)
        is_number = view.value.device.type == "cpu" and not view.sizes
        is_readable = view.value.device == device and self._count_of(view.sizes) > 0
        return view.dtype in _DTYPES and (is_number or is_readable)

    def _call(self, node: Node, target: Any, arguments: Any, keywords: Any) -> Any:
        def result_like(example: Any) -> Any:
            if isinstance(example, list | tuple):
                return [result_like(each) for each in example]
            return self._variable_like(example)

        schema = target._schema if isinstance(target, torch._ops.OpOverload) else None
        call = Call(
            target=target,
            arguments=tuple(arguments),
            keywords=dict(keywords),
            mutates=bool(schema and schema.is_mutable),
        )
        self.items.append(call)
        if target is _aten.copy_.default:
            return arguments[0]
        call.result = result_like(node.meta.get("val"))
        if (
            not schema
            or any(each.alias_info for each in schema.returns)
            or target.overloadpacket.__name__ in _VIEWS
        ):
            for variable in variables_in(call):
                if isinstance(variable, Value):
                    variable.may_be_aliased = True
        return _operands_of(call.result)


def _is_strided(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (
        tensor.is_nested or tensor.is_quantized or is_lazy
    )


def _operands_of(result: Any) -> Any:
    if isinstance(result, list):
        return [_operands_of(each) for each in result]
    return result.whole if isinstance(result, Value) else result


def _name_of(target: Any) -> str:
    name, overload = target.overloadpacket.__name__, target._overloadname
    return str(name if overload in _PLAIN_OVERLOADS else f"{name}.{overload}")


def _by_name(target: Any, arguments: Any, keywords: Any) -> dict[str, Any]:
    """All the arguments, in the schema's order."""
    return {
        declared.name: arguments[k]
        if k < len(arguments)
        else keywords.get(declared.name, declared.default_value)
        for k, declared in enumerate(target._schema.arguments)
    }


def _unchanged(constant: Any) -> Any:
    return constant
