"""The estimator. `patch` lends its methods to scikit-learn's class, so `self` may be either."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import _fit_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
from sklearn.utils.validation import check_is_fitted

from smalt import _core, _interop
from smalt.sklearn import _stock
from smalt.sklearn._dask import DaskRows, can_stay_on_workers
from smalt.sklearn._inputs import Rows, centres_array, centres_of, is_dask, is_tensor, to_host

_PICKLE_FORMAT = 1


class KMeans(_stock.KMeans):  # type: ignore[misc]
    """K-means clustering with exact labels, on a CPU or a GPU.

    The parameters, attributes and methods are those of `sklearn.cluster.KMeans`. X may also be a
    PyTorch or CuPy array on a GPU, which is used in place, or a Dask array or DataFrame, which
    stays on its workers. `smalt.use_device` or SMALT_DEVICE chooses the device for host arrays.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "KMeans":
        """Computes the clustering. If that fails or is interrupted, the estimator is unchanged."""
        if _stock.takes_over("KMeans.fit", X, self):
            _stock.METHODS["fit"](self, to_host(X), y, to_host(sample_weight))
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
        fitted = self.fit(X, sample_weight=sample_weight)
        if _stock.takes_over("KMeans.fit_transform", X, fitted):
            return fitted._transform(to_host(X))
        rows, centres = _fitted(fitted, X)
        return rows.transform(centres)

    def predict(self, X: Any) -> Any:
        """The index of each row's nearest centre."""
        if _stock.takes_over("KMeans.predict", X, self):
            return _stock.METHODS["predict"](self, to_host(X))
        rows, centres = _fitted(self, X)
        return rows.predict(centres)

    def transform(self, X: Any) -> Any:
        """Each row's Euclidean distance to every centre."""
        if _stock.takes_over("KMeans.transform", X, self):
            check_is_fitted(self)
            return self._transform(self._check_test_data(to_host(X)))
        rows, centres = _fitted(self, X)
        return rows.transform(centres)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the weighted sum of the rows' squared distances to their nearest centres."""
        if _stock.takes_over("KMeans.score", X, self):
            return float(_stock.METHODS["score"](self, to_host(X), y, to_host(sample_weight)))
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
    clusters = int(estimator.n_clusters)
    rows = _rows(estimator, X, reset=True, clusters=clusters)
    # It reads the number of rows, and some releases make a slow pass for the tolerance.
    estimator._check_params_vs_input(np.zeros((min(rows.count, clusters), 1)))
    init, seed = None, estimator.random_state
    numbers: dict[str, Any] = {}
    if not isinstance(estimator.init, str):
        init = _Init(estimator, rows, check_random_state(seed))
    elif isinstance(seed, Integral):  # The core draws the same numbers, and starts sooner.
        numbers["seed"] = int(seed)
    else:
        numbers["random"] = check_random_state(seed).random_sample
    create: Callable[[_core.Device], _core.KMeans] = partial(
        _core.KMeans,
        clusters=clusters,
        random_seeding=isinstance(estimator.init, str) and estimator.init == "random",
        starts=min(int(estimator._n_init), sys.maxsize),
        max_iterations=min(int(estimator.max_iter), sys.maxsize),
        tolerance=float(estimator.tol),
        initial_centres=init,
        mean=init.centre_on if init and callable(estimator.init) else None,
        log=print if estimator.verbose else None,
        **numbers,
    )
    if isinstance(rows, DaskRows):
        model = create(_core.find_device("cpu"))
        result = model.fit_remote(rows.remote(sample_weight, clusters))
    else:
        weights, labels = rows.weights(sample_weight), np.empty(rows.count, np.int32)
        model = create(rows.prepare_fit(clusters))
        result = model.fit(rows.array, weights, _interop.borrow(labels, "labels"))
    centres = centres_of(model, (clusters, rows.columns), rows.work).astype(rows.dtype, copy=False)
    estimator.inertia_ = result.inertia
    if rows.work != rows.dtype:  # The results must belong to the centres as they are stored.
        estimator.inertia_ = -rows.score(centres, sample_weight)
        if isinstance(rows, Rows):
            rows.model(centres).predict(rows.array, _interop.borrow(labels, "labels"))
    estimator.cluster_centers_ = centres
    estimator.labels_ = rows.predict(centres.copy()) if isinstance(rows, DaskRows) else labels
    estimator.n_iter_ = result.iterations
    # scikit-learn's own methods read these.
    estimator._tol = result.shift_threshold
    estimator._n_features_out = clusters
    estimator._n_threads = _openmp_effective_n_threads()
    return result.distinct_labels


class _Init:
    """Gives each start's centres from an `init` that is an array or a callable."""

    def __init__(self, estimator: Any, rows: Rows | DaskRows, random_state: Any) -> None:
        self._estimator, self._rows, self._random_state = estimator, rows, random_state
        self._given = None if callable(estimator.init) else self._checked(estimator.init)

    def centre_on(self, mean: Sequence[float]) -> None:
        """As in scikit-learn, a callable works in centred coordinates."""
        self._mean = np.array(mean, self._rows.dtype)
        self._centred = self._rows.minus(self._mean)

    def __call__(self) -> NDArray[np.float64]:
        if self._given is not None:
            return self._given
        init, clusters = self._estimator.init, self._estimator.n_clusters
        centres = init(self._centred, clusters, random_state=self._random_state)
        return self._checked(centres) + self._mean.astype(np.float64)

    def _checked(self, centres: Any) -> NDArray[np.float64]:
        centres = centres_array(centres, "init", self._rows.dtype)
        self._estimator._validate_center_shape(np.empty((0, self._rows.columns)), centres)
        return np.array(centres, np.float64, order="C")


def _rows(estimator: Any, X: Any, *, reset: bool = False, clusters: int = 1) -> Rows | DaskRows:
    # Code written for scikit-learn's class expects NumPy's arrays for host tensors and Dask's.
    ours = isinstance(estimator, KMeans)
    if ours and can_stay_on_workers(X):
        return DaskRows(X, estimator, reset=reset, clusters=clusters)
    rows = Rows(X, estimator, reset=reset, clusters=clusters)
    if ours and is_tensor(X):
        rows.like = X
    return rows


def _fitted(estimator: Any, X: Any) -> tuple[Rows | DaskRows, NDArray[Any]]:
    """Users assign to `cluster_centers_`, so every call reads it anew."""
    check_is_fitted(estimator)
    return _rows(estimator, X), centres_array(estimator.cluster_centers_, "cluster_centers_")
