"""K-means as one function, for one problem or a batch. It needs NumPy alone."""

import math
import sys
from dataclasses import dataclass
from numbers import Real
from operator import index
from typing import Any, Literal

import numpy as np

from smalt import _core, _interop
from smalt._clustering import READ_AS_STORED, converted, device_for_host_rows, integer, metric_named
from smalt._core import Array, Device

_SEEDINGS = ("k-means++", "random")


@dataclass(frozen=True)
class Clustering:
    """What `kmeans` has found. Its arrays are of X's kind, on X's device.

    For a batch, each field has a leading axis with an entry for each problem.

    Attributes:
        centroids: (k, d), in float64 if X is float64 or a wide integer type, and else in float32.
        labels: (n,), int32: the index of each row's nearest centroid.
        inertia: The weighted sum of the rows' squared distances to their centroids.
        n_iter: How many iterations the best start took.
    """

    centroids: Any
    labels: Any
    inertia: Any
    n_iter: Any


def kmeans(
    X: Any,
    k: int,
    *,
    init: Any = "k-means++",
    n_init: int = 1,
    max_iter: int = 300,
    tol: float = 1e-4,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    sample_weight: Any = None,
    seed: int | None = None,
) -> Clustering:
    """Clusters the rows of X, with exact labels.

    Args:
        X: (n, d), or (batch, n, d) for many problems, each of which converges by itself. It may be
            any strided view, in NumPy, PyTorch, CuPy or another library that has DLPack.
        k: The number of clusters.
        init: "k-means++", "random", or the first centroids: (k, d), or (batch, k, d).
        n_init: The number of starts, of which the best is kept. Given centroids make one.
        max_iter: The most iterations of a start.
        tol: A start ends once its centroids' squared shift is at most this many times the columns'
            mean variance, or once no label changes.
        metric: "euclidean", or "cosine", which clusters the rows scaled to unit length.
        sample_weight: (n,), or (batch, n). A row of weight 0 gets a label and moves no centroid.
        seed: From 0 to 2**32 - 1, or None for one from `numpy.random`. Every problem uses the same,
            so `kmeans(X[i], k, seed=seed)` has the bits of problem i on the same device.
    """
    options: dict[str, Any] = {
        "clusters": _count(k, "k"),
        "starts": _count(n_init, "n_init"),
        "max_iterations": _count(max_iter, "max_iter"),
        "tolerance": _tolerance(tol),
        "seed": _seed(seed),
        "metric": metric_named(metric),
    }
    X = _stacked(X, 2, "X")
    rows = _interop.borrow(X, "X")
    if len(rows.shape) not in (2, 3):
        raise ValueError(f"X has shape {tuple(rows.shape)}; give (n, d), or (batch, n, d)")
    if rows.dtype not in READ_AS_STORED:
        rows = converted(X, "float64", "X")
    work = "float64" if rows.dtype == "float64" else "float32"
    *batch, n, d = rows.shape
    weights = centres = None
    if sample_weight is not None:
        weights = _for_problems(sample_weight, batch, (n,), work, "sample_weight")
    if not isinstance(init, str):
        centres = _for_problems(init, batch, (index(k), d), work, "init")
    elif init not in _SEEDINGS:
        raise ValueError(f"init is {init!r}; give 'k-means++', 'random' or an array of centroids")

    found = _core.fit_kmeans(
        rows.device or _device_for(rows, index(k), (weights, centres)),
        rows,
        weights,
        centres,
        random_seeding=centres is None and init == "random",
        **options,
    )

    fields = [((*batch, index(k), d), work), ((*batch, n), "int32")]
    if batch:
        has_float64 = rows.device is None or rows.device.has_float64
        fields += [((*batch,), "float64" if has_float64 else "float32"), ((*batch,), "int32")]
    arrays = [_interop.empty_of_kind(X, shape, dtype) for shape, dtype in fields]
    if batch != [0]:
        found.deliver(*(_interop.borrow(array, "a result") for array in arrays))
    results = [_interop.finish(X, array) for array in arrays]
    if not batch:
        results += [found.first_inertia, found.first_iterations]
    return Clustering(*results)


def _count(value: Any, name: str) -> int:
    if integer(value, name) < 1:
        raise ValueError(f"{name} is {value}; give 1 or more")
    return min(index(value), sys.maxsize)


def _tolerance(tol: Any) -> float:
    if not isinstance(tol, Real):
        raise TypeError(f"tol is {tol!r}; give a number")
    if not float(tol) >= 0:
        raise ValueError(f"tol is {tol}; give 0 or more")
    return float(tol)


def _seed(seed: Any) -> int:
    if seed is None:
        return int(np.random.randint(1 << 32, dtype=np.uint32))  # noqa: NPY002
    if not 0 <= integer(seed, "seed") < 1 << 32:
        raise ValueError(f"seed is {seed}; give one from 0 to 2**32 - 1, or None")
    return index(seed)


def _stacked(array: Any, dimensions: int, what: str) -> Any:
    """Joins a list that has an array of so many dimensions for each problem."""
    if getattr(array, "is_nested", False) or (
        isinstance(array, np.ndarray) and array.dtype == object and array.ndim
    ):
        array = list(array)
    if not isinstance(array, list | tuple) or not array:
        return array
    if len(_shape_of(array[0], f"problem 0: {what}")) != dimensions:
        return array
    shapes = [_shape_of(part, f"problem {at}: {what}") for at, part in enumerate(array)]
    for problem, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"problem {problem}: {what} has shape {shape}, but problem 0's has {shapes[0]}. "
                "A batch needs one shape: pad the shorter problems with rows of weight 0"
            )
    return (sys.modules["torch"] if _interop.is_tensor(array[0]) else np).stack(array)


def _shape_of(array: Any, what: str) -> tuple[int, ...]:
    return tuple(array.shape if hasattr(array, "shape") else _interop.borrow(array, what).shape)


def _for_problems(
    array: Any, batch: list[int], shape: tuple[int, ...], dtype: str, what: str
) -> Array:
    """An array that has `shape` for all the problems, or for each."""
    array = _stacked(array, len(shape), what)
    borrowed = _interop.borrow(array, what)
    given = tuple(borrowed.shape)
    if given in (shape, (*batch, *shape)):
        return borrowed if borrowed.dtype == dtype else converted(array, dtype, what)
    if not batch:
        raise ValueError(f"{what} has shape {given}; it must have {shape}")
    # The first problem that lacks its part.
    problem = min(given[0], *batch) if given[1:] == shape else 0
    raise ValueError(
        f"problem {problem}: {what} has shape {given}; give {(*batch, *shape)}, "
        f"or {shape} for all the problems"
    )


def _device_for(rows: Array, k: int, others: tuple[Array | None, ...]) -> Device:
    for array in others:
        if array is not None and array.device is not None:
            return array.device
    return device_for_host_rows(math.prod(rows.shape), k, rows.dtype == "float64")
