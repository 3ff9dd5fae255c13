"""KMeans: the time of a Lloyd iteration, of seeding, and of a whole small fit."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt import _interop
from smalt._bench import (
    PATIENCE_SECONDS,
    Notes,
    Result,
    Workload,
    _datasets,
    compile_seconds,
    count_text,
    median_seconds,
    median_within,
    seconds_of,
)
from smalt._bench._datasets import Floats
from smalt._core import Device
from smalt._devices import use_device
from smalt._profile import profile

# Runs so many iterations from the first rows, and returns the centres.
Fit = Callable[[int], Any]

_SHORT, _LONG = 2, 22
_CHECKED_ROWS = 1 << 15


@dataclass(frozen=True)
class Shape:
    columns: int
    on_gpu: tuple[int, int]  # The logarithm of the rows, and the clusters.
    on_cpu: tuple[int, int]
    flash_on_h100: tuple[float, float]  # Seconds an iteration, in float32 and in float16.

    def problem_on(self, device: Device) -> tuple[Floats, int]:
        """The rows, and the number of clusters."""
        logarithm, clusters = self.on_gpu if device.kind == "gpu" else self.on_cpu
        return mixture(1 << logarithm, self.columns), clusters


SHAPES = {
    "colours": Shape(3, (24, 64), (20, 64), (2.11e-3, 1.99e-3)),
    "table": Shape(14, (23, 127), (20, 127), (1.37e-3, 1.29e-3)),
    "descriptors": Shape(128, (20, 1024), (17, 1024), (1.57e-3, 0.94e-3)),
    "embeddings": Shape(768, (20, 4096), (16, 1024), (41.4e-3, 14.8e-3)),
}


def mixture(rows: int, columns: int) -> Floats:
    """The rows on which single iterations are timed."""
    return _datasets.mixture(rows, columns, centres=256)


def resident(array: NDArray[Any], device: Device) -> Any:
    return array if device.kind == "cpu" else _interop.to_device(array, device)


def describe(X: NDArray[Any], clusters: int) -> str:
    return f"{count_text(len(X))} x {X.shape[1]}, k = {clusters}"


def iteration_seconds(fit: Fit, long: int, patience: float = PATIENCE_SECONDS) -> float:
    def measure() -> float:
        return (seconds_of(lambda: fit(long)) - seconds_of(lambda: fit(_SHORT))) / (long - _SHORT)

    fit(1)
    return median_within(measure, patience)


def _nearest(X: Floats, centres: Any) -> tuple[NDArray[np.intp], float]:
    """Labels and inertia in float64."""
    wide = np.asarray(centres, np.float64)
    norms = (wide**2).sum(axis=1) / 2
    blocks = np.array_split(X, max(1, len(X) // 2048))
    labels = np.concatenate([(norms - block @ wide.T).argmin(axis=1) for block in blocks])
    return labels, float(((X - wide[labels]) ** 2).sum())


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    return array[:: max(1, len(array) // _CHECKED_ROWS)]


def checked_inertia(name: str, X: Floats, model: Any) -> float:
    """Of a sample of the rows, whose labels must be float64's."""
    labels, inertia = _nearest(_sample(X), model.cluster_centers_)
    if wrong := int((labels != _sample(model.labels_)).sum()):
        raise RuntimeError(f"{name}: {wrong} of {len(labels)} labels differ from float64's")
    return inertia


def estimator_fit(kind: Any, X: Any, init: Floats, iterations: int, weights: Any = None) -> Any:
    with warnings.catch_warnings():  # A short fit may leave a cluster empty.
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        model = kind(len(init), init=init, n_init=1, max_iter=iterations, tol=0)
        model.fit(X, sample_weight=weights)
    if model.n_iter_ != iterations:
        raise RuntimeError(f"it stopped after {model.n_iter_} of {iterations} iterations")
    return model.cluster_centers_


def _faiss_fit(X: Floats, init: Floats, iterations: int) -> Any:
    import faiss

    model = faiss.Kmeans(X.shape[1], len(init), niter=iterations, max_points_per_centroid=len(X))
    model.train(X, init_centroids=init)
    return model.centroids


def _flash_fit(X: Floats, init: Floats, device: Device) -> Fit:
    import torch
    from flash_kmeans import batch_kmeans_Euclid

    padding = (0, max(0, 16 - X.shape[1]))
    rows, start = (
        torch.nn.functional.pad(torch.from_numpy(array).to(device.name), padding)[None]
        for array in (X, init)
    )

    def fit(iterations: int) -> Any:
        _, centres, _ = batch_kmeans_Euclid(
            rows, len(init), max_iters=iterations, tol=0.0, init_centroids=start.clone()
        )
        return centres[0, :, : X.shape[1]].cpu().numpy()

    return fit


def _peers(X: Floats, init: Floats, device: Device) -> Iterator[tuple[str, Fit]]:
    from sklearn.cluster import KMeans

    # At a GPU's sizes, a CPU can need many minutes.
    if X.size * len(init) < 1 << 38:
        yield "scikit-learn", partial(estimator_fit, KMeans, X, init)
        if importlib.util.find_spec("faiss"):
            yield "faiss", partial(_faiss_fit, X, init)
        if importlib.util.find_spec("sklearnex"):
            intel = importlib.import_module("sklearnex.cluster").KMeans
            yield "scikit-learn-intelex", partial(estimator_fit, intel, X, init)
    if device.name.startswith("cuda") and importlib.util.find_spec("flash_kmeans"):
        yield "Flash-KMeans", _flash_fit(X, init, device)


