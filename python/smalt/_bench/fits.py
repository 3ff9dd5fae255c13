"""KMeans: whole fits from the first rows, on data that is already on the device."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from smalt._bench import Notes, Result, Workload, compile_seconds, median_within, seconds_of
from smalt._bench._datasets import Floats, far_groups, mixture, one_hot, text
from smalt._bench.kmeans import describe, resident, where_possible
from smalt._core import Device
from smalt._devices import use_device
from smalt._profile import profile

_CHECKED_ROWS = 4096
_LABEL_TOLERANCE = 2e-6


@dataclass(frozen=True)
class Job:
    make: Callable[[int, int], Floats]
    columns: int
    iterations: int
    on_gpu: tuple[int, int]  # The rows, and the clusters.
    on_cpu: tuple[int, int]


JOBS = {
    "text": Job(text, 1024, 10, (1 << 20, 4096), (1 << 14, 256)),
    "few": Job(mixture, 256, 20, (1 << 22, 16), (1 << 16, 16)),
    "ivf": Job(mixture, 128, 10, (1 << 22, 16384), (1 << 15, 1024)),
    "one-hot": Job(one_hot, 512, 3, (100_000, 256), (1 << 14, 256)),
    "far-groups": Job(far_groups, 128, 10, (1 << 20, 1024), (1 << 15, 256)),
}


def _squares(X: Floats, centres: Any) -> Any:
    """Each row's squared distance to every centre, in float64."""
    rows, points = X.astype(np.float64), np.asarray(centres, np.float64)
    return (rows**2).sum(axis=1)[:, None] + (points**2).sum(axis=1) - 2 * rows @ points.T


def _fit(kind: Any, X: Any, init: Floats, iterations: int) -> Any:
    with warnings.catch_warnings():  # A short fit may leave a cluster empty.
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        return kind(len(init), init=init, n_init=1, max_iter=iterations, tol=0).fit(X)


def _flash(X: Floats, clusters: int, iterations: int, device: Device) -> Callable[[], Any]:
    """In float16, which is its quickest. Neither that conversion nor a download is timed."""
    import torch
    from flash_kmeans import batch_kmeans_Euclid

    rows = torch.from_numpy(X).half().to(device.name)[None]

    def fit() -> Any:
        start = rows[:, :clusters].clone()
        _, centres, _ = batch_kmeans_Euclid(
            rows, clusters, max_iters=iterations, tol=0.0, init_centroids=start
        )
        torch.cuda.synchronize(device.name)
        return centres[0]

    return fit


def _peers(
    X: Floats, clusters: int, iterations: int, device: Device
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each fit returns its centres."""
    from sklearn.cluster import KMeans

    if device.kind == "cpu":
        yield "scikit-learn", lambda: _fit(KMeans, X, X[:clusters], iterations).cluster_centers_
    if device.name.startswith("cuda") and importlib.util.find_spec("flash_kmeans"):
        yield "Flash-KMeans", _flash(X, clusters, iterations, device)


def _run(name: str, device: Device, with_peers: bool) -> Iterator[Result]:
    from smalt.sklearn import KMeans

    job = JOBS[name]
    rows, clusters = job.on_gpu if device.kind == "gpu" else job.on_cpu
    X = job.make(rows, job.columns)
    fit = partial(_fit, KMeans, resident(X, device), X[:clusters].copy(), job.iterations)
    compiled = compile_seconds()
    with use_device(device):
        with profile() as report:
            model = fit()
        compiled = compile_seconds() - compiled
        seconds = median_within(partial(seconds_of, fit))
    del fit

    sample = X[-_CHECKED_ROWS:]
    squares = _squares(sample, model.cluster_centers_)
    least = squares.min(axis=1)
    chosen = squares[np.arange(len(sample)), model.labels_[-_CHECKED_ROWS:]]
    if wrong := int((chosen - least > _LABEL_TOLERANCE * abs(least)).sum()):
        raise RuntimeError(f"{name}: {wrong} of {len(sample)} labels are not the nearest centre")

    peers = {}
    notes: Notes = {"wrong labels": f"0 of {len(sample)} checked", "iterations": model.n_iter_}
    for peer, other in _peers(X, clusters, job.iterations, device) if with_peers else ():
        centres = other()
        peers[peer] = median_within(partial(seconds_of, other))
        found = _squares(sample, centres.cpu() if hasattr(centres, "cpu") else centres)
        notes[f"inertia of {peer} over ours"] = round(found.min(axis=1).sum() / least.sum(), 3)
    size, variant = describe(X, clusters), report.kernels[0].variant
    yield Result(name, "fit", size, seconds, variant, compiled, peers, notes=notes)


WORKLOADS: dict[str, Workload] = {name: where_possible(partial(_run, name)) for name in JOBS}
