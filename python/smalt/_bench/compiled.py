"""Models under torch.compile on the PyTorch device, beside PyTorch's own, eager and compiled."""

import importlib.util
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from smalt._bench import Result, Workload
from smalt._bench.torch_device import SOURCES, measure, require_same_losses
from smalt._core import Device

# `generate` compiles by itself when it has a static cache, and always records.
_MODES = {
    "gpt2": ("default",),
    "llama": ("default", "reduce-overhead"),
    "vit": ("default", "reduce-overhead"),
    "generate": ("reduce-overhead",),
}


def _measure_cold(name: str, place: str, device: Device, mode: str) -> Any:
    from smalt._torch_shim import cache_shim_in

    with tempfile.TemporaryDirectory(prefix="smalt-") as cache:
        cache_shim_in(cache)
        caches = dict.fromkeys(
            ("SMALT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cache
        )
        return measure(name, place, device, device.kind == "gpu", True, mode, **caches)


def _run(name: str, device: Device, peers: bool) -> Iterator[Result]:
    """Yields nothing without the model's package, or a device of PyTorch's to check against."""
    native = device.name.partition(":")[0]
    gpu = native == "cuda"
    has_packages = all(map(importlib.util.find_spec, ["torch", SOURCES[name]]))
    if not has_packages or not (gpu or (native == "cpu" and name != "generate")):
        return
    eager = {"PyTorch": measure(name, native, device, gpu)}
    if peers:
        eager["Smalt eager"] = measure(name, "smalt", device, gpu)
    for mode in _MODES[name] if gpu else ("default",):
        ours = _measure_cold(name, "smalt", device, mode)
        require_same_losses(name, ours["losses"], eager["PyTorch"]["losses"])
        inductor = {"Inductor": _measure_cold(name, native, device, mode)} if peers else {}
        step = "generate" if name == "generate" else "train"
        for task, key, others in (
            (step, "seconds", eager | inductor),
            ("first step, cold", "first_seconds", inductor),
        ):
            yield Result(
                f"{name}-compiled",
                task,
                f"{ours['size']}, {'bfloat16 autocast' if gpu else 'float32'}",
                ours[key],
                variant=mode,
                compile_seconds=ours["compile_seconds"],
                peers={peer: found[key] for peer, found in others.items()},
            )


WORKLOADS: dict[str, Workload] = {f"{name}-compiled": partial(_run, name) for name in _MODES}
