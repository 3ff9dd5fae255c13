"""The estimator. `patch` lends its methods to scikit-learn's class, so `self` may be either."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import _fit_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
from sklearn.utils.validation import check_is_fitted

from smalt import _arrays, _core
from smalt.sklearn import _stock
from smalt.sklearn._dask import DaskRows, is_dask
from smalt.sklearn._inputs import Rows, centres_array, centres_of, is_tensor, to_host

_PICKLE_FORMAT = 1


class KMeans(_stock.KMeans):  # type: ignore[misc]
    """K-means clustering with exact labels, on a CPU or a GPU.

    The parameters, attributes and methods are those of `sklearn.cluster.KMeans`. X may also be a
    PyTorch or CuPy array on a GPU, which is used in place, or a Dask array, which stays on its
    workers. `smalt.use_device` or SMALT_DEVICE chooses the device for host arrays.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "KMeans":
        """Computes the clustering. If that fails or is interrupted, the estimator is unchanged."""
        if _stock.takes_over("KMeans.fit", X):
            _stock.METHODS["fit"](self, X, y, sample_weight)
            return self
        before = dict(vars(self))
        try:
            distinct = _fit(self, X, sample_weight)
        except BaseException:
            self.__dict__ = before
            raise
        if distinct < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({distinct}) found smaller than n_clusters "
                f"({self.n_clusters}). Possibly due to duplicate points in X.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Computes the clustering, and returns each row's distance to every centre."""
        return _transform(self.fit(X, sample_weight=sample_weight), X)

    def predict(self, X: Any) -> Any:
        """The index of each row's nearest centre."""
        if _stock.takes_over("KMeans.predict", X):
            return _stock.METHODS["predict"](self, X)
        rows, centres = _fitted(self, X)
        return rows.predict(centres)

    def transform(self, X: Any) -> Any:
        """Each row's Euclidean distance to every centre."""
        return _transform(self, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the weighted sum of the rows' squared distances to their nearest centres."""
        if _stock.takes_over("KMeans.score", X):
            return float(_stock.METHODS["score"](self, X, y, sample_weight))
        rows, centres = _fitted(self, X)
        return rows.score(centres, sample_weight)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_smalt_format": _PICKLE_FORMAT}
        if is_dask(state.get("labels_")):
            del state["labels_"]  # Its graph holds all of X, or needs the cluster.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (found := state.pop("_smalt_format", _PICKLE_FORMAT)) > _PICKLE_FORMAT:
            raise ValueError(f"this KMeans was pickled in format {found}; upgrade Smalt to load it")
        super().__setstate__(state)


@_fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
def _fit(estimator: Any, X: Any, sample_weight: Any) -> int:
    """Returns the number of distinct labels."""
    rows = _rows(estimator, X, reset=True)
    # Some releases find the tolerance here, in a slow pass; the core finds it on the device.
    tolerance, estimator.tol = estimator.tol, 0
    estimator._check_params_vs_input(np.broadcast_to(0.0, (rows.count, rows.columns)))
    estimator.tol = tolerance
    random_state = check_random_state(estimator.random_state)
    clusters = int(estimator.n_clusters)
    create = partial(
        _core.KMeans,
        clusters=clusters,
        random_seeding=isinstance(estimator.init, str) and estimator.init == "random",
        starts=int(estimator._n_init),
        max_iterations=min(int(estimator.max_iter), sys.maxsize),
        tolerance=float(tolerance),
        initial_centres=_initial_centres(estimator, rows, random_state),
        random=random_state.random_sample,
        log=print if estimator.verbose else None,
    )
    if isinstance(rows, DaskRows):
        model = create(_core.find_device("cpu"))
        result = model.fit_remote(rows.remote(sample_weight, clusters))
    else:
        weights, labels = rows.weights(sample_weight), np.empty(rows.count, np.int32)
        model = create(rows.prepare_fit(clusters))
        result = model.fit(rows.array, weights, _arrays.borrow(labels, "labels"))
    centres = estimator.cluster_centers_ = centres_of(model, (clusters, rows.columns), rows.dtype)
    estimator.labels_ = rows.predict(centres.copy()) if isinstance(rows, DaskRows) else labels
    estimator.inertia_ = result.inertia
    estimator.n_iter_ = result.iterations
    # scikit-learn's own methods read these.
    estimator._tol = result.shift_threshold
    estimator._n_features_out = clusters
    estimator._n_threads = _openmp_effective_n_threads()
    return result.distinct_labels


def _initial_centres(
    estimator: Any, rows: Rows | DaskRows, random_state: Any
) -> Callable[[], NDArray[np.float64]] | None:
    def checked(centres: Any) -> NDArray[np.float64]:
        centres = centres_array(centres, "init", rows.dtype)
        estimator._validate_center_shape(np.empty((0, rows.columns)), centres)
        return np.array(centres, np.float64, order="C")

    init = estimator.init
    if isinstance(init, str):
        return None
    if not callable(init):
        given = checked(init)
        return lambda: given

    # As in scikit-learn, a callable works in centred coordinates.
    mean = rows.values.mean(0)
    centred = rows.values - mean
    offset = np.asarray(to_host(mean), np.float64)
    return lambda: checked(init(centred, estimator.n_clusters, random_state=random_state)) + offset


def _rows(estimator: Any, X: Any, *, reset: bool = False) -> Rows | DaskRows:
    # Code written for scikit-learn's class expects NumPy's arrays for host tensors and Dask's.
    ours = isinstance(estimator, KMeans)
    if ours and is_dask(X):
        return DaskRows(X, estimator, reset=reset)
    rows = Rows(X, estimator, reset=reset)
    if ours and is_tensor(X):
        rows.like = X
    return rows


def _fitted(estimator: Any, X: Any) -> tuple[Rows | DaskRows, NDArray[Any]]:
    """Users assign to `cluster_centers_`, so every call reads it anew."""
    check_is_fitted(estimator)
    return _rows(estimator, X), centres_array(estimator.cluster_centers_, "cluster_centers_")


def _transform(estimator: Any, X: Any) -> Any:
    if _stock.takes_over("KMeans.transform", X):
        check_is_fitted(estimator)
        return estimator._transform(estimator._check_test_data(X))
    rows, centres = _fitted(estimator, X)
    return rows.transform(centres)
