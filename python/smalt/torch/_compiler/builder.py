"""Making the values of one node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from smalt.torch._compiler.sizes import (
    Size,
    Sizes,
    canonical,
    contiguous_strides,
    is_never_negative,
    product,
    stride_unless_lone,
)
from smalt.torch._compiler.values import Call, Number, Value, View


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type that kernels compute such values in."""
    if dtype == torch.float64:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


@dataclass(frozen=True)
class Builder:
    """Its values are laid out as the node's result. An operand is a view or a number's source."""

    name: str  # Of the operator.
    origin: str
    examples: list[Any]  # Of the node's positional arguments.
    dtype: torch.dtype
    device: torch.device
    sizes: Sizes
    strides: Sizes
    count_of: Callable[[Sizes], int]
    add: Callable[[Value | Call], None]

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.sizes, self.strides, contiguous_strides(self.sizes), strict=True)
        return all(size == 1 or own == usual for size, own, usual in pairs)

    def with_layout(self, sizes: Sizes, strides: Sizes) -> "Builder":
        return replace(self, sizes=sizes, strides=strides)

    def within(self, dim: int, index: int) -> Size | None:
        """An index that may count from the end, unless it might be out of range."""
        place = canonical(index + self.sizes[dim]) if index < 0 else index
        is_inside = is_never_negative(place) and is_never_negative(self.sizes[dim] - 1 - place)
        return place if is_inside else None

    def value(self, operation: str, arguments: Sequence[View | Number], dtype: torch.dtype) -> View:
        broadcast = [self._broadcast(a) if isinstance(a, View) else a for a in arguments]
        return self._make(operation, broadcast, dtype)

    def cast(self, operand: Any, dtype: torch.dtype) -> View | Number:
        if not self._is_on_device(operand):
            return Number(operand, dtype)
        return operand if operand.dtype == dtype else self.value("Copy", [operand], dtype)

    def copy(self, operand: Any) -> View:
        source = operand if self._is_on_device(operand) else Number(operand, self.dtype)
        return self.value("Copy", [source], self.dtype)

    def apply(self, function: str, *operands: Any) -> View:
        """Tensors are first rounded to the result's type. Numbers and counts are not."""

        def convert(operand: Any) -> View | Number:
            is_lone = not self._is_on_device(operand) or not (
                operand.sizes or operand.dtype.is_floating_point
            )
            keeps = is_lone and self.dtype.is_floating_point
            return self.cast(operand, compute_type(self.dtype) if keeps else self.dtype)

        return self.value(function, [convert(operand) for operand in operands], self.dtype)

    def position(self, dim: int) -> View:
        return self._make("position", [], torch.int64, (dim,))

    def draw(self) -> View:
        """A word for each element, in the order of memory, from this point in the stream."""
        mark = Value(dtype=torch.int64, device=self.device, sizes=(2,), strides=(1,), count=2)
        target = torch.ops.smalt_device.reserve_draws.default
        self.add(Call(target=target, arguments=(self.device, product(self.sizes)), result=mark))
        return self._make("draw", [mark.whole], torch.uint32)

    def reduce(self, fold: str, operand: View, dims: tuple[int, ...]) -> View:
        """The result keeps its dimensions, and the precision of the computation."""
        if operand.dtype != self.dtype:
            operand = self.with_layout(operand.sizes, contiguous_strides(operand.sizes)).copy(
                operand
            )
        if all(operand.sizes[d] == 1 for d in dims):
            return operand
        sizes = tuple(1 if d in dims else size for d, size in enumerate(operand.sizes))
        lines = self.with_layout(sizes, contiguous_strides(sizes))
        return lines._make(fold, [operand], compute_type(self.dtype), dims)

    def _broadcast(self, view: View) -> View:
        """PyTorch guards that a dynamic size unlike the result's is equal to that, or is 1."""
        strides = [0] * (len(self.sizes) - len(view.sizes))
        for size, stride in zip(view.sizes, view.strides, strict=True):
            may_repeat = size == 1 or (
                size != self.sizes[len(strides)] and self.count_of((size,)) == 1
            )
            strides.append(stride_unless_lone(size, stride) if may_repeat else stride)
        return View(view.value, self.sizes, tuple(strides), view.offset)

    def _is_on_device(self, operand: Any) -> bool:
        return isinstance(operand, View) and operand.value.device == self.device

    def _make(
        self,
        operation: str,
        arguments: Sequence[View | Number],
        dtype: torch.dtype,
        dims: tuple[int, ...] = (),
    ) -> View:
        value = Value(
            dtype=dtype,
            device=self.device,
            sizes=self.sizes,
            strides=self.strides,
            count=self.count_of(self.sizes),
            operation=operation,
            arguments=tuple(arguments),
            dims=dims,
            origin=self.origin,
        )
        self.add(value)
        return value.whole
