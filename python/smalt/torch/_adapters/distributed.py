"""torch.distributed: every group that has gloo or NCCL takes smalt tensors too.

The back end is in the shim's distributed.cpp. `Backend.register_backend` would not do to add it:
the default group would lose its CPU tensors, and a group that names gloo would not gain ours.
"""

import hashlib
import inspect
import os
import socket
import warnings
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from smalt.torch._adapters.patching import Function, around

# PyTorch calls the back end of a plain init_process_group() "undefined".
_OURS_TO_CHOOSE = {"undefined", "smalt", "smalt:smalt", "smalt:nccl"}


def adapt(c10d: ModuleType) -> None:
    dist.Backend.default_device_backend_map["smalt"] = "smalt"

    @around(c10d, "_new_process_group_helper")
    def create(original: Function, *arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        names = set(given["backend"].split(","))
        if "smalt:gloo" in names:
            given["backend"] = "gloo"
        elif names & _OURS_TO_CHOOSE:
            given["backend"] = "cpu:gloo,cuda:nccl" if _can_use_nccl() else "gloo"
        if given.get("device_id") is not None and given["device_id"].type == "smalt":
            given["device_id"] = None  # NCCL would take it for a CUDA device.
        group, store = original(**given)
        if type(group) is dist.ProcessGroup:
            _join(group)
        return group, store


def _can_use_nccl() -> bool:
    on_cuda = torch.get_device_module("smalt").get_device_properties(0).name.startswith("cuda")
    return on_cuda and dist.is_nccl_available() and torch.cuda.is_available()


def _join(group: dist.ProcessGroup) -> None:
    present = {group._get_backend(device).name() for device in group._device_types}
    if present - {"gloo", "nccl"} or torch.device("smalt") in group._device_types:
        return
    nccl = "nccl" in present and (
        "gloo" not in present or (_has_a_gpu_for_each_rank(group) and _can_use_nccl())
    )
    torch.ops.smalt_device.join_group(group.boxed(), nccl)


def _has_a_gpu_for_each_rank(group: dist.ProcessGroup) -> bool:
    """NCCL refuses ranks that share a GPU. All of them must come to the same answer."""
    seen = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}".encode()
    name = int.from_bytes(hashlib.sha256(seen).digest()[:7], "little")
    own = torch.tensor([name, torch.cuda.device_count()], device="cpu")
    rows = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([rows], [own]).wait()
    names, gpus = torch.stack(rows).T
    _, place, ranks = names.unique(return_inverse=True, return_counts=True)
    if (ranks[place] <= gpus).all():
        return True
    warnings.warn(
        "some processes of this group share a GPU, which NCCL does not allow, so smalt tensors go "
        "through the host by gloo; start at most one process for each GPU",
        RuntimeWarning,
        stacklevel=1,
    )
    return False
