"""Gives each root a kernel: one that already walks the same memory, or else a new one."""

import torch

from smalt.torch._compiler.addresses import Address, Axis, leaves_of, match_axes
from smalt.torch._compiler.kernels import Kernel, NeedsInMemoryError, Trace
from smalt.torch._compiler.roots import choose_roles
from smalt.torch._compiler.values import FOLDS, Call, Step, Value, View, variables_in

# Joining an earlier reader of the same input saves a load, but holds a result's memory for longer.
_NEARBY_STEPS = 16


def fuse(items: list[Value | Call]) -> list[Step]:
    """The program's steps, in order."""
    # A range that one root needed in memory may in the end be computed by all its users.
    return [
        step
        for step in _Fusion(items).steps
        if not isinstance(step, Kernel) or any(value.readers for value in step.made)
    ]


class _Fusion:
    def __init__(self, items: list[Value | Call]) -> None:
        self._roles = choose_roles(items)
        # These take the place of an input, and so no memory.
        self._updates = {
            value
            for item in items
            if isinstance(item, Call) and item.target is torch.ops.aten.copy_.default
            for value in variables_in(item.arguments[1])
        }
        self._latest = -1
        self._last_mutation = -1  # No kernel may grow across it.
        self.steps: list[Step] = []
        for item in items:
            if isinstance(item, Call):
                self._add_call(item)
            elif item in self._roles.roots:
                self._materialise(item)
        self.steps.sort(key=lambda step: step.turn)

    def _add_call(self, call: Call) -> None:
        self._append(call)
        for variable in set(variables_in(call)):
            variable.readers.append(call)
        for variable in variables_in(call.result):
            variable.home = call
        if call.mutates:
            self._last_mutation = call.turn

    def _append(self, step: Step) -> None:
        self._move_to_end(step)
        self.steps.append(step)

    def _move_to_end(self, step: Step) -> None:
        step.turn = self._latest = self._latest + 1

    def _materialise(self, root: Value) -> None:
        while root.home is None:
            kernel, index = _own_kernel(root)
            try:
                alone = Trace(kernel, root, index, self._roles)
            except NeedsInMemoryError as obstacle:
                if not obstacle.values:
                    raise RuntimeError(
                        f"no kernel of the smalt device fits {root.origin}"
                    ) from None
                for value in obstacle.values:
                    self._materialise(value)
                continue
            if not self._join_another(root, index, alone):
                self._append(kernel)
                alone.commit()

    def _join_another(self, root: Value, index: list[Address], alone: Trace) -> bool:
        """Tries the kernels that write or read an operand which spans the root's whole domain."""

        def is_near(step: Step) -> bool:
            return root in self._updates or step.turn > self._latest - _NEARBY_STEPS

        candidates = [
            (kernel, value, address)
            for value, address in alone.reads
            if len(address.strides) == len(leaves_of(alone.kernel.axes))
            for kernel in (value.home, *filter(is_near, value.readers[-3:]))
            if isinstance(kernel, Kernel) and kernel.turn > self._last_mutation
        ]
        # One whose results the root needs may then not have to store them.
        suppliers = {needed.home for needed in alone.needs}
        candidates.sort(key=lambda each: (each[0] in suppliers, each[0].turn), reverse=True)
        for kernel, value, address in candidates:
            for other in kernel.addresses_of(value):
                names = match_axes(address, other)
                if names is not None and self._join(root, index, alone.kernel, kernel, names):
                    return True
        # Single numbers, such as the step counts of an optimizer, cost only their launches.
        last = self.steps[-1] if self.steps else None
        if (
            not isinstance(last, Kernel)
            or last.axes
            or alone.kernel.axes
            or last.device != root.device
        ):
            return False
        return self._join(root, index, alone.kernel, last, {})

    def _join(
        self,
        root: Value,
        index: list[Address],
        own: Kernel,
        kernel: Kernel,
        names: dict[Axis, Axis],
    ) -> bool:
        reduced = [names[axis] for axis in leaves_of(own.reduced)]
        takes_elements = len(names) == len(leaves_of(kernel.axes))
        takes_lines = not reduced and set(names.values()) == set(kernel.kept)
        conflicts = reduced and kernel.reduced and set(reduced) != set(leaves_of(kernel.reduced))
        if conflicts or not (takes_elements or takes_lines):
            return False
        try:
            trace = Trace(kernel, root, [place.renamed(names) for place in index], self._roles)
        except NeedsInMemoryError:
            return False
        # The kernel stays where it is if all that it needs is ready there. Or it waits until now.
        if any(needed.home and needed.home.turn > kernel.turn for needed in trace.needs):
            if any(value.readers for value in kernel.made):
                return False
            self._move_to_end(kernel)
        kernel.reduced = kernel.reduced or reduced
        trace.commit()
        return True


def _own_kernel(root: Value) -> tuple[Kernel, list[Address]]:
    """With an axis for each of the root's dimensions, and the index of its elements."""
    reduces = root.operation in FOLDS
    operand = root.arguments[0] if reduces else root.whole
    assert isinstance(operand, View)
    axes = {d: Axis(size) for d, size in enumerate(operand.sizes) if size != 1}
    reduced = [axis for d, axis in axes.items() if reduces and d in root.dims]
    index = [Address(0, {axes[d]: 1} if d in axes else {}) for d in range(len(operand.sizes))]
    return Kernel(device=root.device, axes=list(axes.values()), reduced=reduced), index
