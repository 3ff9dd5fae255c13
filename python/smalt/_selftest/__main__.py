"""A process for `smalt selftest`, which prints a line of JSON for each outcome.

Its arguments are the modules here whose cases it runs, and SMALT_DEVICE names the device.
"""

import dataclasses
import importlib
import json
import sys

from smalt._devices import resolve_device
from smalt._selftest import check

if __name__ == "__main__":
    modules = [importlib.import_module(f"smalt._selftest.{name}") for name in sys.argv[1:]]
    for outcome in check([case for module in modules for case in module.CASES], resolve_device()):
        print(json.dumps(dataclasses.asdict(outcome)), flush=True)
