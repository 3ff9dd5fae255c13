"""How time and memory grow with the rows, and whether anything outlives its object."""

import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt import _core
from smalt._arrays import borrow
from smalt._bench import Result
from smalt._core import Device
from smalt._model import Model

_CONFIG = {
    "encoding": {"otype": "HashGrid", "n_levels": 8, "log2_hashmap_size": 12},
    "network": {"n_neurons": 64, "n_hidden_layers": 2},
}
_SMALL_CONFIG = {
    "encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 8},
    "network": {"n_neurons": 16, "n_hidden_layers": 1},
}
_COLUMNS, _CLUSTERS, _ITERATIONS = 32, 64, 10
_CYCLES = 10_000
_SMALLEST_LEAK = 8  # Bytes a cycle. The heap hands out no block this small.


def scaling(device: Device, peers: bool) -> Iterator[Result]:
    """Each job on host arrays of the usual rows, and of ten times as many."""
    usual = 4_000_000 if device.kind == "gpu" else 400_000
    X = np.random.default_rng(0).random((10 * usual, _COLUMNS), np.float32)
    budget = X.nbytes // 40
    model = Model(2, 1, _CONFIG, device)
    x, y = X[:, :2].copy(), X[:, 2:3].copy()
    jobs: dict[str, Callable[[int], Any]] = {
        "train": lambda rows: float(model.train_step(x[: rows // 4], y[: rows // 4])),
        "fit": lambda rows: _fit(device, X[:rows], _CLUSTERS, _ITERATIONS),
        "streamed": lambda rows: _fit(device, X[:rows], _CLUSTERS, _ITERATIONS, budget),
    }
    answers = {}
    for task, job in jobs.items():
        small_seconds, small_bytes, _ = _measure(device, partial(job, usual), 10)
        seconds, peak, answers[task] = _measure(device, partial(job, 10 * usual), 1)
        if task == "streamed" and (answers[task] != answers["fit"] or peak > budget):
            raise RuntimeError("the streamed fit passed its budget, or is not the fit in memory")
        notes: dict[str, float | int | str] = {
            "time against a tenth of the rows": round(seconds / small_seconds, 1),
            "memory against a tenth": round(peak / small_bytes, 1),
            "MiB": round(peak / 2**20, 1),
        }
        size = f"{10 * usual:,} x {_COLUMNS}, {_CLUSTERS} clusters, {_ITERATIONS} iterations"
        size = f"{10 * usual // 4:,} rows" if task == "train" else size
        yield Result("scaling", task, size, seconds, notes=notes)


def leaks(device: Device, peers: bool, cycles: int = _CYCLES) -> Iterator[Result]:
    """A cycle trains, copies and destroys a model, and fits whole and streamed rows."""
    X = np.random.default_rng(0).random((2000, 2), np.float32)

    def run(count: int) -> dict[str, int]:
        for _ in range(count):
            model = Model(2, 2, _SMALL_CONFIG, device)
            float(model.train_step(X[:64], X[:64]))
            _core.Model.from_bytes(model._native.to_bytes(), device)
            _fit(device, X, 2, 1)
            _fit(device, X, 2, 1, 80 << 10)
            del model
        return _resources(device)

    before = run(cycles // 10)  # Fills the caches.
    start = time.perf_counter()
    growth = {name: value - before[name] for name, value in run(cycles).items()}
    seconds = (time.perf_counter() - start) / cycles
    allowed = {"heap bytes": _SMALLEST_LEAK * cycles, "Python objects": cycles // 10}
    if any(value > allowed.get(name, 0) for name, value in growth.items()):
        raise RuntimeError(f"{cycles} cycles leaked: {growth}")
    notes: dict[str, float | int | str] = {f"more {name}": value for name, value in growth.items()}
    yield Result("leaks", "cycle", f"{cycles:,} cycles", seconds, notes=notes)


def _fit(
    device: Device, X: NDArray[Any], clusters: int, iterations: int, budget: int | None = None
) -> bytes:
    """Through the core, so that scikit-learn need not be installed. Returns the labels."""
    start = X[:clusters].astype(np.float64)
    model = _core.KMeans(
        device,
        clusters=clusters,
        max_iterations=iterations,
        tolerance=0,
        initial_centres=lambda: start,
    )
    labels = np.empty(len(X), np.int32)
    with memory_budget(budget):
        model.fit(borrow(X, "X"), None, borrow(labels, "labels"))
    return labels.tobytes()


@contextmanager
def memory_budget(budget: int | None) -> Iterator[None]:
    previous = os.environ.get("SMALT_KMEANS_MEMORY", "")
    os.environ["SMALT_KMEANS_MEMORY"] = str(budget or "")
    try:
        yield
    finally:
        os.environ["SMALT_KMEANS_MEMORY"] = previous


def _measure(device: Device, job: Callable[[], Any], calls: int) -> tuple[float, int, Any]:
    """A call's time in the best of three rounds, its peak of device memory, and its answer."""
    _core.reset_peak_memory(device)
    before, times = _core.memory_stats(device).in_use, []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            answer = job()
        times.append((time.perf_counter() - start) / calls)
    return min(times), _core.memory_stats(device).peak_in_use - before, answer


class _HeapStats(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)
    MAPPED, IN_USE = 4, 7


def _resources(device: Device) -> dict[str, int]:
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _HeapStats
    heap, memory = mallinfo().counts, _core.memory_stats(device)
    return {
        "device bytes": memory.in_use + memory.cached,
        "heap bytes": heap[_HeapStats.MAPPED] + heap[_HeapStats.IN_USE],
        "Python objects": sys.getallocatedblocks(),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


WORKLOADS = {"scaling": scaling, "leaks": leaks}
