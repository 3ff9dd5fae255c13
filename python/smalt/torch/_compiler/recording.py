"""One recorded call of a compiled program, and how other calls' tensors get in and out of it.

A replay works on fixed addresses. Inputs that stay where they are, such as parameters, are used in
place, and the rest are copied in. Results are copied out, so a caller may keep them for ever. Only
what a forward pass saves for its backward pass is lent instead, and the recording is not replayed
while any of that is still held.
"""

from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smalt import _core
from smalt.torch._compiler.program import Program


class _View(NamedTuple):
    """A result that lies in the memory of another tensor, its base."""

    base: int  # Among the inputs, followed by the copies.
    dtype: torch.dtype
    layout: tuple[torch.Size, tuple[int, ...]] | None  # None for the base itself.
    shift: int  # In bytes.

    @classmethod
    def of(cls, result: Tensor, base: Tensor, index: int) -> "_View":
        layout = None if result is base else (result.shape, result.stride())
        return cls(index, result.dtype, layout, _byte_offset(result) - _byte_offset(base))

    def within(self, bases: Sequence[Tensor]) -> Tensor:
        base = bases[self.base]
        if self.layout is None:
            return base
        offset = (_byte_offset(base) + self.shift) // self.dtype.itemsize
        if base.dtype == self.dtype:
            return base.as_strided(*self.layout, offset).detach()
        return base.new_empty(0, dtype=self.dtype).set_(
            base.untyped_storage(), offset, *self.layout
        )


class Recording:
    """Making one runs the program; `results` then gives what it returned.

    Args:
        in_place: The positions of the inputs that stay where they are.
        written: The positions of those that the program changes.
        visible: How many results go to the user. The rest are saved for the backward pass.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        in_place: Collection[int],
        written: Collection[int],
        visible: int | None,
    ) -> None:
        tensors = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and not x.is_cpu]
        self._in_place = [i for i in tensors if i in in_place]
        self._addresses = [inputs[i].data_ptr() for i in self._in_place]
        self._staged = {i: _zeros_as(inputs[i]) for i in tensors if i not in in_place}
        self._overlapping = [i for i, x in self._staged.items() if _may_overlap_itself(x)]
        self._written = [i for i in self._staged if i in written]
        self._copy_in(inputs)
        arguments = [self._staged.get(i, x) for i, x in enumerate(inputs)]
        with closing(_core.Recorder(_core.RecorderMode.attempt)) as recorder:
            outputs = program(arguments.copy())
            self.refusal: str = recorder.refusal
            self._graph = None
            if not self.refusal:
                with suppress(ValueError):  # It only made views.
                    self._graph = recorder.finish()
        self._plan_results(arguments, outputs, len(outputs) if visible is None else visible)

    def serves(self, inputs: Sequence[Any]) -> bool:
        """For inputs of the recorded sizes."""
        return (
            sum(map(torch._C._storage_Use_Count, self._lent_handles)) == self._own_references
            and [inputs[i].data_ptr() for i in self._in_place] == self._addresses
            and all(inputs[i].stride() == self._staged[i].stride() for i in self._overlapping)
        )

    def replay(self, inputs: Sequence[Any]) -> None:
        self._copy_in(inputs)
        if self._graph is not None:
            self._graph.replay()

    def results(self, inputs: Sequence[Any]) -> list[Any]:
        """Of the latest run, which was on these inputs."""
        copies = [torch.empty_like(source) for source in self._copied]
        changed = [(inputs[i], self._staged[i]) for i in self._written]
        _copy_all([*zip(copies, self._copied, strict=True), *changed])
        bases = [*inputs, *copies]
        distinct = [
            *(view.within(bases) for view in self._views),
            *(tensor.detach() for tensor in self._lent),
            *(x.clone() if isinstance(x, Tensor) else x for x in self._constants),
        ]
        return [distinct[i] for i in self._order]

    def _copy_in(self, inputs: Sequence[Any]) -> None:
        """Elements that share memory must be written once, so such a tensor's span is copied."""
        pairs = [
            (_span(staged), _span(inputs[i])) if i in self._overlapping else (staged, inputs[i])
            for i, staged in self._staged.items()
        ]
        _copy_all(pairs)

    def _plan_results(self, arguments: list[Any], outputs: Sequence[Any], visible: int) -> None:
        """Results share memory, and are the same object, exactly where the program's were."""
        bases = {_storage(x): (x, i) for i, x in enumerate(arguments) if isinstance(x, Tensor)}
        self._copied: list[Tensor] = []
        for x in outputs[:visible]:
            if _is_on_device(x) and _storage(x) not in bases:
                self._copied.append(_whole_storage(x))
                bases[_storage(x)] = self._copied[-1], len(arguments) + len(self._copied) - 1

        distinct = {id(x): x for x in outputs}.values()
        views = [x for x in distinct if _is_on_device(x) and _storage(x) in bases]
        lent = [x for x in distinct if _is_on_device(x) and _storage(x) not in bases]
        constants = [x for x in distinct if not _is_on_device(x)]
        places = {id(x): place for place, x in enumerate((*views, *lent, *constants))}
        self._order = [places[id(x)] for x in outputs]
        self._views = [_View.of(x, *bases[_storage(x)]) for x in views]
        self._lent = [x.detach() for x in lent]
        self._constants = [x.clone() if isinstance(x, Tensor) else x for x in constants]

        # A storage is counted once for its Python object, and once for each tensor.
        self._lent_storages = {_storage(x): x.untyped_storage() for x in lent}
        self._lent_handles = list(self._lent_storages)
        self._own_references = len(self._lent_storages) + len(self._lent)

        steady = {*self._lent_handles, *(_storage(arguments[i]) for i in self._in_place)}
        #: The storages that each replay saves for the backward pass.
        self.saved = steady & storages(outputs[visible:])


def storages(values: Sequence[Any]) -> set[int]:
    return {_storage(x) for x in values if _is_on_device(x)}


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _zeros_as(tensor: Tensor) -> Tensor:
    """Gaps are zeros, since an operator that keeps strides copies them too."""
    staged = tensor.new_empty_strided(tensor.shape, tensor.stride())
    _whole_storage(staged).zero_()
    return staged


def _may_overlap_itself(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def _span(tensor: Tensor) -> Tensor:
    """From its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided((1 + sum((size - 1) * stride for size, stride in steps),), (1,))


def _whole_storage(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    if tensor.numel() == count and torch._prims_common.is_non_overlapping_and_dense_or_false(
        tensor
    ):
        return tensor
    return tensor.as_strided((count,), (1,), 0)


def _copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Each pair is a target and its source."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)
