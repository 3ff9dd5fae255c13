"""A process for `smalt selftest`, which prints a line of JSON for each outcome.

Its arguments are the number of the first case, or "all", and the modules that hold the cases.
SMALT_DEVICE names the device.
"""

import dataclasses
import importlib
import json
import signal
import sys

from smalt._devices import resolve_device
from smalt._selftest import PATIENCE, check, warm_up


def _begin(name: str, next_case: int) -> None:
    """Says where another process should go on if this step is the end of this one."""
    print("begin", next_case, name, flush=True)
    signal.alarm(PATIENCE)


if __name__ == "__main__":
    first, *modules = sys.argv[1:]
    cases = [case for name in modules for case in importlib.import_module(name).CASES]
    device = resolve_device()
    if first == "all":
        _begin("all cases at once", 0)
        warm_up(cases, device, lambda: signal.alarm(PATIENCE))
    for number in range(0 if first == "all" else int(first), len(cases)):
        _begin(cases[number].name, number + 1)
        print(json.dumps(dataclasses.asdict(check(cases[number], device))), flush=True)
