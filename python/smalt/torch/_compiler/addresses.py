"""Where a kernel finds a value's elements: an offset that is affine in the kernel's axes.

A reshape is affine only once an axis has been split where the new dimensions meet, so axes split as
needed. That costs nothing, since a launch merges them again wherever it can.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from smalt.torch._compiler.sizes import (
    Size,
    Sizes,
    canonical,
    dense_order,
    exact_quotient,
    is_never_negative,
    product,
    summands,
)


@dataclass(eq=False)
class Axis:
    """One of a kernel's loops."""

    size: Size
    parts: tuple["Axis", "Axis"] | None = None  # The outer and the inner, once it is split.

    def split(self, inner: Size | None) -> bool:
        """Does nothing unless `inner` divides it into two real axes."""
        outer = inner and exact_quotient(self.size, inner)
        if outer is None or 1 in (inner, outer):
            return False
        self.parts = Axis(outer), Axis(inner)
        return True


def leaves_of(axes: Iterable[Axis]) -> list[Axis]:
    """The axes that they have been split into, outermost first."""
    return [leaf for axis in axes for leaf in (leaves_of(axis.parts) if axis.parts else [axis])]


class Address:
    """An offset, plus each axis's index times a stride."""

    def __init__(self, offset: Size = 0, strides: dict[Axis, Size] | None = None) -> None:
        self.offset = offset
        self._strides = strides or {}

    @property
    def strides(self) -> dict[Axis, Size]:
        """Of the axes that are not split, and that it depends on."""
        while axis := next((axis for axis in self._strides if axis.parts), None):
            assert axis.parts
            outer, inner = axis.parts
            stride = self._strides.pop(axis)
            for part, own in (outer, stride * inner.size), (inner, stride):
                self._strides[part] = canonical(self._strides.get(part, 0) + own)
        return self._strides

    @property
    def key(self) -> Hashable:
        """Equal for equal addresses, until an axis is next split."""
        return self.offset, frozenset(self.strides.items())

    def covers(self, sizes: Sizes) -> bool:
        """Whether it reaches each element of a dense tensor exactly once."""
        own = [axis.size for axis in self.strides]
        is_dense = dense_order(own, list(self.strides.values())) is not None
        return self.offset == 0 and is_dense and product(own) == product(sizes)

    def renamed(self, names: dict[Axis, Axis]) -> "Address":
        return Address(self.offset, {names[axis]: stride for axis, stride in self.strides.items()})


def address_of(index: Sequence[Address], strides: Sizes, offset: Size = 0) -> Address:
    """Of the element at an index, which has an address for each dimension."""
    summed: dict[Axis, Size] = {}
    for place, stride in zip(index, strides, strict=True):
        if stride != 0:
            offset += place.offset * stride
            for axis, step in place.strides.items():
                summed[axis] = canonical(summed.get(axis, 0) + step * stride)
    return Address(canonical(offset), summed)


def index_of(address: Address, sizes: Sizes, strides: Sizes) -> list[Address] | None:
    """The inverse, in a dense tensor. None if no affine index is sure to stay within the sizes."""
    order = dense_order(sizes, strides) or []
    if not order:
        return [Address() for _ in sizes]

    def place(step: Size) -> tuple[int, Size]:
        """The outermost dimension that takes it in whole strides. The last always does."""
        quotients = ((d, exact_quotient(step, strides[d])) for d in order)
        return next((d, quotient) for d, quotient in quotients if quotient is not None)

    steps: list[dict[Axis, Size]] = [{} for _ in sizes]
    placed: set[Axis] = set()
    while axis := next((axis for axis in address.strides if axis not in placed), None):
        d, step = place(address.strides[axis])
        if d == order[0] or not axis.split(exact_quotient(sizes[d], step)):
            steps[d][axis] = step
            placed.add(axis)

    firsts: list[Size] = [0 for _ in sizes]
    for summand in summands(address.offset):
        for d in order:
            if isinstance(summand, int) and isinstance(strides[d], int):
                whole = summand // strides[d]
            else:
                whole = exact_quotient(summand, strides[d]) or 0
            firsts[d] = canonical(firsts[d] + whole)
            summand = canonical(summand - whole * strides[d])

    for d in order:
        last = firsts[d] + sum(step * (axis.size - 1) for axis, step in steps[d].items())
        if not (is_never_negative(firsts[d]) and is_never_negative(sizes[d] - 1 - last)):
            return None
    return [Address(first, own) for first, own in zip(firsts, steps, strict=True)]


def match_axes(one: Address, other: Address) -> dict[Axis, Axis] | None:
    """The other's axis for each of one's, such that the two are the same address."""
    if one.offset != other.offset:
        return None
    while True:
        by_stride = {stride: axis for axis, stride in other.strides.items()}
        pairs = {
            axis: by_stride[stride] for axis, stride in one.strides.items() if stride in by_stride
        }
        unequal = [(a, b) for a, b in pairs.items() if a.size != b.size]
        if not unequal:
            is_whole = len(set(pairs.values())) == len(one.strides) == len(other.strides)
            return pairs if is_whole else None
        a, b = unequal[0]
        if not (a.split(b.size) or b.split(a.size)):
            return None
