"""Runs small jobs with the tuned kernels and with the portable ones, and compares them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smalt._core import Device
from smalt._profile import profile
from smalt._settings import settings

# Seconds in which no case ends, after which a kernel or its compiler is taken to hang.
PATIENCE = 300


@dataclass(frozen=True)
class Case:
    """`run` makes the same inputs each time, and returns arrays. It raises if it sees a fault."""

    name: str
    run: Callable[[Device], Sequence[Any]]
    tolerance: float  # Of each array's error, relative to its norm.


@dataclass
class Outcome:
    """What a case showed."""

    name: str
    problem: str = ""  # Empty if it passed.
    error: float = 0.0
    seconds: float = 0.0  # Of all its kernels, by the device's clock.
    portable_seconds: float = 0.0
    variants: list[str] = field(default_factory=list)  # Of the tuned kernels that ran.


def warm_up(cases: Sequence[Case], device: Device, progress: Callable[[], object]) -> None:
    """Most of a first run is compiling, so all go side by side. `check` will show any fault."""
    for portable in (True, False):
        with settings.override(portable=portable), ThreadPoolExecutor(settings.num_threads) as pool:
            for case in cases:
                pool.submit(case.run, device).add_done_callback(lambda _: progress())


def check(case: Case, device: Device) -> Outcome:
    try:
        with settings.override(portable=True), profile() as portable:
            expected = case.run(device)
        with settings.override(portable=False), profile() as tuned:
            found = case.run(device)
    except Exception as fault:
        return Outcome(case.name, f"{type(fault).__name__}: {fault}")
    errors = [
        np.linalg.norm(np.subtract(ours, theirs, dtype=np.float64)) / np.linalg.norm(theirs)
        for ours, theirs in zip(found, expected, strict=True)
    ]
    error = float(np.max(errors))  # NaN if any is.
    return Outcome(
        case.name,
        ""
        if error <= case.tolerance
        else f"off by {error:.2g}, where {case.tolerance:g} is allowed",
        error,
        sum(kernel.seconds for kernel in tuned.kernels),
        sum(kernel.seconds for kernel in portable.kernels),
        sorted({kernel.variant for kernel in tuned.kernels} - {"portable"}),
    )
