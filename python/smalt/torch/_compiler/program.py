"""An ATen graph as a Python function, which launches fused kernels and calls the rest."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from smalt import settings
from smalt.torch._compiler.buffers import last_uses, update_in_place
from smalt.torch._compiler.fusion import fuse
from smalt.torch._compiler.kernels import Kernel
from smalt.torch._compiler.launches import Launch, compile_together
from smalt.torch._compiler.lowering import Lowering
from smalt.torch._compiler.values import Call, Value, Variable, View, variables_in

Program = Callable[[list[Any]], Sequence[Any]]


def build(graph: torch.fx.GraphModule) -> Program:
    """The result takes the graph's inputs in one list, which it clears."""
    lowering = Lowering(graph)
    steps = update_in_place(fuse(lowering.items))
    launches = {step: Launch(step) for step in steps if isinstance(step, Kernel)}
    source = _Source(lowering)
    freed = last_uses(steps)
    for step in steps:
        if isinstance(step, Call):
            source.add_call(step)
        elif isinstance(step, Kernel):
            source.add_launch(launches[step])
        if step is not steps[-1]:
            source.free(freed[step])
    if settings.print_compiled:
        print(source.text, file=sys.stderr)
    compile_together(list(launches.values()), lowering.example_of)
    exec(compile(source.text, "<smalt program>", "exec"), source.globals)
    program: Program = source.globals["program"]
    return program


def _laid_out(
    tensor: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    """A program counts on the strides that tracing foretold, which an operator may not keep."""
    if tensor.shape != sizes:
        raise RuntimeError(
            f"a compiled graph got a tensor of shape {tuple(tensor.shape)}, but was traced with "
            f"{sizes}; if that comes from a custom operator, correct its fake implementation"
        )
    if 0 in sizes or all(
        n == 1 or a == b for n, a, b in zip(sizes, strides, tensor.stride(), strict=True)
    ):
        return tensor
    result = tensor.new_empty_strided(sizes, strides)
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result[once] = tensor[once]
    return result


class _Source:
    """Only numbers, ATen's names and generated ones reach the text. All else is in `globals`."""

    def __init__(self, lowering: Lowering) -> None:
        self.globals: dict[str, Any] = {
            "math": math,
            "torch": torch,
            "below_autograd": torch._C._AutoDispatchBelowADInplaceOrView,
            "empty": torch.empty_strided,
            "laid_out": _laid_out,
            "run_fusion": torch.ops.smalt_device.run_fusion.default,
            "view": torch._C._dynamo.guards._reinterpret_tensor,  # type: ignore[attr-defined]
        }
        self._names: dict[Hashable, str] = {}
        self._sizes: list[str] = []  # All depend on the inputs alone, and are computed first.
        self._body: list[str] = []
        self._inputs = "".join(f"{self._print(variable)}, " for variable in lowering.inputs)
        self._symbols = {symbol: sympy.Symbol(f"s{k}") for k, symbol in enumerate(lowering.symbols)}
        for symbol, (variable, how, dim) in lowering.symbols.items():
            self._sizes.append(
                f"{self._symbols[symbol]} = {self._print(variable)}"
                + (f".{how}({dim})" if how else "")
            )
        self._check_layouts(lowering.inputs)

    @property
    def text(self) -> str:
        start = [
            f"({self._inputs}) = inputs",
            "inputs.clear()",
            *self._sizes,
            "with below_autograd():",
        ]
        lines = [*start, *(f"    {line}" for line in self._body)]
        return "def program(inputs):\n" + "".join(f"    {line}\n" for line in lines)

    def add_call(self, call: Call) -> None:
        if call.target is None:
            return self._body.append(f"return {self._print(call.arguments[0])}")
        is_aten = isinstance(call.target, torch._ops.OpOverload) and call.target.namespace == "aten"
        arguments = list(map(self._print, call.arguments))
        for name, argument in call.keywords.items():
            printed = self._print(argument)
            arguments.append(
                f"{name}={printed}" if is_aten else f"**{{{self._constant(name)}: {printed}}}"
            )
        function = self._constant(
            call.target, str(call.target).replace(".", "_") if is_aten else ""
        )
        assigned = "" if call.result is None else f"{self._print(call.result)} = "
        self._body.append(f"{assigned}{function}({', '.join(arguments)})")
        return self._check_layouts(variables_in(call.result))

    def add_launch(self, launch: Launch) -> None:
        for value in launch.results:
            layout = f"{self._print(value.sizes)}, {self._print(value.strides)}"
            kind = f"dtype={self._print(value.dtype)}, device={self._print(value.device)}"
            memory = (
                self._print(value.overwrites) if value.overwrites else f"empty({layout}, {kind})"
            )
            self._body.append(f"{self._print(value)} = {memory}")
        numbers = (
            self._print(n) + (".item()" if isinstance(n, View) else "") for n in launch.numbers
        )
        self._body.append(
            f"run_fusion({launch.fusion}, {self._print(launch.tensors)}, "
            f"{self._print(launch.layout)}, [{', '.join(numbers)}])"
        )

    def free(self, variables: list[Variable]) -> None:
        if variables:
            self._body.append(f"del {', '.join(map(self._print, variables))}")

    def _check_layouts(self, variables: list[Variable]) -> None:
        for value in variables:
            if isinstance(value, Value) and value.sizes and value.readers:
                name, sizes, strides = map(self._print, (value, value.sizes, value.strides))
                mend = f"{name} = laid_out({name}, {sizes}, {strides})"
                self._body.append(f"if {name}.stride() != {strides}: {mend}")

    def _print(self, thing: Any) -> str:
        if (
            thing is None
            or type(thing) in (bool, int)
            or (type(thing) is float and math.isfinite(thing))
        ):
            return repr(thing)
        if isinstance(thing, Variable):
            return self._names.setdefault(thing, f"x{len(self._names)}")
        if isinstance(thing, View):
            if thing == thing.value.whole:
                return self._print(thing.value)
            return "view" + self._print((thing.value, thing.sizes, thing.strides, thing.offset))
        if isinstance(thing, list | tuple):
            items = ", ".join(map(self._print, thing))
            return (
                f"[{items}]" if isinstance(thing, list) else f"({items}{',' * (len(thing) == 1)})"
            )
        if isinstance(thing, dict):
            return (
                f"{{{', '.join(f'{self._print(k)}: {self._print(v)}' for k, v in thing.items())}}}"
            )
        if isinstance(thing, sympy.Expr):
            return self._size(thing)
        return str(thing) if isinstance(thing, torch.dtype) else self._constant(thing)

    def _size(self, size: sympy.Expr) -> str:
        if size not in self._names:
            self._names[size] = f"n{len(self._names)}"
            self._sizes.append(f"{self._names[size]} = {_SizePrinter(self._symbols).doprint(size)}")
        return self._names[size]

    def _constant(self, thing: Any, name: str = "") -> str:
        key = thing if isinstance(thing, torch.device) else ("constant", id(thing))
        name = self._names.setdefault(key, name or f"c{len(self._names)}")
        self.globals.setdefault(name, thing)
        return name


class _SizePrinter(PythonPrinter):
    def __init__(self, names: dict[sympy.Symbol, sympy.Symbol]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return str(self._names[symbol])
