"""A fused kernel as it grows: its axes, and a term for each value that it can store."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from smalt.torch._compiler.addresses import Address, Axis, address_of, index_of, leaves_of
from smalt.torch._compiler.roots import Roles
from smalt.torch._compiler.values import FOLDS, Number, Step, Value, Variable, View, variables_in

# A kernel's arguments must fit every device, and its loads the registers.
MOST_OPERANDS = 24


@dataclass(frozen=True, eq=False)
class Term:
    """A node of the core's expression graph."""

    operation: str
    dtype: torch.dtype
    arguments: tuple["Term", ...] = ()
    source: Value | Number | None = None  # Of a load, a draw or a number.
    address: Address | None = None


@dataclass(eq=False, kw_only=True)
class Kernel(Step):
    """One launch."""

    device: torch.device
    axes: list[Axis]
    reduced: list[Axis] = field(default_factory=list)
    made: dict[Value, tuple[Term, Address]] = field(default_factory=dict)
    reads: list[tuple[Value, Address]] = field(default_factory=list)
    needs: set[Variable] = field(default_factory=set)
    operands: set[Hashable] = field(default_factory=set)

    @property
    def kept(self) -> list[Axis]:
        reduced = leaves_of(self.reduced)
        return [axis for axis in leaves_of(self.axes) if axis not in reduced]

    def addresses_of(self, value: Value) -> list[Address]:
        """Where it writes the value, or else reads it."""
        if value in self.made:
            return [self.made[value][1]]
        return [address for read, address in self.reads if read is value]


class NeedsInMemoryError(Exception):
    """The kernel cannot compute these values where it needs them."""

    def __init__(self, values: list[Value]) -> None:
        self.values = values


class Trace:
    """What a kernel must add to make one more value. The kernel is unchanged until `commit`."""

    def __init__(self, kernel: Kernel, root: Value, index: list[Address], roles: Roles) -> None:
        self.kernel = kernel
        self.reads: list[tuple[Value, Address]] = []
        self.needs: set[Variable] = set()
        self._root = root
        self._roles = roles
        self._operands = set(kernel.operands)
        self._terms: dict[Hashable, Term] = {}
        self._passed: list[tuple[Value, Term, Address]] = []
        strides = tuple(
            0 if size == 1 else own for size, own in zip(root.sizes, root.strides, strict=True)
        )
        address = address_of(index, strides)
        self._passed.append((root, self._compute(root, address, index), address))

    def commit(self) -> None:
        kernel = self.kernel
        shapes = set(leaves_of(kernel.axes)), set(kernel.kept)
        for value, term, address in self._passed:
            is_whole = address.covers(value.sizes) and set(address.strides) in shapes
            if value.home is None and (is_whole or value is self._root):
                value.home = kernel
                kernel.made[value] = term, address
                self._operands.add(value)
        for variable in self.needs - kernel.needs:
            variable.readers.append(kernel)
        kernel.needs |= self.needs
        kernel.reads += self.reads
        kernel.operands = self._operands

    def _term(self, value: Value, address: Address) -> Term:
        key = value, address.key
        if key in self._terms:
            return self._terms[key]
        if value.home is self.kernel and self.kernel.made[value][1].key == address.key:
            term = self.kernel.made[value][0]
        elif value.home not in (None, self.kernel) and not self._is_free(value, address):
            self.reads.append((value, address))
            term = self._operand("load", value.dtype, value, address)
        elif value.operation in FOLDS:  # Of another line than this element's.
            raise NeedsInMemoryError([value])
        else:
            term = self._compute(value, address, None)
            if value in self._roles.worth_storing:
                self._passed.append((value, term, address))
        self._terms[key] = term
        return term

    def _is_free(self, value: Value, address: Address) -> bool:
        """A range or a constant is quicker to compute than to load, even once it is in memory."""
        return (
            value in self._roles.free and index_of(address, value.sizes, value.strides) is not None
        )

    def _compute(self, value: Value, address: Address, index: list[Address] | None) -> Term:
        def own_index() -> list[Address]:
            nonlocal index
            index = index or index_of(address, value.sizes, value.strides)
            if index is None:
                raise NeedsInMemoryError([value])
            return index

        def term_of(argument: View | Number) -> Term:
            if isinstance(argument, Number):
                self.needs.update(variables_in(argument))
                return Term("number", argument.dtype, source=argument)
            if argument.lies_like(value):
                return self._term(argument.value, address)
            if not any(argument.strides):
                return self._term(argument.value, Address(argument.offset))
            return self._term(
                argument.value, address_of(own_index(), argument.strides, argument.offset)
            )

        assert value.operation
        if value.operation == "position":
            return self._operand("position", value.dtype, None, own_index()[value.dims[0]])
        if value.operation == "draw":
            return self._operand("draw", value.dtype, value.sources[0], address)
        return Term(value.operation, value.dtype, tuple(map(term_of, value.arguments)))

    def _operand(
        self, operation: str, dtype: torch.dtype, source: Value | None, address: Address
    ) -> Term:
        self.needs.update([source] if source else [])
        self._operands.add((source, address.key))
        if len(self._operands) + len(self._passed) >= MOST_OPERANDS:
            raise NeedsInMemoryError([value for value in self._root.sources if value.home is None])
        return Term(operation, dtype, source=source, address=address)
