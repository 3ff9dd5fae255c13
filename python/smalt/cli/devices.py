"""List the devices, and say why any back end is missing."""

import argparse
import json
from typing import Any

from smalt import _core
from smalt._core import Device
from smalt._devices import devices, resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    found = [_describe(device) for device in devices()]
    missing = [{"backend": name, "reason": reason} for name, reason in _core.missing_backends()]
    try:
        automatic, problem = resolve_device().name, None
    except (ValueError, RuntimeError) as error:  # The list is what helps to mend SMALT_DEVICE.
        automatic, problem = None, error
    if arguments.json:
        print(json.dumps({"devices": found, "auto": automatic, "missing": missing}, indent=2))
    else:
        for device in found:
            print(
                f"{device['name']:<8}{_summary(device)}{' (auto)' * (device['name'] == automatic)}"
            )
            for key, value in device["details"].items():
                print(f"{'':<10}{key}: {value}")
        for backend in missing:
            print(f"{backend['backend']:<8}not available: {backend['reason']}")
    if problem:
        raise problem
    return 0


def _describe(device: Device) -> dict[str, Any]:
    fields = (
        "name", "kind", "description", "architecture", "compute_units", "memory_bytes",
        "scratchpad_bytes", "has_float64",
    )  # fmt: skip
    described = {field: getattr(device, field) for field in fields}
    return described | {"details": dict(_core.device_details(device))}


def _summary(device: dict[str, Any]) -> str:
    units = "threads" if device["name"] == "cpu" else "compute units"
    return (
        f"{device['description']} ({device['architecture']}), {device['compute_units']} {units}, "
        f"{device['memory_bytes'] / 2**30:.1f} GiB{'' if device['has_float64'] else ', no float64'}"
    )
