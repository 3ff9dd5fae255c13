"""scikit-learn's own code, as it was before any patch, and the way back to it."""

import logging
import sys
from functools import cache
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.cluster import _kmeans
from sklearn.cluster._kmeans import KMeans, MiniBatchKMeans, _BaseKMeans, kmeans_plusplus

from smalt import settings

__all__ = [
    "METHODS",
    "MINIBATCH_METHODS",
    "Base",
    "KMeans",
    "MiniBatchKMeans",
    "kmeans_plusplus",
    "refuse_sparse",
    "takes_over",
]

Base = _BaseKMeans

METHODS = {
    name: getattr(KMeans, name)
    for name in ("fit", "fit_transform", "predict", "transform", "score")
}
MINIBATCH_METHODS = {name: getattr(MiniBatchKMeans, name) for name in (*METHODS, "partial_fit")}

# What each operation calls in scikit-learn, and Smalt's would not: methods that a subclass may
# override, and functions of its module that a program may rebind.
_LABELLING = (
    "_check_test_data",
    "_labels_inertia_threadpool_limit",
    "_labels_inertia",
    "lloyd_iter_chunked_dense",
)
_STEPPING = (
    "_check_params_vs_input",
    "_validate_center_shape",
    "_init_centroids",
    "_kmeans_plusplus",
    "_random_reassign",
    "_mini_batch_step",
    "_minibatch_update_dense",
    *_LABELLING[1:],
)
_HOOKS = {
    "MiniBatchKMeans.fit": (*_STEPPING, "_tolerance", "_mini_batch_convergence"),
    "MiniBatchKMeans.partial_fit": _STEPPING,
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


def _original(operation: str, name: str) -> Any:
    """None if the program had replaced it before it imported Smalt."""
    hook = _hook(MiniBatchKMeans if operation.startswith("MiniBatch") else KMeans, name)
    package = str(getattr(hook, "__module__", "")).partition(".")[0]
    return hook if package == "sklearn" and name.startswith(hook.__name__) else None


_ORIGINALS = {
    operation: {name: _original(operation, name) for name in names}
    for operation, names in _HOOKS.items()
}


def takes_over(operation: str, X: Any, estimator: Any = None, *, checked: bool = False) -> bool:
    """Whether scikit-learn must do this work. Says why once, or raises under SMALT_STRICT.

    `checked` says that the centres are known to be dense and finite.
    """
    if estimator is not None and not isinstance(estimator, (KMeans, MiniBatchKMeans)):
        # scikit-learn has no counterpart of it.
        refuse_sparse(X, estimator)
        return False
    replaced = [
        name for name, hook in _ORIGINALS[operation].items() if _hook(estimator, name) is not hook
    ]
    if _is_sparse(X):
        reason = "KMeans was given sparse data"
    elif replaced:
        reason = f"this program has its own KMeans {replaced[0]}"
    elif operation.startswith("MiniBatch") and not _has_usual_generator(estimator):
        reason = "MiniBatchKMeans was given a RandomState that is not a Mersenne Twister"
    elif checked or operation.endswith(".fit"):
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


def _has_usual_generator(estimator: Any) -> bool:
    """The core draws from a copy of the generator's state."""
    given = estimator.random_state
    if given is None or given is np.random:
        given = np.random.mtrand._rand
    return not isinstance(given, np.random.RandomState) or isinstance(
        given._bit_generator, np.random.MT19937
    )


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
