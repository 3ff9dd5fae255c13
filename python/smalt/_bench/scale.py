"""How time and memory grow with the rows, and whether anything outlives its object."""

import ctypes
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt import _core, settings
from smalt._bench import ROUNDS, Notes, Result, seconds_of
from smalt._bench.kmeans import mixture
from smalt._core import Device
from smalt._interop import borrow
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
_FEWEST_ROUNDS, _PATIENCE_SECONDS = 5, 20
_STEEPEST_TIME = 11  # In every round, which noise alone is unlikely to do.
_STEEPEST_MEMORY = 10 * 9 / 8  # The allocator rounds a block up by an eighth at most.
_CYCLES = 10_000
_SMALLEST_LEAK = 8  # Bytes a cycle. The heap hands out no block this small.


def scaling(device: Device, peers: bool, usual: int = 0) -> Iterator[Result]:
    """Each job on host arrays of ten times the usual rows, against the job on a tenth of them."""
    usual = usual or {"gpu": 4_000_000, "cpu": 400_000, "emulator": 4000}[device.kind]
    X = mixture(10 * usual, _COLUMNS)
    budget = max(X.nbytes // 40, 1 << 20)
    start = X[:_CLUSTERS]
    model = Model(2, 1, _CONFIG, device)
    samples = np.random.default_rng(0).random((10 * (usual // 4), 3), np.float32)
    x, y = samples[:, :2].copy(), samples[:, 2:].copy()
    jobs: dict[str, tuple[int, Callable[[slice], Any]]] = {
        "train": (len(x), lambda rows: float(model.train_step(x[rows], y[rows]))),
        "fit": (len(X), lambda rows: _fit(device, X[rows], start, _ITERATIONS)),
        "streamed": (len(X), lambda rows: _fit(device, X[rows], start, _ITERATIONS, budget)),
    }
    answers, too_steep = {}, []
    for task, (rows, job) in jobs.items():
        tenths = [slice(first, first + rows // 10) for first in range(0, rows, rows // 10)]
        small_peak, _ = _peak_bytes(device, partial(job, tenths[0]))
        peak, answers[task] = _peak_bytes(device, partial(job, slice(0, rows)))
        if task == "streamed" and (peak > budget or (answers[task] != answers["fit"]).any()):
            raise RuntimeError("the streamed fit passed its budget, or is not the fit in memory")
        seconds, ratios = _time_ratios(job, tenths)
        notes: Notes = {
            "time against a tenth of the rows": round(statistics.median(ratios), 1),
            "its range": f"{min(ratios):.1f} to {max(ratios):.1f} in {len(ratios)} rounds",
            "memory against a tenth": round(peak / small_peak, 1),
            "MiB": round(peak / 2**20, 1),
        }
        size = f"{rows:,} x {_COLUMNS}, {_CLUSTERS} clusters, {_ITERATIONS} iterations"
        size = f"{rows:,} rows" if task == "train" else size
        yield Result("scaling", task, size, seconds, notes=notes)
        if min(ratios) > _STEEPEST_TIME or peak / small_peak > _STEEPEST_MEMORY:
            too_steep.append(f"{task} ({notes})")
    if too_steep:
        raise RuntimeError(f"these grow faster than their rows: {', '.join(too_steep)}")


def _time_ratios(job: Callable[[slice], Any], tenths: list[slice]) -> tuple[float, list[float]]:
    """The median time on all the rows, and each round's over its mean time on a tenth.

    Every tenth is used, so both sizes do the same rows and take about as long. Half run before the
    whole and half after, so that a machine whose speed drifts favours neither.
    """
    deadline = time.perf_counter() + _PATIENCE_SECONDS
    times: list[float] = []
    ratios = []
    while len(times) < _FEWEST_ROUNDS or (len(times) < ROUNDS and time.perf_counter() < deadline):
        turns = [*tenths[:5], slice(0, tenths[-1].stop), *tenths[5:]]
        seconds = [seconds_of(partial(job, rows)) for rows in turns]
        times.append(seconds.pop(5))
        ratios.append(times[-1] / statistics.mean(seconds))
    return statistics.median(times), ratios


def _peak_bytes(device: Device, job: Callable[[], Any]) -> tuple[int, Any]:
    """The most device memory that a call adds, and its answer."""
    _core.reset_peak_memory(device)
    before = _core.memory_stats(device).in_use
    answer = job()
    return _core.memory_stats(device).peak_in_use - before, answer


def leaks(device: Device, peers: bool, cycles: int = _CYCLES) -> Iterator[Result]:
    """A cycle trains, copies and destroys a model, and fits whole and streamed rows."""
    X = np.random.default_rng(0).random((2000, 2), np.float32)

    def run(count: int) -> dict[str, int]:
        for _ in range(count):
            model = Model(2, 2, _SMALL_CONFIG, device)
            float(model.train_step(X[:64], X[:64]))
            _core.Model.from_bytes(model._native.to_bytes(), device)
            _fit(device, X, X[:2], 1)
            _fit(device, X, X[:2], 1, 80 << 10)
            del model
        return _resources(device)

    if device.kind == "cpu":
        # A thread's first tasks give it a heap and a scratchpad, and a cycle is too short to wait
        # for every thread to wake.
        many = np.tile(X, (16 * device.compute_units, 1))
        for _ in range(10):
            float(Model(2, 2, _SMALL_CONFIG, device).train_step(many, many))
            _fit(device, many, X[:2], 1)
    before = run(cycles // 10)  # Fills the caches.
    start = time.perf_counter()
    growth = {name: value - before[name] for name, value in run(cycles).items()}
    seconds = (time.perf_counter() - start) / cycles
    allowed = {"heap bytes": _SMALLEST_LEAK * cycles, "Python objects": cycles // 10}
    if any(value > allowed.get(name, 0) for name, value in growth.items()):
        raise RuntimeError(f"{cycles} cycles leaked: {growth}")
    notes: Notes = {f"more {name}": value for name, value in growth.items()}
    yield Result("leaks", "cycle", f"{cycles:,} cycles", seconds, notes=notes)


def _fit(
    device: Device, X: NDArray[Any], start: NDArray[Any], iterations: int, budget: int | None = None
) -> NDArray[np.int32]:
    """Through the core, so that scikit-learn need not be installed. Returns the labels."""
    model = _core.KMeans(
        device,
        clusters=len(start),
        max_iterations=iterations,
        tolerance=0,
        initial_centres=lambda: start.astype(np.float64),
    )
    labels = np.empty(len(X), np.int32)
    with settings.override(kmeans_memory=budget):
        done = model.fit(borrow(X, "X"), None, borrow(labels, "labels")).iterations
    if done != iterations:
        raise RuntimeError(f"a fit stopped after {done} of {iterations} iterations")
    return labels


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
