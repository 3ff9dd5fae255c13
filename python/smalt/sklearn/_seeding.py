"""k-means++ by itself."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array, check_random_state
from sklearn.utils._param_validation import validate_params

from smalt import _core
from smalt.sklearn import _stock
from smalt.sklearn._dask import DaskRows
from smalt.sklearn._inputs import Rows, centres_of, is_dask, to_host


@validate_params(  # type: ignore[untyped-decorator]
    _stock.kmeans_plusplus._skl_parameter_constraints, prefer_skip_nested_validation=True
)
def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Chooses rows by greedy k-means++, and returns them with their indices.

    The arguments are those of `sklearn.cluster.kmeans_plusplus`. Distances come from direct
    differences, so `x_squared_norms` is checked but not used.
    """
    if _stock.takes_over("kmeans_plusplus", X):
        seeds: tuple[NDArray[Any], NDArray[np.int64]] = _stock.kmeans_plusplus(
            to_host(X),
            n_clusters,
            sample_weight=to_host(sample_weight),
            x_squared_norms=x_squared_norms,
            random_state=random_state,
            n_local_trials=n_local_trials,
        )
        return seeds
    rows = (DaskRows if is_dask(X) else Rows)(X, clusters=n_clusters)
    if x_squared_norms is not None:
        length = len(check_array(to_host(x_squared_norms), ensure_2d=False))
        if length != rows.count:
            raise ValueError(
                f"The length of x_squared_norms {length} should be equal to the length of "
                f"n_samples {rows.count}."
            )
    create = partial(
        _core.KMeans,
        clusters=int(n_clusters),
        local_trials=int(n_local_trials or 0),
        float64=rows.work == "float64",
        random=check_random_state(random_state).random_sample,
    )
    if isinstance(rows, DaskRows):
        model = create(_core.find_device("cpu"))
        indices = model.seed_remote(rows.remote(sample_weight, n_clusters))
    else:
        weights = rows.weights(sample_weight)
        model = create(rows.prepare_fit(n_clusters))
        indices = model.seed(rows.array, weights)
    centres = centres_of(model, (n_clusters, rows.columns), rows.work)
    return centres.astype(rows.dtype, copy=False), np.array(indices, np.int64)
