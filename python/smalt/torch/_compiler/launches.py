"""Hands finished kernels to the core, as expression graphs."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from smalt.torch._compiler.addresses import Address, leaves_of
from smalt.torch._compiler.kernels import Kernel, Term
from smalt.torch._compiler.sizes import Size
from smalt.torch._compiler.values import Number, Value

# These fold away when the compiler sees them. Other numbers are arguments, so layers share kernels.
_LITERALS = {
    repr(number): int(number) for number in (0, 1, 2, -1, 0.0, 1.0, 2.0, -1.0, False, True)
}


class Launch:
    """The arguments of `run_fusion` for a kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.results = [value for value in kernel.made if value.readers]
        self.tensors: list[Value] = []
        self.numbers: list[Any] = []
        reduced = leaves_of(kernel.reduced)
        self._axes = kernel.kept + reduced
        self.layout: list[Size] = [
            len(self._axes),
            len(reduced),
            *(axis.size for axis in self._axes),
        ]
        self._nodes: list[tuple[str, str, list[int]]] = []
        self._found: dict[Hashable, int] = {}
        for value, (term, address) in kernel.made.items():
            node = self._node(term)  # Stored or not, so that the next one's recursion is shallow.
            if not value.readers:
                continue
            is_of_line = bool(reduced) and reduced[0] not in address.strides
            self._add("store_line" if is_of_line else "store", value.dtype, [node])
            self._add_operand(value, address)
        with self.naming_its_nodes():
            self.fusion: int = torch.ops.smalt_device.define_fusion(*zip(*self._nodes, strict=True))

    @contextmanager
    def naming_its_nodes(self) -> Iterator[None]:
        """Adds them to an error."""
        try:
            yield
        except RuntimeError as error:
            nodes = ", ".join(dict.fromkeys(value.origin for value in self.kernel.made))
            raise RuntimeError(
                f"the smalt device cannot compile the kernel of {nodes}: {error}"
            ) from error

    def _node(self, term: Term) -> int:
        """Equal terms become one node."""
        if term in self._found:
            return self._found[term]
        operation, source = term.operation, term.source
        arguments = [self._node(argument) for argument in term.arguments]
        detail: Hashable = (source, term.address.key) if term.address else None
        if isinstance(source, Number):
            number = source.source
            detail = repr(number) if isinstance(number, int | float) else number
            if detail in _LITERALS and _holds(term.dtype, number):
                operation, arguments = "literal", [_LITERALS[str(detail)]]
        key = operation, term.dtype, tuple(arguments), detail
        if key not in self._found:
            self._found[key] = self._add(operation, term.dtype, arguments)
            if isinstance(source, Number):
                self.numbers += [source.source] * (operation == "number")
            elif term.address:
                self._add_operand(source, term.address)
        return self._found.setdefault(term, self._found[key])

    def _add(self, operation: str, dtype: torch.dtype, arguments: list[int]) -> int:
        self._nodes.append((operation, str(dtype).removeprefix("torch."), arguments))
        return len(self._nodes) - 1

    def _add_operand(self, tensor: Value | None, address: Address) -> None:
        self.tensors += [tensor] if tensor else []
        self.layout += [address.offset, *(address.strides.get(axis, 0) for axis in self._axes)]


def _holds(dtype: torch.dtype, number: float) -> bool:
    return number in (0, 1) or dtype.is_signed


def compile_together(launches: list[Launch], example_of: Callable[[Size], int]) -> None:
    """Compiles side by side the kernels that the example's sizes need."""
    for launch in launches:
        with launch.naming_its_nodes():
            layout = list(map(example_of, launch.layout))
            torch.ops.smalt_device.prepare_fusion(launch.fusion, launch.kernel.device, layout)
    for launch in launches:
        with launch.naming_its_nodes():
            torch.ops.smalt_device.finish_preparing(launch.fusion)
