"""Keeping an estimator's centres prepared from one call of `predict` to the next.

Users assign to `cluster_centers_` and write into it. So a preparation belongs to that array, not to
the estimator, whose pickle therefore never holds one. It goes when the array does, and serves only
while the array's bytes are those that it was made from.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt import _interop
from smalt._core import Codebook, Metric

# By the array's id. The reference's callback removes the entry before that id can be reused.
_prepared: dict[int, tuple[Codebook, weakref.ref[NDArray[Any]]]] = {}


def current_codebook(centres: Any, metric: Metric) -> Codebook | None:
    """The one made of these centres, unless they have changed. They then need no other check."""
    codebook, _ = _prepared.get(id(centres), (None, None))
    if codebook is None or codebook.metric != metric:
        return None
    is_current = codebook.has_centres(_interop.borrow(np.ascontiguousarray(centres), "centres"))
    return codebook if is_current else None


def codebook_for(centres: NDArray[Any], metric: Metric) -> Codebook:
    """For centres of float32 or float64."""
    codebook = current_codebook(centres, metric)
    if codebook is None:
        codebook = Codebook(_interop.borrow(centres, "cluster_centers_"), metric)
        key, forget = id(centres), _prepared.pop
        _prepared[key] = codebook, weakref.ref(centres, lambda _: forget(key, None))
    return codebook


def has_fitted_width(estimator: Any, X: Any) -> bool:
    """Whether scikit-learn's check of X's shape and names would pass in silence.

    That check takes longer than labelling a few rows. X must be an array without names.
    """
    shape = X.shape
    return (
        len(shape) == 2
        and shape[0] > 0
        and shape[1] == getattr(estimator, "n_features_in_", None)
        and not hasattr(estimator, "feature_names_in_")
    )
