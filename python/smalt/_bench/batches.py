"""Batches of k-means problems, each timed as one whole call."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt import _interop
from smalt._bench import (
    Notes,
    Result,
    Workload,
    compile_seconds,
    count_text,
    median_within,
    seconds_of,
)
from smalt._bench._datasets import mixture, normal
from smalt._core import Array, Device
from smalt._devices import use_device
from smalt._kmeans import kmeans
from smalt._profile import profile

_CHECKED_PROBLEMS = 3
_CHECKED_ROWS = 4096


@dataclass(frozen=True)
class Batch:
    make: Callable[[int, int], NDArray[np.float32]]
    dtype: str
    columns: int
    iterations: int
    sizes: dict[str, tuple[int, int, int]]  # Problems, rows and clusters, by the kind of device.

    def problems_on(self, device: Device) -> tuple[NDArray[Any], int]:
        count, rows, clusters = self.sizes[device.kind]
        X = self.make(count * rows, self.columns).astype(self.dtype, copy=False)
        return X.reshape(count, rows, self.columns), clusters


def _sizes(*sizes: tuple[int, int, int]) -> dict[str, tuple[int, int, int]]:
    return dict(zip(("gpu", "cpu", "emulator"), sizes, strict=True))


BATCHES = {
    "tokens": Batch(
        mixture, "float16", 128, 10, _sizes((32, 75_600, 1000), (4, 8192, 128), (2, 24, 2))
    ),
    "subspaces": Batch(
        normal, "float32", 8, 25, _sizes((96, 65_536, 256), (8, 8192, 256), (2, 64, 4))
    ),
    "codebooks": Batch(
        normal, "float32", 1, 25, _sizes((512, 4096, 16), (128, 4096, 16), (4, 64, 4))
    ),
}


def _on_host(array: Any) -> NDArray[Any]:
    return _interop.to_numpy(array) if isinstance(array, Array) else array


def _nearest(X: NDArray[Any], centroids: NDArray[Any]) -> tuple[NDArray[np.intp], float]:
    """Labels and inertia of a sample of the problems and their rows, in float64."""
    rows, points = _sample(X).astype(np.float64), centroids[:_CHECKED_PROBLEMS].astype(np.float64)
    scores = (points**2).sum(axis=2)[:, None] / 2 - rows @ points.transpose(0, 2, 1)
    return scores.argmin(axis=2), float((rows**2).sum() + 2 * scores.min(axis=2).sum())


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    return array[:_CHECKED_PROBLEMS, :: max(1, array.shape[1] // _CHECKED_ROWS)]


def _flash(X: NDArray[Any], k: int, iterations: int, device: Device) -> Callable[[], Any]:
    import torch
    from flash_kmeans import batch_kmeans_Euclid

    padding = (0, max(0, 16 - X.shape[2]))
    rows = torch.nn.functional.pad(torch.from_numpy(X).to(device.name), padding)

    def fit() -> Any:
        start = rows[:, :k].contiguous()
        found = batch_kmeans_Euclid(rows, k, max_iters=iterations, tol=0.0, init_centroids=start)
        return found[1][:_CHECKED_PROBLEMS, :, : X.shape[2]].cpu().numpy()

    return fit


def _scikit_learn(X: NDArray[Any], k: int, iterations: int) -> Any:
    from sklearn.cluster import KMeans

    model = partial(KMeans, k, n_init=1, max_iter=iterations, tol=0)
    return np.stack([model(init=rows[:k]).fit(rows).cluster_centers_ for rows in X])


def _faiss(X: NDArray[Any], k: int, iterations: int) -> Any:
    import faiss

    def fit(rows: NDArray[Any]) -> Any:
        model = faiss.Kmeans(
            X.shape[2],
            k,
            niter=iterations,
            min_points_per_centroid=1,
            max_points_per_centroid=len(rows),
        )
        model.train(rows, init_centroids=rows[:k])
        return model.centroids

    return np.stack([fit(rows) for rows in X])


def _peers(
    X: NDArray[Any], k: int, iterations: int, device: Device
) -> Iterator[tuple[str, Callable[[], Any]]]:
    if device.name.startswith("cuda") and importlib.util.find_spec("flash_kmeans"):
        yield "Flash-KMeans", _flash(X, k, iterations, device)
    for name, module, fit in (
        ("scikit-learn", "sklearn", _scikit_learn),
        ("faiss", "faiss", _faiss),
    ):
        if device.kind == "cpu" and importlib.util.find_spec(module):
            yield f"{name}, as a loop", partial(fit, X.astype(np.float32), k, iterations)


def _time_batch(name: str, device: Device, with_peers: bool) -> Iterator[Result]:
    batch = BATCHES[name]
    X, k = batch.problems_on(device)
    rows, init = (
        array if device.kind == "cpu" else _interop.to_device(array, device)
        for array in (X, X[:, :k].astype(np.float32))
    )
    ours = partial(kmeans, rows, k, init=init, max_iter=batch.iterations, tol=0)
    compiled = compile_seconds()
    with use_device(device):
        with profile() as report:
            fit = ours()
        seconds = median_within(partial(seconds_of, ours))
    compiled = compile_seconds() - compiled
    labels, inertia = _nearest(X, _on_host(fit.centroids))
    if wrong := int((labels != _sample(_on_host(fit.labels))).sum()):
        raise RuntimeError(f"{name}: {wrong} of {labels.size} labels differ from float64's")

    notes: Notes = {
        "wrong labels": f"0 of {labels.size} checked",
        "iterations": float(_on_host(fit.n_iter).mean()),
    }
    peers = {}
    for peer, other in _peers(X, k, batch.iterations, device) if with_peers else ():
        ratio = _nearest(X, other())[1] / inertia
        peers[peer] = median_within(partial(seconds_of, other))
        if abs(ratio - 1) > 0.01:
            notes[peer] = f"its inertia is {ratio:.3f} times ours"
    size = f"{len(X)} of {count_text(X.shape[1])} x {X.shape[2]}, k = {k}"
    variant = report.kernels[0].variant
    yield Result(name, "fit", size, seconds, variant, compiled, peers, notes=notes)


WORKLOADS: dict[str, Workload] = {name: partial(_time_batch, name) for name in BATCHES}
