"""What a user waits for besides the kernels. Each of `PARTS` is a workload, and can run alone."""

import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from smalt import _core, settings
from smalt._bench import (
    ROUNDS,
    Notes,
    Result,
    Workload,
    compile_seconds,
    count_text,
    in_new_process,
    kmeans,
    median_seconds,
    median_within,
    networks,
    seconds_of,
)
from smalt._bench._problems import PROBLEMS, Problem
from smalt._core import Array, Device
from smalt._devices import use_device
from smalt._interop import borrow, to_device
from smalt._model import Model

_TIME_IMPORTS = """
from time import perf_counter
start = perf_counter()
import numpy
middle = perf_counter()
import smalt
print([perf_counter() - start, middle - start])
"""
_TINY = {"network": {"n_neurons": 16, "n_hidden_layers": 1}, "optimizer": {"otype": "SGD"}}
_CALLS_A_BURST = 64  # Too few to fill a GPU's queue, which would make the host wait.


def _import(_device: Device, _peers: bool) -> Iterator[Result]:
    """From bytecode, as after `pip install`. The first run, which is not counted, writes it."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        times = [in_new_process("-c", _TIME_IMPORTS, **variables) for _ in range(6)]
    whole, numpy = np.median(times[1:], axis=0)
    notes: Notes = {"ms of it for NumPy": round(float(numpy) * 1e3, 1)}
    yield Result("waits", "import", "import smalt", float(whole), notes=notes)


def _first_calls(device: Device, _peers: bool) -> Iterator[Result]:
    """From the constructor to the first outputs, on host arrays, with empty compile caches."""
    for name in ("mlp64", "mlp128", "image", "field", "oneblob"):
        with tempfile.TemporaryDirectory() as empty:
            # NVIDIA's compiler and driver have a cache of their own.
            caches = {"SMALT_CACHE_DIR": f"{empty}/smalt", "CUDA_CACHE_PATH": f"{empty}/cuda"}
            found = in_new_process("-m", "smalt._bench._first_call", name, device.name, **caches)
        notes: Notes = {
            "s to the first loss": round(found["training"], 2),
            "s before, to start the device": round(found["starting"], 2),
            "kernels compiled": found["kernels"],
        }
        size = f"{name}, a step and an inference on {count_text(found['rows'])} rows"
        yield Result(
            "waits", "first call", size, found["seconds"], "", found["compiling"], notes=notes
        )


def _host_seconds(calls: list[Callable[[], object]], device: Device) -> list[float]:
    """How long each keeps the host, whether or not the device has finished. They take turns."""

    def burst(call: Callable[[], object]) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS_A_BURST):
            call()
        return (time.perf_counter() - start) / _CALLS_A_BURST

    turns = [[burst(call) for call in calls] for _ in range(5 * ROUNDS)]
    device.synchronize()
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _array_kinds(device: Device) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    """The libraries that have arrays on the device, and how each takes NumPy's."""
    if device.kind == "cpu":
        yield "NumPy", np.array
    if importlib.util.find_spec("torch"):
        import torch

        if device.kind == "cpu" or (device.name.startswith("cuda") and torch.cuda.is_available()):
            yield "PyTorch", partial(torch.tensor, device=device.name)
    if device.name.startswith("cuda") and importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(int(device.name.partition(":")[2])):
            yield "CuPy", cupy.array


def _calls(device: Device, _peers: bool) -> Iterator[Result]:
    """A tiny model's calls. Python's overhead is what they add to the same calls to the core."""
    host_x, host_y = np.random.default_rng(0).random((2, 16, 16), np.float32)
    own_x, own_y = to_device(host_x, device), to_device(host_y, device)
    own_out = Array.empty(device, host_y.shape, "float32")
    for library, convert in _array_kinds(device):
        model = Model(16, 16, _TINY, device)
        native, x, y, out = model._native, convert(host_x), convert(host_y), convert(host_y)
        outputs = np.array(model(x).tolist())
        networks.require_close("outputs", outputs, model(host_x), model.precision)
        infer = partial(native.inference, own_x, own_out)
        tasks: dict[str, list[Callable[[], object]]] = {
            "model(x)": [partial(model, x), infer],
            "model(x, out=out)": [partial(model, x, out=out), infer],
            "model.train_step(x, y)": [
                partial(model.train_step, x, y),
                partial(native.train_step, own_x, own_y),
            ],
        }
        for text, calls in tasks.items():
            seconds, core = _host_seconds(calls, device)
            notes: Notes = {"µs of it for Python": round((seconds - core) * 1e6, 1)}
            yield Result("waits", "host time", f"{text}, 16 x 16, {library}", seconds, notes=notes)


