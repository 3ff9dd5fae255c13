"""Sizes, strides and offsets, which are numbers or polynomials in the graph's dynamic sizes.

Only identities are used, never an example's values, so a program is right for every size.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.functions import Min

Size: TypeAlias = Any  # An int, or an expanded sympy expression that is not a number.
Sizes: TypeAlias = tuple[Size, ...]


def canonical(size: Any) -> Size:
    """The form in which equal sizes compare equal."""
    if isinstance(size, torch.SymInt):
        size = size.node.expr
    return size if isinstance(size, int) else _expanded(size)


def canonical_stride(stride: Any) -> Size:
    """PyTorch's strides count an empty dimension as 1, which matters to no element."""
    stride = canonical(stride)
    return stride if isinstance(stride, int) else _ignoring_emptiness(stride)


def product(sizes: Iterable[Size]) -> Size:
    return canonical(math.prod(sizes))


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is whole for every value of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if size % divisor == 0 else None
    return _polynomial_quotient(size, divisor)


def is_never_negative(size: Size) -> bool:
    size = canonical(size)
    return size >= 0 if isinstance(size, int) else bool(size.is_nonnegative)


def stride_unless_lone(size: Size, stride: Size) -> Size:
    """0 whenever the size is 1."""
    return 0 if size == 1 else canonical(stride * Min(size - 1, 1))


def summands(size: Size) -> list[Size]:
    return [size] if isinstance(size, int) else list(map(canonical, sympy.Add.make_args(size)))


def symbols_in(sizes: Iterable[Size]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


def contiguous_strides(sizes: Sizes) -> Sizes:
    return tuple(product(sizes[d + 1 :]) for d in range(len(sizes)))


def dense_order(sizes: Sequence[Size], strides: Sequence[Size]) -> list[int] | None:
    """The dimensions that are not 1, outermost first, if they fill a block of memory exactly."""
    left = [d for d, size in enumerate(sizes) if size != 1]
    order: list[int] = []
    stride = 1
    while left:
        inner = next((d for d in left if strides[d] == stride), None)
        if inner is None:
            return None
        left.remove(inner)
        order.insert(0, inner)
        stride = canonical(stride * sizes[inner])
    return order


@lru_cache(4096)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


@lru_cache(4096)
def _ignoring_emptiness(stride: sympy.Expr) -> Size:
    def is_at_least_one(part: sympy.Expr) -> bool:
        return type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args

    return canonical(stride.replace(is_at_least_one, lambda part: math.prod(part.args)))


@lru_cache(4096)
def _polynomial_quotient(size: Size, divisor: Size) -> Size | None:
    quotient = sympy.cancel(sympy.sympify(size) / divisor)
    return canonical(quotient) if quotient.as_numer_denom()[1] == 1 else None
