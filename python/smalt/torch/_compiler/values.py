"""What a graph is lowered to: values, which kernels compute, and calls, which run eagerly."""

from dataclasses import dataclass, field
from typing import Any

import torch

from smalt.torch._compiler.sizes import Size, Sizes

FOLDS = ("sum", "product", "maximum", "minimum")


@dataclass(eq=False, kw_only=True)
class Step:
    """One line of the program."""

    turn: int = -1  # Steps run in this order.


@dataclass(eq=False, kw_only=True)
class Variable:
    """Anything that the program holds."""

    home: Step | None = None  # The step that makes it.
    readers: list[Step] = field(default_factory=list)  # The other steps that need it.


@dataclass(eq=False, kw_only=True)
class Value(Variable):
    """A strided tensor. One that has an operation gets memory only if another step reads it."""

    dtype: torch.dtype
    device: torch.device
    sizes: Sizes
    strides: Sizes
    count: int  # Of its elements in the example, which only guides choices.
    # An elementwise function, a fold, "position" or "draw". The layout is then dense.
    operation: str | None = None
    # Views have the value's own sizes, or a fold's before it was reduced.
    arguments: tuple["View | Number", ...] = ()
    dims: tuple[int, ...] = ()  # That a fold reduces, or the one whose index is the position.
    origin: str = ""  # The graph's node, for errors.
    may_be_aliased: bool = False  # By a call's result.
    overwrites: "Value | None" = None  # Whose memory it takes.

    @property
    def whole(self) -> "View":
        return View(self, self.sizes, self.strides, 0)

    @property
    def sources(self) -> list["Value"]:
        """The values whose elements it is computed from."""
        return [argument.value for argument in self.arguments if isinstance(argument, View)]


@dataclass(frozen=True)
class View:
    """Any chain of PyTorch's views, as strides into the memory that the value would have."""

    value: Value
    sizes: Sizes
    strides: Sizes
    offset: Size

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    def lies_like(self, value: Value) -> bool:
        """Whether each index has the same offset in both."""
        return (
            self.offset == 0
            and self.sizes == value.sizes
            and all(
                n == 1 or a == b
                for n, a, b in zip(self.sizes, self.strides, value.strides, strict=True)
            )
        )

    def with_unit(self, dim: int) -> "View":
        sizes, strides = self.sizes, self.strides
        return View(
            self.value,
            (*sizes[:dim], 1, *sizes[dim:]),
            (*strides[:dim], 0, *strides[dim:]),
            self.offset,
        )


@dataclass(frozen=True, eq=False)
class Number:
    """Python's number, a size, a variable that holds a number, or a view of one on the host."""

    source: Any
    dtype: torch.dtype


@dataclass(eq=False, kw_only=True)
class Call(Step):
    """Views, variables and sizes stand anywhere within its arguments."""

    target: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    result: Any = None  # A variable, or nested lists of them.
    mutates: bool = False


def variables_in(nested: Any) -> list[Variable]:
    if isinstance(nested, list | tuple):
        return [variable for part in nested for variable in variables_in(part)]
    if isinstance(nested, dict):
        return variables_in(list(nested.values()))
    if isinstance(nested, Call):
        return variables_in((nested.arguments, nested.keywords))
    if isinstance(nested, Number):
        return variables_in(nested.source)
    return [nested.value] if isinstance(nested, View) else [nested] * isinstance(nested, Variable)
