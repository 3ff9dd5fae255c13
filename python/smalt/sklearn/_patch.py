"""Making scikit-learn's own estimators run on Smalt.

A class stays scikit-learn's and only its methods change. So it does not matter who imported it
first, and its pickles load where Smalt is not installed.
"""

import sys
from typing import Any

from smalt.sklearn import _stock
from smalt.sklearn._kmeans import KMeans
from smalt.sklearn._minibatch import MiniBatchKMeans
from smalt.sklearn._seeding import kmeans_plusplus

# scikit-learn's modules that bind the function when they are imported.
_FUNCTION_USERS = ("sklearn.cluster", "sklearn.mixture._base")

_LOANS = (
    (_stock.KMeans, KMeans, _stock.METHODS),
    (_stock.MiniBatchKMeans, MiniBatchKMeans, _stock.MINIBATCH_METHODS),
)

_replaced: dict[tuple[type, str], Any] = {}  # None for a method that the class inherited.


def patch() -> None:
    """Runs `sklearn.cluster.KMeans`, `MiniBatchKMeans` and `kmeans_plusplus` on Smalt.

    It holds for this process. Estimators that use them, such as GaussianMixture, follow.
    """
    for theirs, ours, names in _LOANS:
        for name in names:
            _replaced.setdefault((theirs, name), vars(theirs).get(name))
            setattr(theirs, name, getattr(ours, name))
    _bind_function(kmeans_plusplus)


def unpatch() -> None:
    """Undoes `patch`."""
    while _replaced:
        (theirs, name), method = _replaced.popitem()
        if method is None:
            delattr(theirs, name)
        else:
            setattr(theirs, name, method)
    _bind_function(_stock.kmeans_plusplus)


def _bind_function(function: Any) -> None:
    for module in _FUNCTION_USERS:
        if hasattr(sys.modules.get(module), "kmeans_plusplus"):
            vars(sys.modules[module])["kmeans_plusplus"] = function
