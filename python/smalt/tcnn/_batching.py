"""Turns a batch of calls, as `vmap` makes, into one call with more rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LEGACY_LEVELS = range(63, 0, -1)  # Innermost first.


class Batch:
    """A node's tensors, any of which may have a batch dimension.

    They are x, params, perhaps the outputs' gradient, and then the directions' parts.
    """

    def __init__(self, size: int, tensors: Sequence[Any], dims: Sequence[int | None]) -> None:
        self._size, self._dims = size, dims
        self._tensors = tensors
        if any(dims):
            pairs = zip(tensors, dims, strict=True)
            self._tensors = [each.movedim(dim, 0) if dim else each for each, dim in pairs]

    def folded(self, as_ensemble: bool = False) -> list[Tensor | None]:
        """The one call's tensors. If the calls differ in parameters, they become its members."""
        tensors, dims = self._tensors, self._dims
        like_params = (1, *range(len(tensors) - 1, 2, -2))
        as_ensemble = as_ensemble or dims[1] is not None or tensors[1].dim() > 1
        as_ensemble = as_ensemble or any(dims[index] is not None for index in like_params)
        folded = []
        for index, each in enumerate(tensors):
            if each is None or (index in like_params and not as_ensemble):
                folded.append(each)
                continue
            whole = each.expand(self._size, *each.shape) if dims[index] is None else each
            folded.append(whole.flatten(0, -2) if whole.dim() > 2 else whole)
        return folded

    def unfolded_rows(self, result: Tensor) -> Tensor:
        return result.view(self._size, self._tensors[0].shape[-2], result.shape[1])

    def unfolded_parameters(self, result: Tensor) -> Tensor:
        return result.view(self._size, *self._tensors[1].shape[self._dims[1] is not None :])


class LegacyBatch(Batch):
    """The older `vmap`, behind `is_grads_batched` and `vectorize`. It asks nodes for no rule."""

    def __init__(self, level: int, tensors: Sequence[Any], exposed: Sequence[Any]) -> None:
        size = next(len(each) for each in exposed if each is not None)
        plain = [old if new is None else new for old, new in zip(tensors, exposed, strict=True)]
        super().__init__(size, plain, [None if each is None else 0 for each in exposed])
        self._level = level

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
