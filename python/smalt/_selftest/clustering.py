"""KMeans and codebooks. Their labels must also be exact, as float64 on the host finds them."""

from functools import partial
from typing import Any

import numpy as np

from smalt._codebook import Codebook
from smalt._core import Device
from smalt._devices import use_device
from smalt._kmeans import kmeans
from smalt._selftest import Case

_ROWS = {"gpu": 131_075, "cpu": 8195, "emulator": 67}
_CHECKED_ROWS = 2048


def _rows(columns: int, clusters: int, device: Device) -> tuple[Any, int]:
    """With as many of the clusters as so many rows can fill."""
    x = np.random.default_rng(0).standard_normal((_ROWS[device.kind], columns), np.float32)
    return x, min(clusters, len(x) // 16)


def _require_nearest(x: Any, centres: Any, labels: Any) -> None:
    rows, centres = x[-_CHECKED_ROWS:].astype(np.float64), centres.astype(np.float64)
    # Each row's own squared length is left out, since it is the same for every centre.
    scores = np.square(centres).sum(1) - 2 * rows @ centres.T
    excess = scores[np.arange(len(rows)), labels[-_CHECKED_ROWS:]] - scores.min(1)
    if wrong := np.count_nonzero(
        ~(excess <= 2e-6 * np.square(rows - centres[scores.argmin(1)]).sum(1))
    ):
        raise RuntimeError(f"{wrong} of {len(rows)} labels are not those of the nearest centre")


def _iterate(columns: int, clusters: int, device: Device) -> list[Any]:
    x, k = _rows(columns, clusters, device)
    with use_device(device):
        fit = kmeans(x, k, init=x[:k], max_iter=2)
    _require_nearest(x, fit.centroids, fit.labels)
    return [fit.centroids, fit.inertia]


def _seed(device: Device) -> list[Any]:
    """Two exact methods may draw different rows, so only their quality is compared."""
    x, k = _rows(64, 256, device)
    with use_device(device):
        return [kmeans(x, k, max_iter=1, seed=0).inertia]


def _batch(device: Device) -> list[Any]:
    x, k = _rows(32, 64, device)
    problems = x[: len(x) // 4 * 4].reshape(4, -1, 32)
    with use_device(device):
        fit = kmeans(problems, k, init=problems[:, :k], max_iter=2)
    _require_nearest(problems[-1], fit.centroids[-1], fit.labels[-1])
    return [fit.centroids, fit.inertia]


def _search(nearest: int, device: Device) -> list[Any]:
    x, k = _rows(96, 1024, device)
    with use_device(device):
        distances, indices = Codebook(x[:k]).search(x[k:], nearest)
    _require_nearest(x[k:], x[:k], indices[:, 0])
    return [distances]


# A row that is as near to two centres may take either, which moves them a little.
CASES = [
    *(
        Case(f"KMeans, {columns} columns", partial(_iterate, columns, clusters), 1e-2)
        for columns, clusters in ((3, 16), (32, 256), (128, 1024), (784, 64))
    ),
    Case("k-means++", _seed, 5e-2),
    Case("batch of KMeans", _batch, 1e-2),
    Case("codebook, nearest", partial(_search, 1), 1e-5),
    Case("codebook, 4 nearest", partial(_search, 4), 1e-5),
]
