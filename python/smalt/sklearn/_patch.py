"""Making scikit-learn's own KMeans run on Smalt.

The class stays scikit-learn's and only its methods change. So it does not matter who imported it
first, and its pickles load where Smalt is not installed.
"""

import sys
from typing import Any

from smalt.sklearn import _stock
from smalt.sklearn._kmeans import KMeans
from smalt.sklearn._seeding import kmeans_plusplus

# scikit-learn's modules that bind the function when they are imported.
_FUNCTION_USERS = ("sklearn.cluster", "sklearn.mixture._base")

_replaced: dict[str, Any] = {}  # None for a method that the class inherited.


def patch() -> None:
    """Runs `sklearn.cluster.KMeans` and `kmeans_plusplus` on Smalt, in this process.

    Estimators that use them, such as GaussianMixture and KBinsDiscretizer, follow.
    """
    for name in _stock.METHODS:
        _replaced.setdefault(name, vars(_stock.KMeans).get(name))
        setattr(_stock.KMeans, name, getattr(KMeans, name))
    _bind_function(kmeans_plusplus)


def unpatch() -> None:
    """Undoes `patch`."""
    while _replaced:
        name, method = _replaced.popitem()
        if method is None:
            delattr(_stock.KMeans, name)
        else:
            setattr(_stock.KMeans, name, method)
    _bind_function(_stock.kmeans_plusplus)


def _bind_function(function: Any) -> None:
    for module in _FUNCTION_USERS:
        if hasattr(sys.modules.get(module), "kmeans_plusplus"):
            vars(sys.modules[module])["kmeans_plusplus"] = function
