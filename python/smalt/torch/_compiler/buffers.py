"""Plans memory: results overwrite what is not read again, and the rest is freed after use."""

from collections import defaultdict

import torch

from smalt.torch._compiler.kernels import Kernel
from smalt.torch._compiler.values import Call, Step, Value, Variable, View, variables_in

_aten = torch.ops.aten
# Each of these copies its whole first argument, to change what may be a small part.
_IN_PLACE = {
    _aten.index_add.default: _aten.index_add_.default,
    _aten.index_copy.default: _aten.index_copy_.default,
    _aten.index_put.default: _aten.index_put_.default,
    _aten.scatter.src: _aten.scatter_.src,
    _aten.scatter.value: _aten.scatter_.value,
    _aten.scatter_add.default: _aten.scatter_add_.default,
}


def update_in_place(steps: list[Step]) -> list[Step]:
    """AOTAutograd makes an input's new value apart, and then copies it in. Drops those copies."""
    kept = []
    for step in steps:
        if isinstance(step, Call) and step.target is _aten.copy_.default and _overwrite_input(step):
            continue
        kept.append(step)
    for step in kept:
        if (
            isinstance(step, Call)
            and step.target in _IN_PLACE
            and _is_whole(old := step.arguments[0])
        ):
            is_spare = isinstance(old.value.home, Kernel) and old.value.overwrites is None
            if is_spare and not old.value.may_be_aliased and _last_reader(old.value) is step:
                _scatter_in_place(step, old.value)
    return kept


def last_uses(steps: list[Step]) -> dict[Step, list[Variable]]:
    """What can be freed after each step."""
    last: dict[Variable, Step] = {}
    for step in steps:
        used = variables_in((step, step.result)) if isinstance(step, Call) else []
        if isinstance(step, Kernel):
            used = [*step.needs, *(value for value in step.made if value.readers)]
        last |= dict.fromkeys(used, step)
        last |= {
            each.overwrites: step
            for each in used
            if isinstance(each, Value) and each.overwrites and each.home is step
        }
    freed = defaultdict(list)
    for variable, step in last.items():
        freed[step].append(variable)
    return freed


def _is_whole(view: object) -> bool:
    return isinstance(view, View) and view.lies_like(view.value)


def _last_reader(value: Value) -> Step:
    return max(value.readers, key=lambda step: step.turn)


def _overwrite_input(copy: Call) -> bool:
    if not all(map(_is_whole, copy.arguments[:2])):
        return False
    old, new = (view.value for view in copy.arguments[:2])
    maker = new.home
    if (
        not new.whole.lies_like(old)
        or (old.dtype, old.device) != (new.dtype, new.device)
        or old.may_be_aliased
        or new.may_be_aliased
        or new.overwrites
        or _last_reader(new) is not copy  # The caller might get it, or a second copy change it.
        or any(maker.turn < reader.turn < copy.turn for reader in old.readers)
    ):
        return False
    if isinstance(maker, Call):
        return (
            maker.target in _IN_PLACE
            and maker.arguments[0] == old.whole
            and _scatter_in_place(maker, old)
        )
    # Each element must be read only where it is written, and in a single pass.
    if not isinstance(maker, Kernel) or maker.reduced:
        return False
    if any(address.key != maker.made[new][1].key for address in maker.addresses_of(old)):
        return False
    new.overwrites = old
    return True


def _scatter_in_place(call: Call, old: Value) -> bool:
    if (
        variables_in(call).count(old) > 1
        or not isinstance(call.result, Value)
        or not call.result.whole.lies_like(old)
    ):
        return False
    call.target = _IN_PLACE[call.target]
    return True
