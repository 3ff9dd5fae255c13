"""KMeans and SphericalKMeans. `patch` lends `fit` to scikit-learn's class, so `self` may be one."""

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

from smalt import _core, _interop
from smalt.sklearn import _stock
from smalt.sklearn._dask import DaskRows
from smalt.sklearn._estimator import (
    Estimator,
    adopt_centres,
    initial_centres,
    rows_for,
    unchanged_on_failure,
)
from smalt.sklearn._inputs import Rows, centres_of, to_host
from smalt.sklearn._progress import reporting


class KMeans(Estimator, _stock.KMeans):  # type: ignore[misc]
    """K-means clustering with exact labels, on a CPU or a GPU.

    The parameters, attributes and methods are those of `sklearn.cluster.KMeans`. X may also be a
    PyTorch or CuPy array on a GPU, which is used in place, or a Dask array or DataFrame, which
    stays on its workers. `smalt.use_device` or SMALT_DEVICE chooses the device for host arrays.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "KMeans":
        """Computes the clustering. If that fails or is interrupted, the estimator is unchanged."""
        if _stock.takes_over("KMeans.fit", X, self):
            _stock.METHODS["fit"](self, to_host(X), y, to_host(sample_weight))
        else:
            _fit_or_keep(self, X, sample_weight)
        return self


class SphericalKMeans(Estimator):
    """K-means by cosine similarity, for embeddings and other rows whose length means nothing.

    It is `KMeans` on the rows scaled to unit length, with centres of unit length. So `transform`
    gives sqrt(2 - 2 cos), and `inertia_` is the weighted sum of 2 - 2 cos. A row of zeros gets
    label 0 and has no other effect. The parameters are those of `KMeans`; X must be dense.
    """

    _metric = _core.Metric.cosine

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            n_clusters,
            init=init,
            n_init=n_init,
            max_iter=max_iter,
            tol=tol,
            verbose=verbose,
            random_state=random_state,
        )

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "SphericalKMeans":
        """Computes the clustering. If that fails or is interrupted, the estimator is unchanged."""
        _stock.refuse_sparse(X, self)
        _fit_or_keep(self, X, sample_weight)
        return self

    def _check_params_vs_input(self, X: Any) -> None:
        super()._check_params_vs_input(X, default_n_init=10)

    def _warn_mkl_vcomp(self, n_active_threads: int) -> None:
        """Abstract in the base class, which warns of a leak in a BLAS that Smalt does not use."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags


def _fit_or_keep(estimator: Any, X: Any, sample_weight: Any) -> None:
    with unchanged_on_failure(estimator), reporting(estimator, "iteration") as listeners:
        distinct = _fit(estimator, X, sample_weight, listeners)
    if distinct < estimator.n_clusters:
        warnings.warn(
            f"Number of distinct clusters ({distinct}) found smaller than n_clusters "
            f"({estimator.n_clusters}). Possibly due to duplicate points in X.",
            ConvergenceWarning,
            stacklevel=3,
        )


@_fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
def _fit(estimator: Any, X: Any, sample_weight: Any, listeners: dict[str, Any]) -> int:
    """Returns the number of distinct labels."""
    clusters = int(estimator.n_clusters)
    rows = rows_for(estimator, X, reset=True, clusters=clusters)
    # It reads the number of rows, and some releases make a slow pass for the tolerance.
    estimator._check_params_vs_input(np.zeros((min(rows.count, clusters), 1)))
    init, seed = estimator.init, estimator.random_state
    seeding: dict[str, Any] = {}
    if callable(init):
        own = _CallableInit(estimator, rows, check_random_state(seed))
        seeding |= {"initial_centres": own, "mean": own.centre_on}
    elif not isinstance(init, str):
        seeding["given_centres"] = _interop.borrow(initial_centres(estimator, init, rows), "init")
    elif isinstance(seed, Integral):  # The core draws the same numbers, and starts sooner.
        seeding["seed"] = int(seed)
    else:
        seeding["random"] = check_random_state(seed).random_sample
    create: Callable[[_core.Device], _core.KMeans] = partial(
        _core.KMeans,
        clusters=clusters,
        random_seeding=isinstance(init, str) and init == "random",
        starts=min(int(estimator._n_init), sys.maxsize),
        max_iterations=min(int(estimator.max_iter), sys.maxsize),
        tolerance=float(estimator.tol),
        metric=rows.metric,
        float64=rows.work == "float64",
        **listeners,
        **seeding,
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
            rows.label(centres, labels)
    adopt_centres(estimator, centres)
    estimator.labels_ = rows.predict(centres.copy()) if isinstance(rows, DaskRows) else labels
    estimator.n_iter_ = result.iterations
    estimator._tol = result.shift_threshold
    return result.distinct_labels


class _CallableInit:
    """Gives each start's centres from an `init` that is a function."""

    def __init__(self, estimator: Any, rows: Rows | DaskRows, random_state: Any) -> None:
        self._estimator, self._rows, self._random_state = estimator, rows, random_state

    def centre_on(self, mean: Sequence[float]) -> None:
        """As in scikit-learn, a callable works in centred coordinates, unless angles matter."""
        self._mean = np.array(mean, self._rows.dtype)
        if self._rows.metric == _core.Metric.cosine:
            self._mean[:] = 0
        self._centred = self._rows.minus(self._mean)

    def __call__(self) -> NDArray[np.float64]:
        init, clusters = self._estimator.init, self._estimator.n_clusters
        centres = init(self._centred, clusters, random_state=self._random_state)
        checked = initial_centres(self._estimator, centres, self._rows)
        return np.array(checked, np.float64, order="C") + self._mean.astype(np.float64)
