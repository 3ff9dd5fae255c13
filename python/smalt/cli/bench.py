"""Time the benchmark workloads, beside the peers that are installed."""

import argparse
import dataclasses
import json
import os
import sys

from smalt import __version__
from smalt._bench import ON_REQUEST, Result, workloads
from smalt._devices import resolve_device

# These pin OpenBLAS to old kernels, which would flatter us.
_SLOW_THE_PEERS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"default: all but {', '.join(ON_REQUEST)}"
    )
    parser.add_argument("--device", default="auto", metavar="D")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--no-peers", action="store_true", help="time Smalt alone")


def run(arguments: argparse.Namespace) -> int:
    available = workloads()
    for name in arguments.workloads:
        if name not in available:
            raise ValueError(f"unknown workload {name!r}; choose from {', '.join(available)}")
    device = resolve_device(arguments.device)
    if not arguments.no_peers and any(name in os.environ for name in _SLOW_THE_PEERS):
        _restart_without(_SLOW_THE_PEERS, arguments)

    if not arguments.json:
        print(f"{device.name}: {device.description} ({device.architecture})")
    results = []
    for name in arguments.workloads or [name for name in available if name not in ON_REQUEST]:
        for result in available[name](device, not arguments.no_peers):
            results.append(dataclasses.asdict(result))
            if not arguments.json:
                print(_row(result), flush=True)
    if arguments.json:
        hardware = {
            key: getattr(device, key)
            for key in ("name", "description", "architecture", "compute_units")
        }
        print(json.dumps({"smalt": __version__, "device": hardware, "results": results}, indent=2))
    return 0


def _restart_without(variables: tuple[str, ...], arguments: argparse.Namespace) -> None:
    """OpenBLAS read its variables when NumPy was imported, so only a new process forgets them."""
    environment = {name: value for name, value in os.environ.items() if name not in variables}
    command = [sys.executable, "-m", "smalt", "bench", "--device", arguments.device]
    command += ["--json"] * arguments.json + arguments.workloads
    os.execve(sys.executable, command, environment)


def _duration(seconds: float) -> str:
    if seconds < 1e-2:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 10 else f"{seconds:.1f} s"


def _row(result: Result) -> str:
    peers = result.peers | {f"{name} (recorded)": time for name, time in result.recorded.items()}
    remarks = [result.size, result.variant]
    remarks += [f"{n} {_duration(t)}, {t / result.seconds:.2f}x" for n, t in peers.items()]
    remarks += [f"{name} {value}" for name, value in result.notes.items()]
    if result.compile_seconds:
        remarks.append(f"compiled in {result.compile_seconds:.1f} s")
    timing = f"{result.workload:<15}{result.task:<11}{_duration(result.seconds):>11}"
    return f"{timing}   {' | '.join(filter(None, remarks))}"
