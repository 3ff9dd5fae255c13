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

from smalt._core import Codebook
from smalt.sklearn import _stock
from smalt.sklearn._dask import DaskRows
from smalt.sklearn._inputs import Rows, centres_array, is_dask, is_tensor, metric_of, to_host
from smalt.sklearn._predict import current_codebook

_PICKLE_FORMAT = 1


class Estimator(_stock.Base):  # type: ignore[misc]
    """Everything but the fit."""

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Computes the clustering, and returns each row's distance to every centre."""
        fitted = self.fit(X, sample_weight=sample_weight)
        if _stock.takes_over("KMeans.fit_transform", X, fitted):
            return fitted._transform(to_host(X))
        rows, centres = _rows_and_centres(fitted, X, None)
        return rows.transform(centres)

    def predict(self, X: Any) -> Any:
        """The index of each row's nearest centre."""
        codebook = _codebook_of(self)
        if _stock.takes_over("KMeans.predict", X, self, checked=codebook is not None):
            return _stock.METHODS["predict"](self, to_host(X))
        rows, centres = _rows_and_centres(self, X, codebook)
        return rows.predict(centres)

    def transform(self, X: Any) -> Any:
        """Each row's Euclidean distance to every centre."""
        codebook = _codebook_of(self)
        if _stock.takes_over("KMeans.transform", X, self, checked=codebook is not None):
            check_is_fitted(self)
            return self._transform(self._check_test_data(to_host(X)))
        rows, centres = _rows_and_centres(self, X, codebook)
        return rows.transform(centres)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the weighted sum of the rows' squared distances to their nearest centres."""
        codebook = _codebook_of(self)
        if _stock.takes_over("KMeans.score", X, self, checked=codebook is not None):
            return float(_stock.METHODS["score"](self, to_host(X), y, to_host(sample_weight)))
        rows, centres = _rows_and_centres(self, X, codebook)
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


def initial_centres(estimator: Any, centres: Any, rows: Rows | DaskRows) -> NDArray[Any]:
    """Checks what `init` is or has returned."""
    checked = centres_array(centres, "init", rows.dtype)
    estimator._validate_center_shape(np.empty((0, rows.columns)), checked)
    return checked


def adopt_centres(estimator: Any, centres: NDArray[Any]) -> None:
    estimator.cluster_centers_ = centres
    # scikit-learn's own methods read these.
    estimator._n_features_out = len(centres)
    if not hasattr(estimator, "_n_threads"):
        estimator._n_threads = _openmp_effective_n_threads()


def rows_for(estimator: Any, X: Any, *, reset: bool = False, clusters: int = 1) -> Rows | DaskRows:
    # Code written for scikit-learn's class expects NumPy's arrays for host tensors and Dask's.
    ours = isinstance(estimator, Estimator)
    if ours and is_dask(X):
        return DaskRows(X, estimator, reset=reset, clusters=clusters)
    rows = Rows(X, estimator, reset=reset, clusters=clusters)
    if ours and is_tensor(X):
        rows.like = X
    return rows


def _codebook_of(estimator: Any) -> Codebook | None:
    return current_codebook(getattr(estimator, "cluster_centers_", None), metric_of(estimator))


def _rows_and_centres(
    estimator: Any, X: Any, codebook: Codebook | None
) -> tuple[Rows | DaskRows, Any]:
    """Centres that are not prepared yet, or that go to Dask's workers, are an array."""
    if codebook is None:
        check_is_fitted(estimator)
    rows = rows_for(estimator, X)
    if codebook is not None and isinstance(rows, Rows):
        return rows, codebook
    return rows, centres_array(estimator.cluster_centers_, "cluster_centers_")
