"""Which values kernels are built around, and which are computed again by each that needs them."""

from collections import Counter
from dataclasses import dataclass

from smalt.torch._compiler.values import FOLDS, Call, Value, variables_in

_CHEAP = {
    "Abs", "Add", "AddProduct", "BitwiseAnd", "BitwiseOr", "Copy", "Divide", "Equal", "Greater",
    "GreaterEqual", "Less", "LessEqual", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum",
    "Minimum", "Multiply", "Negate", "NotEqual", "Product3", "Relu", "Subtract", "Where",
    "position",
}  # fmt: skip
_DEAR = 16  # Any other operation's cost, in cheap ones.
_WORTH_REPEATING = 3 * _DEAR
# Longer chains and wider sums are cut into several kernels.
_DEEPEST = 48
_MOST_SOURCES = 12


@dataclass(frozen=True)
class _Inlined:
    """What computing a value within another's kernel takes."""

    cost: int  # These two end at values that are worth storing, which will often be in memory.
    loads: frozenset[Value]
    depth: int  # These two end only at those that must be.
    sources: frozenset[Value]


@dataclass(frozen=True)
class Roles:
    roots: set[Value]  # They get a kernel at their own turn.
    worth_storing: set[Value]  # By the first kernel that computes the whole of one.
    free: set[Value]  # They take no load and little arithmetic.


def choose_roles(items: list[Value | Call]) -> Roles:
    roots: set[Value] = set()
    users: Counter[Value] = Counter()
    needed_later: set[Value] = set()
    for item in reversed(items):
        if isinstance(item, Call):
            if item.mutates:  # What was computed before must not see the change.
                roots |= needed_later
                needed_later = set()
            roots.update(each for each in variables_in(item) if isinstance(each, Value))
            continue
        needed_later.discard(item)
        if item in roots or users[item]:
            users.update(set(item.sources))
            needed_later.update(item.sources)
            roots.update([item] * (item.operation in FOLDS))

    worth_storing: set[Value] = set()
    free: set[Value] = set()
    inlined: dict[Value, _Inlined] = {}
    for value in items:
        if isinstance(value, Call) or not (value in roots or users[value]):
            continue
        for source in value.sources:
            is_repeated = 1 < source.count < value.count / 2
            if is_repeated and source in inlined and inlined[source].cost >= _DEAR:
                roots.add(source)
        own = _inline(value, inlined, roots, worth_storing)
        inlined[value] = own
        loaded = sum(min(each.count, value.count) * each.dtype.itemsize for each in own.loads)
        if own.depth > _DEEPEST or len(own.sources) > _MOST_SOURCES:
            roots.add(value)
        elif users[value] > 1 and (
            own.cost > _WORTH_REPEATING or loaded > 2 * value.count * value.dtype.itemsize
        ):
            worth_storing.add(value)
        if (
            value.operation in _CHEAP
            and own.cost < _DEAR
            and free.issuperset(variables_in(value.arguments))
        ):
            free.add(value)
    return Roles(roots, worth_storing, free)


def _inline(
    value: Value, inlined: dict[Value, _Inlined], roots: set[Value], worth_storing: set[Value]
) -> _Inlined:
    cost, depth = 1 if value.operation in _CHEAP else _DEAR, 0
    loads: set[Value] = set()
    sources: set[Value] = set()
    for source in set(value.sources):
        if source in roots or source not in inlined:
            loads.add(source)
            sources.add(source)
            continue
        inner = inlined[source]
        depth = max(depth, inner.depth)
        sources |= inner.sources
        cost += 0 if source in worth_storing else inner.cost
        loads |= {source} if source in worth_storing else inner.loads
    return _Inlined(cost, frozenset(loads), depth + 1, frozenset(sources))
