"""Forward and backward passes of two real models, through smalt.tcnn."""

import importlib.util
from collections.abc import Iterator
from functools import partial

from smalt._bench import Notes, Result, Workload, compile_seconds, time_peer
from smalt._core import Device

_TCNN_MICROSECONDS = {"nerfacto": 7489, "sdf": 7602}  # tiny-cuda-nn 2.0 on an H100 SXM.


def _run(name: str, device: Device, peers: bool) -> Iterator[Result]:
    """Yields nothing without PyTorch, or on a device for which it has no tensors."""
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    from smalt import tcnn
    from smalt._bench._fields import check_step, has_tinycudann, time_replay, time_step, tinycudann

    on_cuda = device.name.startswith("cuda") and torch.cuda.is_available()
    if not (on_cuda or device.name == "cpu"):
        return
    rays, compiling_before = 4096 if on_cuda else 256, compile_seconds()
    check_step(name, device.name)
    seconds, times = time_step(name, tcnn, rays, device.name), {}
    notes: Notes = {}
    if on_cuda:
        with torch.autograd.set_multithreading_enabled(False):
            notes["µs on one thread"] = round(time_step(name, tcnn, rays, device.name) * 1e6)
        notes["µs as a CUDA graph"] = round(time_replay(name, rays, device.name) * 1e6)
    if peers and has_tinycudann(device.name):
        times = time_peer(
            "tiny-cuda-nn", lambda: time_step(name, tinycudann(), rays, device.name), notes
        )
    recorded = {"tiny-cuda-nn": _TCNN_MICROSECONDS[name] * 1e-6}
    yield Result(
        name,
        "train",
        f"{rays} rays, float16",
        seconds,
        compile_seconds=compile_seconds() - compiling_before,
        peers=times,
        recorded=recorded if "H100" in device.description else {},
        notes=notes,
    )


WORKLOADS: dict[str, Workload] = {name: partial(_run, name) for name in _TCNN_MICROSECONDS}
