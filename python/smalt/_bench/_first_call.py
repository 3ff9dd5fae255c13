"""Times a model's first training step and inference in a new process, and prints them as JSON."""

import json
import sys
import time

from smalt._bench import compile_seconds, networks
from smalt._bench._problems import PROBLEMS
from smalt._core import compile_stats
from smalt._devices import resolve_device
from smalt._interop import to_device
from smalt._model import Model

_CHECKED_ROWS = 1024


def first_call(name: str, device_name: str) -> dict[str, float]:
    start = time.perf_counter()
    device = resolve_device(device_name)
    problem = PROBLEMS[name]
    to_device(networks.random_batch(problem, 1, 0)[0], device)  # A GPU starts when it is used.
    starting = time.perf_counter() - start
    x, y = networks.random_batch(problem, min(problem.rows_on(device), 1 << 18), 0)

    start = time.perf_counter()
    model = Model(problem.inputs, problem.outputs, problem.config, device)
    float(model.train_step(x, y))
    training = time.perf_counter() - start
    model(x)
    found = {
        "seconds": time.perf_counter() - start,
        "starting": starting,
        "training": training,
        "compiling": compile_seconds(),
        "kernels": compile_stats().compilations,
        "rows": len(x),
    }
    if model.steps != 1:
        raise RuntimeError(f"{name} skipped its first step")
    expected = networks.exact_twin(model, problem)(x[:_CHECKED_ROWS])
    networks.require_close("outputs", model(x)[:_CHECKED_ROWS], expected, model.precision)
    return found


if __name__ == "__main__":
    print(json.dumps(first_call(*sys.argv[1:])))
