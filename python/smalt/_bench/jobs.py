"""Whole steps through smalt.tcnn, beside torch.nn. On a GPU, the time that it is busy."""

import importlib.util
from collections.abc import Iterator
from functools import partial

from smalt._bench import Result, Workload
from smalt._core import Device

_NAMES = ("pinn", "neus", "float32", "wide256", "wide512", "big-grid", "ensemble")


def prepare_torch(device: Device) -> bool:
    """False without PyTorch, or on a device for which it has no tensors."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    if device.name == "cpu":
        torch.set_num_threads(device.compute_units)
        return True
    return device.name.startswith("cuda") and torch.cuda.is_available()


def _run(name: str, device: Device, peers: bool) -> Iterator[Result]:
    if not prepare_torch(device):
        return
    from smalt._bench._jobs import jobs_on, time_ensemble, time_job

    if name == "ensemble":
        yield time_ensemble(device, peers)
    for job in jobs_on(name, device):
        yield from time_job(name, job, device, peers)


WORKLOADS: dict[str, Workload] = {name: partial(_run, name) for name in _NAMES}
