"""Networks that a custom kernel calls, against the same work done by `model(x)`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from smalt._array import array, empty
from smalt._bench import Result, Workload, compile_seconds, count_text, median_seconds
from smalt._bench._problems import PROBLEMS, Problem
from smalt._bench.networks import exact_twin, random_batch, require_close
from smalt._core import Device
from smalt._graph import record
from smalt._kernel import Kernel, load_kernel
from smalt._model import Model

_STEPS = 64
_CHECKED_ROWS = 4096
_MLPS = ("mlp16", "mlp32", "mlp64", "mlp128")
_MODELS = (
    {name: PROBLEMS[name] for name in ("field", "image")}
    | {name: replace(PROBLEMS[name], inputs=3, outputs=4) for name in _MLPS}
    | {f"{name}-rows": PROBLEMS[name] for name in _MLPS}
)


@cache
def _kernel(name: str) -> Kernel:
    return load_kernel(Path(__file__).with_name("in_kernel.hpp"), name)


def time_evaluation(name: str, problem: Problem, device: Device) -> Result:
    """Both sides are recorded, so that neither waits for Python."""
    compiling, rows = compile_seconds(), problem.rows_on(device)
    model = Model(problem.inputs, problem.outputs, problem.config, device)
    exact, points = exact_twin(model, problem), random_batch(problem, rows, 0)[0]
    x, y = array(points, device=device), empty((rows, problem.outputs), device=device)
    within = record(lambda: _kernel("Evaluate")(model, x, y))
    tail = slice(-_CHECKED_ROWS, None)
    require_close("outputs", y[tail].numpy(), exact(points[tail]), model.precision)
    compiling = compile_seconds() - compiling
    alone = record(lambda: model(x, out=y))
    return Result(
        "in-kernel",
        name,
        f"{count_text(rows)} rows, {model.precision}",
        median_seconds(lambda _: within(), device.synchronize),
        compile_seconds=compiling,
        peers={"model(x)": median_seconds(lambda _: alone(), device.synchronize)},
    )


def in_kernel(device: Device, peers: bool) -> Iterator[Result]:
    for name, problem in _MODELS.items():
        yield time_evaluation(name, problem, device)


def sphere_tracer(device: Device, peers: bool) -> Iterator[Result]:
    """A ray for each pixel. The other side calls the model on all of them, at each step."""
    compiling, problem = compile_seconds(), replace(PROBLEMS["field"], outputs=1)
    side = {"gpu": 1024, "cpu": 64, "emulator": 4}[device.kind]
    model = Model(3, 1, problem.config, device)
    exact_twin(model, problem)
    pixels = np.add(np.indices((side, side, 1)).reshape(3, -1).T, [0.5, 0.5, 0]) / side
    start = array(np.ascontiguousarray(pixels), "float32", device)
    rays, learned = empty(start.shape, device=device), empty((side * side, 1), device=device)

    def in_one_kernel() -> None:
        rays.copy_from(start)
        _kernel("TraceRays")(model, rays, _STEPS)

    def step_by_step() -> None:
        rays.copy_from(start)
        for _ in range(_STEPS):
            _kernel("StepRays")(model(rays, out=learned), rays)

    whole, depths = record(in_one_kernel), rays.numpy()[:, 2]
    compiling = compile_seconds() - compiling
    stepped, expected = record(step_by_step), rays.numpy()[:, 2]
    hits, agreeing = np.mean(depths < 1), np.mean(abs(depths - expected) < 2e-3)
    if not (0.2 < hits < 0.6 and agreeing > 0.99):  # A grazing ray may go either way.
        raise RuntimeError(f"the tracer is wrong: {hits:.0%} of rays hit, and {agreeing:.1%} agree")
    yield Result(
        "sphere-tracer",
        "trace",
        f"{side} x {side} rays, up to {_STEPS} steps, {model.precision}",
        median_seconds(lambda _: whole(), device.synchronize),
        compile_seconds=compiling,
        peers={"a launch a step": median_seconds(lambda _: stepped(), device.synchronize)},
    )


WORKLOADS: dict[str, Workload] = {"in-kernel": in_kernel, "sphere-tracer": sphere_tracer}
