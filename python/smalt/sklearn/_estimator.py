"""What the estimators share.

`patch` lends these methods to scikit-learn's classes, so `self` may be one of those.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
from sklearn.utils.validation import check_is_fitted

from smalt.sklearn import _stock
from smalt.sklearn._dask import DaskRows, can_stay_on_workers
from smalt.sklearn._inputs import Rows, centres_array, is_dask, is_tensor, to_host

_PICKLE_FORMAT = 1


class Estimator(_stock.Base):  # type: ignore[misc]
    """Everything but the fit."""

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Computes the clustering, and returns each row's distance to every centre."""
        fitted = self.fit(X, sample_weight=sample_weight)
        if _stock.takes_over("KMeans.fit_transform", X, fitted):
            return fitted._transform(to_host(X))
        rows, centres = _rows_and_centres(fitted, X)
        return rows.transform(centres)

    def predict(self, X: Any) -> Any:
        """The index of each row's nearest centre."""
        if _stock.takes_over("KMeans.predict", X, self):
            return _stock.METHODS["predict"](self, to_host(X))
        rows, centres = _rows_and_centres(self, X)
        return rows.predict(centres)

    def transform(self, X: Any) -> Any:
        """Each row's Euclidean distance to every centre."""
        if _stock.takes_over("KMeans.transform", X, self):
            check_is_fitted(self)
            return self._transform(self._check_test_data(to_host(X)))
        rows, centres = _rows_and_centres(self, X)
        return rows.transform(centres)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the weighted sum of the rows' squared distances to their nearest centres."""
        if _stock.takes_over("KMeans.score", X, self):
            return float(_stock.METHODS["score"](self, to_host(X), y, to_host(sample_weight)))
        rows, centres = _rows_and_centres(self, X)
        return rows.score(centres, sample_weight)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_smalt_format": _PICKLE_FORMAT}
        if is_dask(state.get("labels_")):
            del state["labels_"]  # Its graph holds all of X, or needs the cluster.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (found := state.pop("_smalt_format", _PICKLE_FORMAT)) > _PICKLE_FORMAT:
            raise ValueError(
                f"{type(self).__name__} was pickled in format {found}; upgrade Smalt to load it"
            )
        super().__setstate__(state)

    # skl2onnx looks for these two on a class that it does not know.
    def onnx_converter(self) -> Callable[..., None]:
        """For skl2onnx. The graph's outputs are those of `predict` and `transform`."""
        from smalt.sklearn._onnx import convert

        return convert

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """For skl2onnx."""
        from smalt.sklearn._onnx import declare_shapes

        return declare_shapes


@contextmanager
def unchanged_on_failure(estimator: Any) -> Iterator[None]:
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def initial_centres(estimator: Any, centres: Any, rows: Rows | DaskRows) -> NDArray[np.float64]:
    """Checks what `init` is or has returned."""
    centres = centres_array(centres, "init", rows.dtype)
    estimator._validate_center_shape(np.empty((0, rows.columns)), centres)
    return np.array(centres, np.float64, order="C")


def adopt_centres(estimator: Any, centres: NDArray[Any]) -> None:
    estimator.cluster_centers_ = centres
    # scikit-learn's own methods read these.
    estimator._n_features_out = len(centres)
    estimator._n_threads = _openmp_effective_n_threads()


def rows_for(estimator: Any, X: Any, *, reset: bool = False, clusters: int = 1) -> Rows | DaskRows:
    # Code written for scikit-learn's class expects NumPy's arrays for host tensors and Dask's.
    ours = isinstance(estimator, Estimator)
    if ours and can_stay_on_workers(X):
        return DaskRows(X, estimator, reset=reset, clusters=clusters)
    rows = Rows(X, estimator, reset=reset, clusters=clusters)
    if ours and is_tensor(X):
        rows.like = X
    return rows


def _rows_and_centres(estimator: Any, X: Any) -> tuple[Rows | DaskRows, NDArray[Any]]:
    """Users assign to `cluster_centers_`, so every call reads it anew."""
    check_is_fitted(estimator)
    return rows_for(estimator, X), centres_array(estimator.cluster_centers_, "cluster_centers_")
