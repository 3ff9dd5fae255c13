"""Check a device's tuned kernels against the portable ones, and print a report."""

import argparse
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryFile

from smalt import __version__, _core
from smalt._core import Device
from smalt._devices import resolve_device
from smalt._selftest import PATIENCE, Outcome

# Compute capabilities whose matrix units or shared memory lead to plans of their own.
_SMALLER_GPUS = {80: "A100", 86: "RTX 30 and 40", 75: "T4 and RTX 20"}
_WITHOUT_TORCH = ["smalt._selftest.networks", "smalt._selftest.clustering"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", metavar="D")
    parser.add_argument("--no-torch", action="store_true", help="leave out the PyTorch device")
    parser.add_argument(
        "--smaller-gpus",
        action="store_true",
        help="on an NVIDIA GPU, also check the plans that smaller ones get",
    )


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    smaller = _smaller_than(device) if arguments.smaller_gpus else []
    torch = None if arguments.no_torch else _usable_torch()
    print(f"Smalt {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"{device.name}: {device.description} ({device.architecture})")
    details = dict(_core.device_details(device)) | {"PyTorch": torch or "not checked"}
    print(*(f"{key}: {value}" for key, value in details.items()), sep="\n")
    print(f"\n{'':<32}{'error':>8}{'tuned':>12}{'portable':>12}  kernels", flush=True)

    failures = 0
    for modules in [_WITHOUT_TORCH] + [["smalt._selftest.tensors"]] * bool(torch):
        for outcome in _outcomes(device, modules):
            print(_row(outcome), flush=True)
            failures += bool(outcome.problem)

    def imitate(capability: int) -> list[Outcome]:
        return list(_outcomes(device, _WITHOUT_TORCH, SMALT_CUDA_CAPABILITY=str(capability)))

    # These are not timed, so they may share the device.
    with ThreadPoolExecutor() as pool:
        for capability, outcomes in zip(smaller, pool.map(imitate, smaller), strict=True):
            failed = [outcome for outcome in outcomes if outcome.problem]
            passed = f"{len(outcomes) - len(failed)} of {len(outcomes)} passed"
            title = f"\nWith the plans of sm_{capability} ({_SMALLER_GPUS[capability]}): {passed}"
            print(title, *map(_row, failed), sep="\n")
            failures += len(failed)
    print(f"\n{failures} FAILED; please report all of this" if failures else "\nAll passed.")
    return int(failures > 0)


def _smaller_than(device: Device) -> list[int]:
    if not device.architecture.startswith("sm_"):
        raise ValueError(f"--smaller-gpus needs an NVIDIA GPU, but the device is {device.name}")
    own = int(device.architecture.removeprefix("sm_"))
    return [capability for capability in _SMALLER_GPUS if capability < own]


def _usable_torch() -> str | None:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    return version if tuple(map(int, version.split(".")[:2])) >= (2, 11) else None


def _outcomes(device: Device, modules: list[str], **variables: str) -> Iterator[Outcome]:
    """From a process of their own, which a kernel on untried hardware may well bring down or hang.

    Another then takes the cases that are left.
    """
    environment = os.environ | {"SMALT_DEVICE": device.name} | variables
    first = "all"
    while first:
        command = [sys.executable, "-m", "smalt._selftest", first, *modules]
        first = step = ""
        with (
            TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as process,
        ):
            try:
                for line in process.stdout or ():
                    if line.startswith("begin "):
                        _, first, step = line.rstrip().split(maxsplit=2)
                    elif line.startswith("{"):
                        first = step = ""
                        yield Outcome(**json.loads(line))
                status = process.wait()
            finally:
                process.kill()
            errors.seek(0)
            last_words = errors.read()[-2000:]
        if status == -signal.SIGALRM:
            yield Outcome(step or "exit", f"no result within {PATIENCE} seconds")
        elif status != 0 or step:
            ending = f"the process ended with status {status}\n{last_words}"
            yield Outcome(step or "start or exit", ending)


def _row(outcome: Outcome) -> str:
    if outcome.problem:
        return f"{outcome.name:<32}FAILED: {outcome.problem} {', '.join(outcome.variants)}".rstrip()
    times = (f"{1e3 * seconds:.2f} ms" for seconds in (outcome.seconds, outcome.portable_seconds))
    kernels = ", ".join(outcome.variants) or "none is tuned"
    return f"{outcome.name:<32}{outcome.error:>8.0e}{next(times):>12}{next(times):>12}  {kernels}"
