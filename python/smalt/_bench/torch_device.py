"""Real models on the PyTorch device, beside PyTorch's own: a step, and the wait for the first."""

import importlib.util
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from smalt._bench import Result, Workload, in_new_process
from smalt._core import Device

# The package that has each model.
SOURCES = {
    "resnet50": "transformers",
    "gpt2": "transformers",
    "vit": "timm",
    "mobilenet": "timm",
    "convnext": "timm",
    "llama": "transformers",
    "llama-lengths": "transformers",
    "generate": "transformers",
    "lstm": "torch",
}
_ALSO_IN_FLOAT32 = ("resnet50", "gpt2")
_LOSS_TOLERANCE = 0.02


def measure(
    name: str,
    place: str,
    device: Device,
    autocast: bool,
    whole: bool = True,
    mode: str | None = None,
    **variables: str,
) -> Any:
    arguments = json.dumps([name, place, device.kind == "gpu", autocast, whole, mode])
    variables |= {"SMALT_DEVICE": device.name, "SMALT_STRICT": "1"}
    return in_new_process("-m", "smalt._bench._models", arguments, **variables)


def require_same_losses(name: str, ours: list[float], theirs: list[float]) -> None:
    pairs = zip(ours, theirs[: len(ours)], strict=True)
    if not all(abs(one / other - 1) < _LOSS_TOLERANCE for one, other in pairs):
        raise RuntimeError(f"{name}'s losses are {ours}, not {theirs}")


def _run(name: str, device: Device, _peers: bool) -> Iterator[Result]:
    """Yields nothing without the model's package, or a device of PyTorch's to check against."""
    native = device.name.partition(":")[0]
    if native not in ("cpu", "cuda") or not all(
        map(importlib.util.find_spec, ["torch", SOURCES[name]])
    ):
        return
    from smalt._torch_shim import cache_shim_in

    gpu = native == "cuda"
    for autocast in (False, True) if gpu and name in _ALSO_IN_FLOAT32 else (gpu,):
        theirs = measure(name, native, device, autocast)
        with tempfile.TemporaryDirectory(prefix="smalt-") as cache:
            cache_shim_in(cache)  # Which is compiled on import, not in a step.
            # Only a GPU's kernels are compiled as they are needed.
            cold = gpu and measure(name, "smalt", device, autocast, False, SMALT_CACHE_DIR=cache)
            ours = measure(name, "smalt", device, autocast, SMALT_CACHE_DIR=cache)
        size = f"{ours['size']}, {'bfloat16 autocast' if autocast else 'float32'}"
        rows = [("generate" if name == "generate" else "train", ours, "seconds")]
        if cold:
            rows += [("first step, cold", cold, "first_seconds")]
            rows += [("first step, warm", ours, "first_seconds")]
        for task, found, key in rows:
            require_same_losses(name, found["losses"], theirs["losses"])
            yield Result(
                name,
                task,
                size,
                found[key],
                compile_seconds=found["compile_seconds"],
                peers={"PyTorch": theirs[key]},
            )


def _operators(device: Device, _peers: bool) -> Iterator[Result]:
    """Single operators beside PyTorch's, so only on the CPU. Tiny ones time the host's work."""
    if device.name != "cpu" or not importlib.util.find_spec("torch"):
        return
    for size in ("tiny", "large"):
        command = "-m", "smalt._bench._operator_costs", json.dumps([size == "large"])
        found = in_new_process(*command, SMALT_DEVICE=device.name, SMALT_STRICT="1")
        for name, (ours, theirs) in found.items():
            yield Result("torch-layers", name, size, ours, peers={"PyTorch": theirs})


WORKLOADS: dict[str, Workload] = {name: partial(_run, name) for name in SOURCES}
WORKLOADS["torch-layers"] = _operators
