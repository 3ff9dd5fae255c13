"""Turns a batch of calls, as `vmap` makes, into one call with more rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LEGACY_LEVELS = range(63, 0, -1)  # Innermost first.


def stacked(
    size: int, tensors: Sequence[Any], dims: Sequence[int | None], as_ensemble: bool = False
) -> Sequence[Any]:
    """The one call's tensors, with the batch first. Its results then have the batch first too.

    A node's tensors are x, params, perhaps the outputs' gradient, and then the directions' parts.
    If the calls differ in parameters, they become an ensemble's members.
    """
    if dims.count(0) == len(dims):
        return tensors
    like_params = (1, *range(len(tensors) - 1, 2, -2))
    as_ensemble = as_ensemble or tensors[1].dim() > 1
    as_ensemble = as_ensemble or any(dims[index] is not None for index in like_params)
    found = []
    for index, (each, dim) in enumerate(zip(tensors, dims, strict=True)):
        if each is None or dim == 0 or (index in like_params and not as_ensemble):
            found.append(each)
        else:
            found.append(each.expand(size, *each.shape) if dim is None else each.movedim(dim, 0))
    return found


class LegacyBatch:
    """The older `vmap`, behind `is_grads_batched` and `vectorize`. It asks nodes for no rule."""

    def __init__(self, level: int, tensors: Sequence[Any], exposed: Sequence[Any]) -> None:
        self._level, self._size = level, next(len(each) for each in exposed if each is not None)
        self._dims = [None if each is None else 0 for each in exposed]
        self._tensors = [
            old if new is None else new for old, new in zip(tensors, exposed, strict=True)
        ]

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None]) -> "LegacyBatch | None":
        """Their innermost batch, if they have one."""
        if not any(each is not None and may_be_legacy_batch(each) for each in tensors):
            return None
        for level in _LEGACY_LEVELS:
            exposed = [_exposed(each, level) for each in tensors]
            if any(each is not None for each in exposed):
                return cls(level, tensors, exposed)
        return None

    def stacked(self, as_ensemble: bool = False) -> Sequence[Any]:
        return stacked(self._size, self._tensors, self._dims, as_ensemble)

    def wrapped(self, result: Any) -> Any:
        return None if result is None else torch._add_batch_dim(result, 0, self._level)


def may_be_legacy_batch(tensor: Tensor) -> bool:
    return not torch._C._has_storage(tensor)


def _exposed(tensor: Tensor | None, level: int) -> Tensor | None:
    """With that level's dimension first. One that lacks it would be expanded, here to nothing."""
    if tensor is None or not may_be_legacy_batch(tensor):
        return None
    exposed = torch._remove_batch_dim(tensor, level, 0, 0)
    return exposed if len(exposed) else None
