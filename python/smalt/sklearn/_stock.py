"""scikit-learn's own code, as it was before any patch, and the way back to it."""

import logging
import os
from typing import Any

from scipy.sparse import issparse
from sklearn.cluster._kmeans import KMeans, kmeans_plusplus

__all__ = ["METHODS", "KMeans", "kmeans_plusplus", "takes_over"]

METHODS = {
    name: getattr(KMeans, name)
    for name in ("fit", "fit_transform", "predict", "transform", "score")
}

_logger = logging.getLogger("smalt")


def takes_over(operation: str, X: Any) -> bool:
    """Whether scikit-learn must do this work. If so, says why, or raises under SMALT_STRICT."""
    if not issparse(X):
        return False
    reason = f"{operation} was given a sparse matrix, which only scikit-learn's own code handles"
    if os.environ.get("SMALT_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off"):
        raise RuntimeError(f"{reason}, and SMALT_STRICT forbids that; pass X.toarray()")
    _logger.warning("smalt: %s; X.toarray() would run on Smalt", reason)
    return True
