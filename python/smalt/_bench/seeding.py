"""Greedy k-means++ by itself, and a default fit, which begins with it."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from smalt._bench import (
    Notes,
    Result,
    Workload,
    _datasets,
    compile_seconds,
    median_within,
    seconds_of,
)
from smalt._bench._datasets import Floats
from smalt._bench.kmeans import checked_inertia, describe, resident, where_possible
from smalt._core import Device
from smalt._devices import use_device
from smalt._profile import profile

_CHECKED_ROWS = 1 << 13
# Of rows x columns x clusters. Beyond it scikit-learn needs minutes.
_MOST_PEER_WORK = 1 << 35


@dataclass(frozen=True)
class Job:
    make: Callable[[int, int], Floats]
    columns: int
    on_gpu: tuple[int, int]  # The rows and the clusters.
    on_cpu: tuple[int, int]

    def problem_on(self, device: Device) -> tuple[Floats, int]:
        rows, clusters = self.on_gpu if device.kind == "gpu" else self.on_cpu
        return self.make(rows, self.columns), clusters


JOBS = {
    "seeding-descriptors": Job(_datasets.mixture, 128, (1 << 20, 1024), (1 << 15, 512)),
    "seeding-text": Job(_datasets.text, 768, (1 << 20, 4096), (1 << 13, 512)),
}
DEFAULT_FIT = Job(_datasets.mixture, 384, (40_000, 1024), (40_000, 1024))


def potential(X: Floats, centres: Any) -> float:
    """The mean squared distance from some of the rows to their nearest centres, in float64."""
    rows, wide = X[-_CHECKED_ROWS:].astype(np.float64), np.asarray(centres, np.float64)
    scores = (wide**2).sum(axis=1) - 2 * rows @ wide.T
    return float((scores.min(axis=1) + (rows**2).sum(axis=1)).mean())


def _seeding(name: str, device: Device, with_peers: bool) -> Iterator[Result]:
    import sklearn.cluster

    from smalt.sklearn import kmeans_plusplus

    X, clusters = JOBS[name].problem_on(device)
    seed = partial(kmeans_plusplus, resident(X, device), clusters, random_state=0)
    compiled = compile_seconds()
    with use_device(device):
        with profile() as report:
            _, indices = seed()
        ours = potential(X, X[indices])
        against_random = ours / potential(X, X[:: len(X) // clusters][:clusters])
        if len(set(indices)) < clusters or against_random > 0.98:
            raise RuntimeError(f"{name}: the seeds are no better than random rows")
        seconds = median_within(lambda: seconds_of(seed))

    filters = [kernel for kernel in report.kernels if "Mark" in kernel.name]
    notes: Notes = {"potential against random rows": round(against_random, 3)}
    peers = {}
    if with_peers and X.size * clusters <= _MOST_PEER_WORK:
        found = []
        stock = partial(sklearn.cluster.kmeans_plusplus, X, clusters, random_state=0)
        peers["scikit-learn"] = median_within(lambda: seconds_of(lambda: found.append(stock()[0])))
        ratio = ours / potential(X, found[0])
        if abs(ratio - 1) > 0.02:
            raise RuntimeError(f"{name}: the potential is {ratio:.3f} times scikit-learn's")
        notes["potential against scikit-learn's"] = round(ratio, 3)
    size, variant = describe(X, clusters), filters[0].variant if filters else ""
    compiled = compile_seconds() - compiled
    yield Result(name, "k-means++", size, seconds, variant, compiled, peers, notes=notes)


def _default_fit(device: Device, with_peers: bool) -> Iterator[Result]:
    """Faiss seeds at random, so it does less work, and ends with more inertia."""
    from smalt.sklearn import KMeans

    iterations = 10
    X, clusters = DEFAULT_FIT.problem_on(device)
    model = KMeans(clusters, max_iter=iterations, random_state=0)
    fit, compiled = partial(model.fit, resident(X, device)), compile_seconds()
    with use_device(device):
        fit()
        checked_inertia("default-fit", X, model)
        seconds = median_within(lambda: seconds_of(fit))

    notes: Notes = {"iterations": model.n_iter_}
    peers = {}
    if with_peers and importlib.util.find_spec("faiss"):
        import faiss

        peer = faiss.Kmeans(X.shape[1], clusters, niter=iterations, min_points_per_centroid=1)
        peers["faiss"] = median_within(lambda: seconds_of(lambda: peer.train(X)))
        ratio = potential(X, model.cluster_centers_) / potential(X, peer.centroids)
        notes["inertia against faiss's"] = round(ratio, 3)
    size, compiled = describe(X, clusters), compile_seconds() - compiled
    yield Result("default-fit", "fit", size, seconds, "", compiled, peers, notes=notes)


WORKLOADS: dict[str, Workload] = {
    **{name: where_possible(partial(_seeding, name)) for name in JOBS},
    "default-fit": where_possible(_default_fit),
}
