"""Training steps and inference of smalt.Model, on arrays that are already on the device."""

import importlib.util
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt._bench import ROUNDS, Result, Workload, compile_seconds, count_text, median_seconds
from smalt._bench._problems import PROBLEMS, Problem
from smalt._core import Array, Device
from smalt._interop import to_device, to_numpy
from smalt._model import Model, Precision

Floats = NDArray[np.float32]

_BATCHES = 4
_CHECKED_ROWS = 8192
_TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def in_precision(values: Floats, dtype: str, device: Device) -> Array:
    if dtype != "bfloat16":
        return to_device(values.astype(dtype), device)
    return to_device((values.view(np.uint32) >> 16).astype(np.uint16), device).viewed_as(dtype)


def random_batch(problem: Problem, rows: int, seed: int) -> tuple[Floats, Floats]:
    """Inputs and targets."""
    random, shape = np.random.default_rng(seed), (rows, problem.inputs)
    if problem.is_plain:  # Multiples of 1/256 are the same in every precision.
        x = random.integers(256, size=shape, dtype=np.uint8) * np.float32(1 / 256)
    else:
        x = random.random(shape, np.float32)
    return x, random.random((rows, problem.outputs), np.float32)


def exact_twin(model: Model, problem: Problem) -> Model:
    """The model in float32 on the CPU. Initial grids would hide an error, so both are amplified."""
    exact = Model(problem.inputs, problem.outputs, problem.config, "cpu", "float32")
    exact.params = model.params = np.where(abs(p := model.params) <= 1e-4, p * 1e3, p)
    return exact


def require_close(what: str, actual: Any, expected: Any, precision: str) -> None:
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error < _TOLERANCE[precision]:
        raise RuntimeError(f"the benchmark got its {what} wrong: relative error {error:.2g}")


def _check(model: Model, problem: Problem, x: Array, y: Array, host: tuple[Floats, Floats]) -> None:
    """Compares with float32 on the CPU, and the whole batch's loss with its outputs."""
    exact, precision = exact_twin(model, problem), model.precision
    predicted = to_numpy(model(x))
    tail = host[0][-_CHECKED_ROWS:], host[1][-_CHECKED_ROWS:]
    require_close("outputs", predicted[-_CHECKED_ROWS:], exact(tail[0]), precision)
    require_close("gradient", model.gradients(*tail), exact.gradients(*tail), precision)
    errors = np.square(predicted - host[1])
    if problem.loss == "RelativeL2":
        errors /= np.square(predicted) + 0.01
    require_close("loss", float(model.train_step(x, y)), errors.mean(dtype=np.float64), precision)


def time_model(
    name: str, problem: Problem, rows: int, device: Device, rounds: int = ROUNDS
) -> Iterator[Result]:
    """Training, then inference, without peers."""
    compiling_before = compile_seconds()
    # The fastest type on such a CPU, for the peer too, but it must be asked for.
    precision: Precision = "bfloat16" if device.architecture in ("amx", "avx512bf16") else "auto"
    model = Model(problem.inputs, problem.outputs, problem.config, device, precision)
    dtype = model.precision if problem.is_plain else "float32"
    inputs, targets = [], []
    with ThreadPoolExecutor() as pool:
        for host in pool.map(partial(random_batch, problem, rows), range(_BATCHES)):
            inputs.append(in_precision(host[0], dtype, device))
            targets.append(to_device(host[1], device))
    out = Array.empty(device, targets[0].shape, dtype)
    _check(model, problem, inputs[-1], targets[-1], host)

    native = model._native  # A call to it costs what one from C++ does, to within 0.3 µs.
    tasks = {
        "train": lambda i: native.train_step(inputs[i % _BATCHES], targets[i % _BATCHES]),
        "infer": lambda i: native.inference(inputs[i % _BATCHES], out),
    }
    size = f"{count_text(rows)} rows, {model.precision}"
    for task, call in tasks.items():
        seconds = median_seconds(call, device.synchronize, rounds)
        if model.skipped_steps:
            raise RuntimeError(f"{name} skipped {model.skipped_steps} steps, so its time is void")
        compiling, compiling_before = compile_seconds() - compiling_before, compile_seconds()
        yield Result(name, task, size, seconds, compile_seconds=compiling)


def _run(name: str, device: Device, peers: bool) -> Iterator[Result]:
    problem = PROBLEMS[name]
    rows = problem.rows_on(device)
    results = time_model(name, problem, rows, device)
    for result, recorded in zip(results, problem.tcnn_microseconds, strict=True):
        yield replace(
            result,
            peers=_time_pytorch(problem, rows, result.task, device) if peers else {},
            recorded={"tiny-cuda-nn": recorded * 1e-6} if "H100" in device.description else {},
        )


def _time_pytorch(problem: Problem, rows: int, task: str, device: Device) -> dict[str, float]:
    if importlib.util.find_spec("torch") is None:
        return {}
    from smalt._bench._torch_peer import time_pytorch

    return time_pytorch(problem, rows, task, device)


WORKLOADS: dict[str, Workload] = {name: partial(_run, name) for name in PROBLEMS}
