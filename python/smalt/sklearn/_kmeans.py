"""The estimator. `patch` lends its methods to scikit-learn's class, so `self` may be either."""

import sys
import warnings
from collections.abc import Callable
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
from smalt.sklearn._inputs import Rows, centres_array, is_on_device, is_tensor, to_host

_PICKLE_FORMAT = 1


class KMeans(_stock.KMeans):  # type: ignore[misc]
    """K-means clustering with exact labels, on a CPU or a GPU.

    The parameters, attributes and methods are those of `sklearn.cluster.KMeans`. X may also be a
    PyTorch or CuPy array on a GPU, which is used in place. `smalt.use_device` or SMALT_DEVICE
    chooses the device for other arrays.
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
        rows, model = _fitted(self, X)
        return _answer(self, X, rows, model.predict, [rows.count], "int32")

    def transform(self, X: Any) -> Any:
        """Each row's Euclidean distance to every centre."""
        return _transform(self, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the weighted sum of the rows' squared distances to their nearest centres."""
        if _stock.takes_over("KMeans.score", X):
            return float(_stock.METHODS["score"](self, X, y, sample_weight))
        rows, model = _fitted(self, X)
        return model.score(rows.array, rows.weights(sample_weight))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_smalt_format": _PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (found := state.pop("_smalt_format", _PICKLE_FORMAT)) > _PICKLE_FORMAT:
            raise ValueError(f"this KMeans was pickled in format {found}; upgrade Smalt to load it")
        super().__setstate__(state)


@_fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
def _fit(estimator: Any, X: Any, sample_weight: Any) -> int:
    """Returns the number of distinct labels."""
    rows = Rows(X, estimator, reset=True)
    # Some releases find the tolerance here, in a slow pass; the core finds it on the device.
    tolerance, estimator.tol = estimator.tol, 0
    estimator._check_params_vs_input(np.broadcast_to(0.0, rows.array.shape))
    estimator.tol = tolerance
    random_state = check_random_state(estimator.random_state)
    weights = rows.weights(sample_weight)

    clusters = int(estimator.n_clusters)
    device = rows.device(clusters)
    if device.kind == "cpu":
        rows.make_row_major()  # A fit reads single rows often enough to repay this.
    model = _core.KMeans(
        device,
        clusters=clusters,
        random_seeding=isinstance(estimator.init, str) and estimator.init == "random",
        starts=int(estimator._n_init),
        max_iterations=min(int(estimator.max_iter), sys.maxsize),
        tolerance=float(tolerance),
        initial_centres=_initial_centres(estimator, rows, random_state),
        random=random_state.random_sample,
        log=print if estimator.verbose else None,
    )
    labels = np.empty(rows.count, np.int32)
    result = model.fit(rows.array, weights, _arrays.borrow(labels, "labels"))
    estimator.cluster_centers_ = rows.centres_of(model, clusters)
    estimator.labels_ = labels
    estimator.inertia_ = result.inertia
    estimator.n_iter_ = result.iterations
    # scikit-learn's own methods read these.
    estimator._tol = result.shift_threshold
    estimator._n_features_out = clusters
    estimator._n_threads = _openmp_effective_n_threads()
    return result.distinct_labels


def _initial_centres(
    estimator: Any, rows: Rows, random_state: Any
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


def _fitted(estimator: Any, X: Any) -> tuple[Rows, _core.KMeans]:
    """Users assign to `cluster_centers_`, so every call reads it anew."""
    check_is_fitted(estimator)
    rows = Rows(X, estimator)
    centres = centres_array(estimator.cluster_centers_, "cluster_centers_")
    if centres.dtype == np.float64:
        rows.dtype = "float64"
    model = _core.KMeans(rows.device(len(centres)))
    model.set_centres(_arrays.borrow(centres, "cluster_centers_"))
    return rows, model


def _transform(estimator: Any, X: Any) -> Any:
    if _stock.takes_over("KMeans.transform", X):
        check_is_fitted(estimator)
        return estimator._transform(estimator._check_test_data(X))
    rows, model = _fitted(estimator, X)
    shape = [rows.count, len(estimator.cluster_centers_)]
    return _answer(estimator, X, rows, model.transform, shape, rows.dtype)


def _answer(
    estimator: Any,
    X: Any,
    rows: Rows,
    fill: Callable[[_core.Array, _core.Array], None],
    shape: list[int],
    dtype: str,
) -> Any:
    # Code written for scikit-learn's class expects NumPy's arrays in return for host tensors.
    like = X if is_on_device(X) or (is_tensor(X) and isinstance(estimator, KMeans)) else None
    result = _arrays.empty_of_kind(like, shape, dtype)
    fill(rows.array, _arrays.borrow(result, "the result"))
    return _arrays.finish(like, result)
