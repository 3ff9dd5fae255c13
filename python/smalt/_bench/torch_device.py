"""Training steps of two real models on the PyTorch device, beside PyTorch's own."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from smalt._bench import Result, Workload
from smalt._core import Device

_SIZES = {"resnet50": ("batch 4", "batch 64"), "gpt2": ("2 x 128 tokens", "8 x 512 tokens")}
_LOSS_TOLERANCE = 0.02


def _train(name: str, place: str, device: Device, autocast: bool) -> dict[str, Any]:
    arguments = json.dumps([name, place, device.kind == "gpu", autocast])
    environment = os.environ | {"SMALT_DEVICE": device.name, "SMALT_STRICT": "1"}
    command = [sys.executable, "-m", "smalt._bench._models", arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{name} failed on {place}:\n{result.stderr[-3000:]}")
    return dict(json.loads(result.stdout.splitlines()[-1]))


def _run(name: str, device: Device, _peers: bool) -> Iterator[Result]:
    """Yields nothing without `transformers`, or where PyTorch has no device to check against."""
    native = device.name.partition(":")[0]
    if native not in ("cpu", "cuda") or not all(
        map(importlib.util.find_spec, ["torch", "transformers"])
    ):
        return
    for autocast in (False, True) if native == "cuda" else (False,):
        ours, theirs = (_train(name, place, device, autocast) for place in ("smalt", native))
        pairs = zip(ours["losses"], theirs["losses"], strict=True)
        if not all(abs(one / other - 1) < _LOSS_TOLERANCE for one, other in pairs):
            raise RuntimeError(f"{name}'s losses are {ours['losses']}, not {theirs['losses']}")
        precision = "bfloat16 autocast" if autocast else "float32"
        yield Result(
            name,
            "train",
            f"{_SIZES[name][device.kind == 'gpu']}, {precision}",
            ours["seconds"],
            compile_seconds=ours["compile_seconds"],
            peers={"PyTorch": theirs["seconds"]},
        )


WORKLOADS: dict[str, Workload] = {name: partial(_run, name) for name in _SIZES}