def _step_memory(device: Device, _peers: bool) -> Iterator[Result]:
    """The most device memory that a new model and its steps take, besides the caller's arrays."""
    problem = PROBLEMS["mlp64"]
    most = problem.rows_on(device)
    x, y = networks.random_batch(problem, most, 0)
    for rows in (most // 2, most):
        yield _measure_steps(problem, x[:rows], y[:rows], device)


def _measure_steps(problem: Problem, host_x: Any, host_y: Any, device: Device) -> Result:
    precision = Model(problem.inputs, problem.outputs, problem.config, device).precision
    x, y = networks.in_precision(host_x, precision, device), to_device(host_y, device)
    device.synchronize()
    _core.reset_peak_memory(device)
    before = _core.memory_stats(device).in_use
    model = Model(problem.inputs, problem.outputs, problem.config, device)
    first = float(model.train_step(x, y))
    seconds = median_seconds(lambda _: model.train_step(x, y), device.synchronize, rounds=3)
    if not float(model.train_step(x, y)) < first:
        raise RuntimeError("mlp64's loss did not fall")
    notes: Notes = {"peak KiB": (_core.memory_stats(device).peak_in_use - before) >> 10}
    size = f"mlp64, {count_text(len(host_x))} rows, {precision}"
    return Result("waits", "train", size, seconds, notes=notes)


def _whole_fits(device: Device, with_peers: bool) -> Iterator[Result]:
    """With every default: the checks, the upload, k-means++, and iterations until they settle."""
    import sklearn.cluster

    from smalt.sklearn import KMeans

    for name in ("table", "descriptors"):
        X, clusters = kmeans.SHAPES[name].problem_on(device)
        ours, compiled = KMeans(clusters, random_state=0), compile_seconds()
        with use_device(device):
            kmeans.checked_inertia(name, X, ours.fit(X))
            seconds = median_within(partial(seconds_of, partial(ours.fit, X)), patience=1)
        notes: Notes = {"iterations": ours.n_iter_}
        if device.kind == "gpu":
            notes["ms of it to upload"] = round(_upload_seconds(X, device) * 1e3, 1)
        peers = {}
        if with_peers:
            stock = sklearn.cluster.KMeans(clusters, random_state=0)
            peers["scikit-learn"] = median_within(partial(seconds_of, partial(stock.fit, X)))
            notes["scikit-learn's iterations"] = stock.n_iter_
            notes["its inertia over ours"] = round(float(stock.inertia_ / ours.inertia_), 4)
        size = f"{kmeans.describe(X, clusters)}, from host memory"
        compiled = compile_seconds() - compiled
        yield Result("waits", "whole fit", size, seconds, "", compiled, peers, notes=notes)


def _upload_seconds(X: Any, device: Device) -> float:
    host, copy = borrow(X, "X"), to_device(X, device)
    return median_seconds(lambda _: copy.copy_from(host), device.synchronize, rounds=1)


def streamed_pass(X: Any, clusters: int, budget: int, device: Device) -> Result:
    """An iteration on host rows, beside their upload and an iteration on rows already there.

    With perfect overlap, the first takes as long as the slower of the others.
    """
    from smalt.sklearn import KMeans

    def fit(rows: Any, iterations: int) -> Any:
        with use_device(device), settings.override(kmeans_memory=budget):
            return kmeans.estimator_fit(KMeans, rows, X[:clusters], iterations)

    resident = to_device(X, device)
    if not np.array_equal(fit(X, 2), fit(resident, 2)):
        raise RuntimeError("the streamed fit's centres are not those of rows on the device")
    seconds, computing = (kmeans.iteration_seconds(partial(fit, r), 12, 2) for r in (X, resident))
    copying = _upload_seconds(X, device)
    notes: Notes = {
        "ms to copy alone": round(copying * 1e3, 1),
        "ms to compute alone": round(computing * 1e3, 1),
        "share of the shorter that is hidden": round(
            (copying + computing - seconds) / min(copying, computing), 2
        ),
    }
    size = f"{kmeans.describe(X, clusters)}, within {budget >> 20} MiB"
    return Result("waits", "streamed", size, seconds, notes=notes)


def _streaming(device: Device, _peers: bool) -> Iterator[Result]:
    """The CPU copies nothing. With this many clusters, a GPU's work is comparable to the copy."""
    if device.kind == "gpu":
        X = kmeans.mixture(1 << 23, 32)
        yield streamed_pass(X, 4096, X.nbytes // 2, device)


PARTS: dict[str, Workload] = {
    "import": _import,
    "first calls": _first_calls,
    "calls": _calls,
    "step memory": _step_memory,
    "whole fits": kmeans.where_possible(_whole_fits),
    "streaming": kmeans.where_possible(_streaming),
}


def _waits(device: Device, peers: bool) -> Iterator[Result]:
    for part in PARTS.values():
        yield from part(device, peers)


WORKLOADS: dict[str, Workload] = {"waits": _waits}
