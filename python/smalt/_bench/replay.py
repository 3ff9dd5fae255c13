"""What a recorded step costs the host."""

import statistics
from collections.abc import Callable, Iterator

import numpy as np

from smalt._array import array
from smalt._bench import ROUNDS, Result, Workload, count_text, median_seconds, seconds_of
from smalt._bench._problems import PROBLEMS
from smalt._bench.networks import random_batch
from smalt._core import Device
from smalt._graph import record
from smalt._model import Model

_CALLS = 16  # Too few to fill a GPU's queue, which would make the host wait.


def _host_seconds(call: Callable[[], object], device: Device) -> float:
    def burst() -> float:
        device.synchronize()
        return seconds_of(lambda: [call() for _ in range(_CALLS)]) / _CALLS

    return statistics.median(burst() for _ in range(ROUNDS))


def _whole_seconds(call: Callable[[], object], device: Device) -> float:
    return median_seconds(lambda _: call(), device.synchronize)


def replay(device: Device, peers: bool) -> Iterator[Result]:
    """A training step and an inference. Only a GPU's calls return before their work is done."""
    problem, rows = PROBLEMS["image"], 16 if device.kind == "emulator" else 1 << 12
    x, y = (array(values, device=device) for values in random_batch(problem, rows, 0))
    recorded, called = (
        Model(problem.inputs, problem.outputs, problem.config, device, deterministic=True)
        for _ in range(2)
    )

    def step(model: Model = called) -> object:
        return model.train_step(x, y), model(x)

    graph = record(lambda: step(recorded))
    for call in (graph, graph, step, step, step, step):
        call()
    if not np.array_equal(recorded.params, called.params):
        raise RuntimeError("replays left other weights than the same calls did")
    size = f"{count_text(rows)} rows, {recorded.precision}"
    for task, measure in ("host", _host_seconds), ("step", _whole_seconds):
        peer = {"calls": measure(step, device)}
        yield Result("replay", task, size, measure(graph, device), peers=peer)


WORKLOADS: dict[str, Workload] = {"replay": replay}