def time_iteration(
    name: str,
    X: Floats,
    clusters: int,
    device: Device,
    *,
    weights: Floats | None = None,
    with_peers: bool = False,
    patience: float = PATIENCE_SECONDS,
) -> Result:
    """The peers know nothing of `weights`."""
    from smalt.sklearn import KMeans

    rows, init = resident(X, device), X[:clusters].copy()
    row_weights = None if weights is None else resident(weights, device)
    compiled = compile_seconds()
    with use_device(device):
        with profile() as report:
            model = KMeans(clusters, init=init, max_iter=_LONG + 1, tol=0)
            model.fit(rows, sample_weight=row_weights)
        inertia = checked_inertia(name, X, model)
        long = model.n_iter_ - 1  # Fewer than _LONG if it would converge by then.
        ours = partial(estimator_fit, KMeans, rows, init, weights=row_weights)
        seconds = iteration_seconds(ours, long, patience)

    peers: dict[str, float] = {}
    notes: Notes = {"wrong labels": f"0 of {len(_sample(X))} checked", "iterations": long}
    for peer, fit in _peers(X, init, device) if with_peers else ():
        centres: dict[int, Any] = {}
        try:
            elapsed = iteration_seconds(partial(_keeping, fit, centres), long)
        except RuntimeError as error:
            notes[peer] = f"not timed: {error}"
            continue
        ratio = _nearest(_sample(X), centres[long])[1] / inertia
        if abs(ratio - 1) < 0.01:
            peers[peer] = elapsed
        else:
            notes[peer] = f"not timed: its inertia is {ratio:.3f} times ours"
    size, variant = describe(X, clusters), report.kernels[0].variant
    compiled = compile_seconds() - compiled
    return Result(name, "iteration", size, seconds, variant, compiled, peers, notes=notes)


def _iteration(name: str, device: Device, with_peers: bool) -> Iterator[Result]:
    shape = SHAPES[name]
    result = time_iteration(name, *shape.problem_on(device), device, with_peers=with_peers)
    recorded = dict(zip(("Flash float32", "Flash float16"), shape.flash_on_h100, strict=True))
    yield replace(result, recorded=recorded if "H100" in device.description else {})


def _keeping(fit: Fit, centres: dict[int, Any], iterations: int) -> None:
    centres[iterations] = fit(iterations)


def _seeding(device: Device, with_peers: bool) -> Iterator[Result]:
    import sklearn.cluster

    from smalt.sklearn import kmeans_plusplus

    X, clusters = SHAPES["table"].problem_on(device)
    rows, size = resident(X, device), describe(X, clusters)
    compiled = compile_seconds()
    with use_device(device):
        seed = partial(kmeans_plusplus, rows, clusters, random_state=0)
        seeds, _ = seed()
        # A greedy choice must clearly beat rows taken as they come.
        sample = X[-_CHECKED_ROWS:]
        if _nearest(sample, seeds)[1] > 0.97 * _nearest(sample, X[:clusters])[1]:
            raise RuntimeError("seeding: the seeds are no better than random rows")
        seconds = median_within(lambda: seconds_of(seed))
    peers = {}
    if with_peers:
        stock = partial(sklearn.cluster.kmeans_plusplus, X, clusters, random_state=0)
        peers["scikit-learn"] = median_within(lambda: seconds_of(stock))
    yield Result("seeding", "k-means++", size, seconds, "", compile_seconds() - compiled, peers)


def _small_fit(device: Device, with_peers: bool) -> Iterator[Result]:
    """With "auto" such a fit stays on the CPU, so it is timed there whatever the device."""
    import sklearn.cluster

    from smalt.sklearn import KMeans

    X = mixture(1000, 4).astype(np.float64)
    ours, stock = KMeans(8, random_state=0), sklearn.cluster.KMeans(8, random_state=0)
    with use_device("cpu"):
        if (ours.fit_predict(X) != stock.fit_predict(X)).any():
            raise RuntimeError("small-fit: the labels differ from scikit-learn's")
        seconds = median_seconds(lambda _: ours.fit(X), lambda: None)
    peers = {}
    if with_peers:
        peers["scikit-learn"] = median_seconds(lambda _: stock.fit(X), lambda: None)
    yield Result("small-fit", "fit", "1000 x 4, k = 8, on the cpu", seconds, peers=peers)


def where_possible(workload: Workload) -> Workload:
    def run(device: Device, with_peers: bool) -> Iterator[Result]:
        if importlib.util.find_spec("sklearn") is None:
            raise RuntimeError(
                "the KMeans workloads need scikit-learn; run: pip install scikit-learn"
            )
        if device.kind == "emulator":
            warnings.warn("skipped a KMeans workload: it is too large to emulate", stacklevel=1)
        else:
            yield from workload(device, with_peers)

    return run


WORKLOADS: dict[str, Workload] = {
    **{name: where_possible(partial(_iteration, name)) for name in SHAPES},
    "seeding": where_possible(_seeding),
    "small-fit": where_possible(_small_fit),
}
