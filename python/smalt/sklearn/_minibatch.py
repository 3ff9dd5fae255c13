"""MiniBatchKMeans. `patch` lends its methods to scikit-learn's class, so `self` may be one.

Between calls the state lies in scikit-learn's own attributes, so either library's code can go on
from where the other's stopped.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import _fit_context
from sklearn.utils import check_random_state

from smalt import _core, _interop
from smalt.sklearn import _stock
from smalt.sklearn._estimator import (
    Estimator,
    adopt_centres,
    initial_centres,
    unchanged_on_failure,
)
from smalt.sklearn._inputs import Rows, to_host
from smalt.sklearn._progress import reporting
from smalt.sklearn._version import VERSION


class MiniBatchKMeans(Estimator, _stock.MiniBatchKMeans):  # type: ignore[misc]
    """K-means by small random batches, for rows that are very many or that arrive in a stream.

    The parameters, attributes, methods and random draws are those of the installed
    `sklearn.cluster.MiniBatchKMeans`. X may also be a PyTorch or CuPy array on a GPU.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "MiniBatchKMeans":
        """Computes the clustering. If that fails or is interrupted, the estimator is unchanged."""
        if _stock.takes_over("MiniBatchKMeans.fit", X, self):
            _stock.MINIBATCH_METHODS["fit"](self, to_host(X), y, to_host(sample_weight))
        else:
            with unchanged_on_failure(self), reporting(self, "step") as listeners:
                _fit(self, X, sample_weight, listeners)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "MiniBatchKMeans":
        """Takes one step, with X as its batch. If that fails, the estimator is unchanged."""
        if _stock.takes_over("MiniBatchKMeans.partial_fit", X, self):
            _stock.MINIBATCH_METHODS["partial_fit"](self, to_host(X), y, to_host(sample_weight))
        else:
            with unchanged_on_failure(self):
                partial_fit(self, X, sample_weight)
        return self


