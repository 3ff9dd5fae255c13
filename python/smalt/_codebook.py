"""Exact nearest neighbours among a fixed set of centroids."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from smalt import _core, _interop
from smalt._clustering import READ_AS_STORED, converted, device_for_host_rows, integer, metric_named
from smalt._core import Array

_PICKLE_VERSION = 1


class Codebook:
    """Centroids, prepared once, among which `search` finds each row's nearest.

    `centroids` is (count, d), from any array library and on any device. It is copied, so later
    changes to it have no effect. `metric` is "euclidean" or "cosine". A codebook can be pickled,
    and searched from several threads at once.
    """

    def __init__(
        self, centroids: Any, metric: Literal["euclidean", "cosine"] = "euclidean"
    ) -> None:
        self._core = _core.Codebook(_borrow_reals(centroids, "centroids"), metric_named(metric))
        self._centroids = self._core.centres()

    @property
    def centroids(self) -> NDArray[Any]:
        """As they were given, but widened to float32 at least, in a read-only NumPy array."""
        return self._centroids.view()

    @property
    def metric(self) -> str:
        """The name of the metric."""
        return self._core.metric.name

    def __len__(self) -> int:
        return len(self._centroids)

    def search(self, X: Any, k: int = 1) -> tuple[Any, Any]:
        """The distances and the indices of each row's `k` nearest centroids, nearest first.

        X is (n, d), and both results are (n, k), of X's kind and on its device. The indices are
        int64, and of equally near centroids the lowest comes first. The distances are Euclidean, or
        1 - cos; they are float64 if X or the centroids are, and else float32. A row that holds NaN
        or infinity gets NaN and -1.
        """
        count, columns = self._centroids.shape
        k = integer(k, "k")
        if not 1 <= k <= count:
            raise ValueError(f"k is {k}; it must be from 1 to the number of centroids, {count}")
        rows = _borrow_reals(X, "X")
        shape = rows.shape
        if len(shape) != 2 or shape[1] != columns:
            raise ValueError(f"X has shape {tuple(shape)}; it must be (rows, {columns})")
        is_float64 = self._core.is_float64 or rows.dtype == "float64"
        device = rows.device or device_for_host_rows(shape[0] * columns, count, is_float64)
        shape[1] = k
        distances = _interop.empty_of_kind(X, shape, "float64" if is_float64 else "float32")
        indices = _interop.empty_of_kind(X, shape, "int64")
        self._core.search(
            rows,
            _interop.borrow(distances, "distances"),
            _interop.borrow(indices, "indices"),
            device,
        )
        return _interop.finish(X, distances), _interop.finish(X, indices)

    def __repr__(self) -> str:
        count, columns = self._centroids.shape
        return f"<Codebook of {count} x {columns} {self._centroids.dtype}, {self.metric}>"

    def __getstate__(self) -> dict[str, Any]:
        """Plain Python values, which do not depend on NumPy's release."""
        centroids = self._centroids
        return {
            "version": _PICKLE_VERSION,
            "metric": self.metric,
            "dtype": centroids.dtype.str,
            "shape": centroids.shape,
            "values": centroids.tobytes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["version"]) > _PICKLE_VERSION:
            raise ValueError(f"this Codebook was pickled in format {version}; upgrade Smalt")
        centroids = np.frombuffer(state["values"], state["dtype"]).reshape(state["shape"])
        Codebook.__init__(self, centroids, state["metric"])


def _borrow_reals(array: Any, what: str) -> Array:
    borrowed = _interop.borrow(array, what)
    return borrowed if borrowed.dtype in READ_AS_STORED else converted(array, "float64", what)
