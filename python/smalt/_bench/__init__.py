"""The benchmarks. Each public module here lists its own in a `WORKLOADS` dictionary.

A workload checks its answer against a reference before it reports a time, and raises
RuntimeError if it is wrong.
"""

import importlib
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from smalt import _core
from smalt._core import Device

ROUNDS = 9
PATIENCE_SECONDS = 3.0
_SECONDS_A_ROUND = 0.02

# These are long, and run only when they are named.
ON_REQUEST = (
    *("convnext", "generate", "llama", "llama-lengths", "lstm", "mobilenet", "vit"),
    *("generate-compiled", "gpt2-compiled", "llama-compiled", "vit-compiled"),
    "leaks",
    "operators",
    "scaling",
    "sweep-kmeans",
    "sweep-networks",
    "sweep-shapes",
    "torch-layers",
    "waits",
)

Notes = dict[str, float | int | str]


@dataclass(frozen=True)
class Result:
    """One measured row."""

    workload: str
    task: str  # "train", "iteration"
    size: str  # "2^20 rows, float16"
    seconds: float
    variant: str = ""  # The kernels that ran.
    compile_seconds: float = 0.0
    peers: dict[str, float] = field(default_factory=dict)  # Seconds, measured in the same run.
    recorded: dict[str, float] = field(default_factory=dict)  # Seconds, on the same kind of GPU.
    notes: Notes = field(default_factory=dict)


# Takes the device, and whether to run the peers that are installed.
Workload = Callable[[Device, bool], Iterable[Result]]


def workloads() -> dict[str, Workload]:
    """Every workload, by name."""
    found: dict[str, Workload] = {}
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            found |= importlib.import_module(f"{__name__}.{module.name}").WORKLOADS
    return found


def median_seconds(
    call: Callable[[int], object], synchronize: Callable[[], object], rounds: int = ROUNDS
) -> float:
    """The time of one `call(i)`, after warming up: the median of rounds of calls back to back."""

    def round_of(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for index in range(calls):
            call(index)
        synchronize()
        return (time.perf_counter() - start) / calls

    round_of(1)
    calls = 4 * max(1, round(_SECONDS_A_ROUND / round_of(4) / 4))
    return statistics.median(round_of(calls) for _ in range(rounds))


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_within(measure: Callable[[], float], patience: float = PATIENCE_SECONDS) -> float:
    """Of up to nine measurements, none of which starts after `patience` seconds."""
    deadline = time.perf_counter() + patience
    times = [measure()]
    while len(times) < ROUNDS and time.perf_counter() < deadline:
        times.append(measure())
    return statistics.median(times)


def time_peer(name: str, measure: Callable[[], float], notes: Notes) -> dict[str, float]:
    """Its entry in `Result.peers`. If it fails, the row stands, with the error among its notes."""
    try:
        return {name: measure()}
    except Exception as error:
        notes[f"{name} failed"] = " ".join(f"{type(error).__name__}: {error}".split())
        return {}


def in_new_process(*arguments: str, **variables: str) -> Any:
    """Runs Python with more environment variables, and parses its last line as JSON."""
    command, environment = [sys.executable, *arguments], os.environ | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"python {' '.join(arguments)} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def compile_seconds() -> float:
    """How long this process has spent compiling kernels."""
    return _core.compile_stats().seconds


def count_text(count: int) -> str:
    return f"2^{count.bit_length() - 1}" if count.bit_count() == 1 else f"{count:,}"
