"""scikit-learn's own code, as it was before any patch, and the way back to it."""

import logging
import sys
from functools import cache
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.cluster import _kmeans
from sklearn.cluster._kmeans import KMeans, _BaseKMeans, kmeans_plusplus

from smalt import settings

__all__ = ["METHODS", "Base", "KMeans", "kmeans_plusplus", "refuse_sparse", "takes_over"]

Base = _BaseKMeans

METHODS = {
    name: getattr(KMeans, name)
    for name in ("fit", "fit_transform", "predict", "transform", "score")
}

# What each operation calls in scikit-learn, and Smalt's would not: methods that a subclass may
# override, and functions of its module that a program may rebind.
_LABELLING = (
    "_check_test_data",
    "_labels_inertia_threadpool_limit",
    "_labels_inertia",
    "lloyd_iter_chunked_dense",
)
_HOOKS = {
    "KMeans.fit": (
        "_check_params_vs_input",
        "_validate_center_shape",
        "_init_centroids",
        "_kmeans_plusplus",
        "_tolerance",
        "_kmeans_single_lloyd",
        "_kmeans_single_elkan",
        "lloyd_iter_chunked_dense",
        "elkan_iter_chunked_dense",
    ),
    "KMeans.fit_transform": ("_transform", "euclidean_distances"),
    "KMeans.transform": ("_check_test_data", "_transform", "euclidean_distances"),
    "KMeans.predict": _LABELLING,
    "KMeans.score": _LABELLING,
    "kmeans_plusplus": ("_kmeans_plusplus",),
}

_logger = logging.getLogger("smalt")


def _hook(estimator: Any, name: str) -> Any:
    found = getattr(estimator, name, None) or getattr(_kmeans, name, None)
    return getattr(found, "__func__", found)


def _original(name: str) -> Any:
    """None if the program had replaced it before it imported Smalt."""
    hook = _hook(KMeans, name)
    package = str(getattr(hook, "__module__", "")).partition(".")[0]
    return hook if package == "sklearn" and name.startswith(hook.__name__) else None


_ORIGINALS = {name: _original(name) for names in _HOOKS.values() for name in names}


def takes_over(operation: str, X: Any, estimator: Any = None, *, checked: bool = False) -> bool:
    """Whether scikit-learn must do this work. Says why once, or raises under SMALT_STRICT.

    `checked` says that the centres are known to be dense and finite.
    """
    if estimator is not None and not isinstance(estimator, KMeans):  # It has no counterpart.
        refuse_sparse(X, estimator)
        return False
    replaced = [
        name for name in _HOOKS[operation] if _hook(estimator, name) is not _ORIGINALS[name]
    ]
    if _is_sparse(X):
        reason = "KMeans was given sparse data"
    elif replaced:
        reason = f"this program has its own KMeans {replaced[0]}"
    elif checked or operation == "KMeans.fit":
        return False
    elif _are_odd(getattr(estimator, "cluster_centers_", None)):
        reason = "KMeans.cluster_centers_ is sparse or not finite"
    else:
        return False
    if settings.strict:
        raise RuntimeError(
            f"{reason}, so {operation} needs scikit-learn's code, and SMALT_STRICT forbids that; "
            "unset it to allow this"
        )
    _log_once(reason)
    return True


def refuse_sparse(X: Any, estimator: Any) -> None:
    if _is_sparse(X):
        raise TypeError(
            f"{type(estimator).__name__} does not take sparse data; pass X.toarray(), or reduce "
            "its columns first with TruncatedSVD"
        )


@cache
def _log_once(reason: str) -> None:
    _logger.warning("smalt: %s, so scikit-learn's code does that work, on the CPU", reason)


def _are_odd(centres: Any) -> bool:
    """Programs assign such centres, for instance to put a cluster out of reach."""
    if isinstance(centres, np.ndarray):
        return centres.dtype.kind == "f" and not np.isfinite(centres).all()
    return bool(issparse(centres))


def _is_sparse(X: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(X, pandas.DataFrame):
        return not X.empty and all(isinstance(dtype, pandas.SparseDtype) for dtype in X.dtypes)
    return bool(issparse(X))
