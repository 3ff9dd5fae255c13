"""Serving: `KMeans.predict` of a few rows, and a Codebook's searches from one row to a million."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from smalt import _interop
from smalt._bench import Result, Workload, _datasets, compile_seconds, median_seconds
from smalt._bench._datasets import Floats
from smalt._bench.kmeans import resident
from smalt._codebook import Codebook
from smalt._core import Device
from smalt._devices import use_device

_CHECKED_ROWS = 8
_PEER_SCORES = 1 << 28  # PyTorch holds all of a call's distances, so it gets the rows in parts.


@dataclass(frozen=True)
class Search:
    rows: tuple[int, int]  # On a GPU, and on a CPU.
    centres: int
    columns: int
    k: int


SERVE = Search((16, 16), 1024, 128, 1)
SEARCHES = (
    Search((1, 1), 65_536, 128, 100),
    Search((1, 1), 4096, 4096, 1),
    Search((1024, 64), 16_384, 768, 10),
    Search((1 << 20, 1 << 14), 1024, 128, 1),
    Search((1 << 20, 1 << 12), 1024, 128, 100),
    Search((1 << 20, 1 << 15), 16, 128, 4),
    Search((1 << 15, 1 << 9), 65_536, 2, 10),
)


class Case:
    """One search's data, where the device and its peers want it."""

    def __init__(self, search: Search, device: Device) -> None:
        rows, centres = search.rows[device.kind != "gpu"], search.centres
        self.device, self.k, columns = device, search.k, search.columns
        if device.kind == "emulator":
            rows, centres, columns, self.k = min(rows, 2), min(centres, 40), 2, min(self.k, 4)
        points = _datasets.mixture(rows + centres, columns)
        self.rows, self.centres = points[:rows], points[rows:]
        self.size = f"{rows:,} x {columns}, {self.k} of {centres:,}"
        has_torch = importlib.util.find_spec("torch") is not None
        self.on_cuda = device.name.startswith("cuda") and has_torch
        self.X = self._resident(self.rows)

    def _resident(self, array: Floats) -> Any:
        if self.on_cuda:
            return importlib.import_module("torch").from_numpy(array).to(self.device.name)
        return resident(array, self.device)

    def time(self, call: Callable[[], object], rounds: int = 5) -> float:
        return median_seconds(lambda _: call(), self.device.synchronize, rounds)

    def check(self, name: str, indices: Any) -> None:
        """Against float64, on a sample of the rows."""
        if self.device.kind != "cpu":
            indices = _interop.to_numpy(_interop.borrow(indices, "indices"))
        found = indices.reshape(len(self.rows), -1)
        wide = self.centres.astype(np.float64)
        for row in range(0, len(self.rows), max(1, len(self.rows) // _CHECKED_ROWS)):
            squares = ((wide - self.rows[row]) ** 2).sum(axis=1)
            if not np.array_equal(found[row], np.argsort(squares, kind="stable")[: self.k]):
                raise RuntimeError(f"{name}: row {row}'s centres differ from float64's")

    def peers(self) -> dict[str, float]:
        calls: dict[str, Callable[[Any], Callable[[], object]]] = {}
        if self.on_cuda or self.device.kind == "cpu":
            calls["torch"] = self._torch
        if self.device.kind == "cpu":
            calls |= {"faiss": self._faiss, "sklearn": self._sklearn}
        names = {"torch": "torch.cdist", "faiss": "faiss", "sklearn": "scikit-learn"}
        return {
            names[module]: self.time(make(importlib.import_module(module)), rounds=3)
            for module, make in calls.items()
            if importlib.util.find_spec(module)
        }

    def _torch(self, torch: Any) -> Callable[[], object]:
        centres = torch.as_tensor(self._resident(self.centres))
        parts = torch.as_tensor(self.X).split(_PEER_SCORES // len(centres))
        if self.k == 1:
            return lambda: [torch.cdist(part, centres).argmin(1) for part in parts]
        return lambda: [torch.cdist(part, centres).topk(self.k, largest=False) for part in parts]

    def _faiss(self, faiss: Any) -> Callable[[], object]:
        index = faiss.IndexFlatL2(self.centres.shape[1])
        index.add(self.centres)
        return lambda: index.search(self.rows, self.k)

    def _sklearn(self, _: Any) -> Callable[[], object]:
        if self.k == 1:
            model = fitted(importlib.import_module("sklearn.cluster").KMeans, self.centres)
            return lambda: model.predict(self.rows)
        neighbours = importlib.import_module("sklearn.neighbors").NearestNeighbors
        model = neighbours(n_neighbors=self.k, algorithm="brute").fit(self.centres)
        return lambda: model.kneighbors(self.rows)


def fitted(kind: Any, centres: Floats) -> Any:
    model = kind(1, max_iter=1).fit(centres[:2])
    model.n_clusters, model.cluster_centers_ = len(centres), centres
    return model


def _measure(
    name: str, task: str, case: Case, call: Callable[[], Any], peers: dict[str, float]
) -> Result:
    with use_device(case.device):
        before = compile_seconds()
        case.check(name, call())
        compiling = compile_seconds() - before
        return Result(name, task, case.size, case.time(call), "", compiling, peers)


def _search(name: str, case: Case, peers: dict[str, float]) -> Result:
    codebook = Codebook(case.centres)
    return _measure(name, "Codebook", case, lambda: codebook.search(case.X, case.k)[1], peers)


def serve(device: Device, with_peers: bool) -> Iterator[Result]:
    case = Case(SERVE, device)
    peers = case.peers() if with_peers else {}
    yield _search("serve", case, peers)
    if importlib.util.find_spec("sklearn"):
        with use_device(device):
            model = fitted(importlib.import_module("smalt.sklearn").KMeans, case.centres)
        yield _measure("serve", "predict", case, lambda: model.predict(case.X), peers)


def neighbours(device: Device, with_peers: bool) -> Iterator[Result]:
    for search in SEARCHES:
        case = Case(search, device)
        yield _search("neighbours", case, case.peers() if with_peers else {})


WORKLOADS: dict[str, Workload] = {"serve": serve, "neighbours": neighbours}