@_fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
def _fit(estimator: Any, X: Any, sample_weight: Any, listeners: dict[str, Any]) -> None:
    rows = _first_rows(estimator, X)
    if "log" in listeners:
        listeners = {"log": lambda line: print(_with_method(line, estimator.init))}
    call = _Call(estimator, rows, sample_weight, check_random_state(estimator.random_state))
    result = call.run(call.model(listeners), "fit")
    estimator.n_steps_ = result.steps
    estimator.n_iter_ = -(-result.steps * estimator._batch_size // rows.count)
    if not estimator.compute_labels:
        estimator.inertia_ = result.inertia


# By this name the decorator knows to check the parameters only at the first call.
@_fit_context(prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
def partial_fit(estimator: Any, X: Any, sample_weight: Any) -> None:
    if resumes := hasattr(estimator, "cluster_centers_"):
        rows = Rows(X, estimator)
        # The first batch has settled the types. The core checks the centres' size and values.
        centres = np.ascontiguousarray(to_host(estimator.cluster_centers_))
        rows.dtype = "float32" if centres.dtype == np.float32 else "float64"
        if centres.dtype != np.float32 or estimator._counts.dtype != np.float32:
            rows.work = "float64"
    else:
        rows = _first_rows(estimator, X)
    if not hasattr(estimator, "_random_state"):
        estimator._random_state = check_random_state(estimator.random_state)
    call = _Call(estimator, rows, sample_weight, estimator._random_state)
    model = call.model({"log": print} if estimator.verbose else {}, seeds=not resumes)
    if resumes:
        weights = estimator._counts.astype(np.float64)
        model.resume(centres, weights, estimator._n_since_last_reassign)
    call.run(model, "partial_fit")
    estimator.n_steps_ = getattr(estimator, "n_steps_", 0) + 1


def _first_rows(estimator: Any, X: Any) -> Rows:
    rows = Rows(X, estimator, reset=True, clusters=int(estimator.n_clusters))
    # It reads the number of rows, and takes their variance for a tolerance that is not used here.
    estimator._check_params_vs_input(np.broadcast_to(np.float32(0), (rows.count, 1)))
    return rows


def _with_method(line: str, init: Any) -> str:
    return f"{line} with method {init}" if line.startswith("Init ") else line


class _Call:
    """One call of the core, which continues a RandomState's stream of numbers."""

    def __init__(self, estimator: Any, rows: Rows, sample_weight: Any, random_state: Any) -> None:
        self._estimator, self._rows, self._random_state = estimator, rows, random_state
        self._sample_weight, self._weights = sample_weight, rows.weights(sample_weight)
        self._generator = np.empty(625, np.uint32)
        self._lend_generator()

    def model(self, listeners: dict[str, Any], *, seeds: bool = True) -> _core.MiniBatchKMeans:
        estimator, init = self._estimator, self._estimator.init
        given = None
        if seeds and not (isinstance(init, str) or callable(init)):
            given = _interop.borrow(initial_centres(estimator, init, self._rows), "init")
        patience = estimator.max_no_improvement
        return _core.MiniBatchKMeans(
            self._rows.device(int(estimator.n_clusters)),
            self._generator,
            clusters=int(estimator.n_clusters),
            random_seeding=isinstance(init, str) and init == "random",
            starts=_limited(estimator._n_init),
            batch_rows=int(estimator._batch_size),
            seeding_rows=int(estimator._init_size),
            max_epochs=_limited(estimator.max_iter),
            tolerance=float(estimator.tol),
            patience=None if patience is None else _limited(patience),
            reassignment_ratio=float(estimator.reassignment_ratio),
            draws_by_weight=VERSION >= (1, 9),
            float64=self._rows.work == "float64",
            given_centres=given,
            initial_centres=self._call_init if callable(init) else None,
            # Only NumPy knows how its sort breaks ties on this processor.
            rank=lambda weights: np.argsort(np.array(weights, self._rows.work)),
            **listeners,
        )

    def run(self, model: _core.MiniBatchKMeans, method: str) -> _core.MiniBatchFit:
        """Calls a method of the model, and gives the estimator the outcome."""
        estimator, rows = self._estimator, self._rows
        labels = np.empty(rows.count, np.int32) if estimator.compute_labels else None
        borrowed = None if labels is None else _interop.borrow(labels, "labels")
        result: _core.MiniBatchFit = getattr(model, method)(rows.array, self._weights, borrowed)
        self._return_generator()
        centres, weights, estimator._n_since_last_reassign = model.take_state()
        centres = centres.reshape(-1, rows.columns).astype(rows.dtype, copy=False)
        adopt_centres(estimator, centres)
        estimator._counts = weights.astype(rows.work)
        if labels is not None:
            estimator.labels_, estimator.inertia_ = labels, result.inertia
            if rows.work != rows.dtype:  # They must belong to the centres as they are stored.
                rows.label(centres, labels)
                estimator.inertia_ = -rows.score(centres, self._sample_weight)
        return result

    def _call_init(self, sample: Sequence[int]) -> NDArray[np.float64]:
        estimator, rows = self._estimator, self._rows
        self._return_generator()
        centres = estimator.init(
            rows.take(sample), estimator.n_clusters, random_state=self._random_state
        )
        self._lend_generator()
        return np.array(initial_centres(estimator, centres, rows), np.float64, order="C")

    def _lend_generator(self) -> None:
        self._state = self._random_state.get_state()
        self._generator[:-1], self._generator[-1] = self._state[1:3]

    def _return_generator(self) -> None:
        name, key, position, *gaussian = self._state
        if position != self._generator[-1] or (key != self._generator[:-1]).any():
            *key, position = self._generator.tolist()  # NumPy reads a list faster than an array.
            self._random_state.set_state((name, key, position, *gaussian))


def _limited(count: Any) -> int:
    return min(int(count), sys.maxsize)
