"""Which of PyTorch's devices a module starts on, and what happens to an input from another."""

import warnings

import torch
from torch import Tensor

from smalt._devices import device_was_chosen, resolve_device
from smalt._interop import xpu_device
from smalt.tcnn._operators import is_compiling


def xpu_count() -> int:
    return torch.xpu.device_count() if hasattr(torch, "xpu") else 0  # It came with PyTorch 2.3.


def starting_device() -> torch.device:
    if not device_was_chosen():
        return torch.device(
            "cuda" if torch.cuda.is_available() else "xpu" if xpu_count() else "cpu"
        )
    chosen = resolve_device()
    if chosen.name.startswith(("cpu", "cuda")):
        return torch.device(chosen.name)
    for index in range(xpu_count()):
        if xpu_device(index) == chosen:
            return torch.device("xpu", index)
    raise ValueError(
        f"the selected device is {chosen}; smalt.tcnn runs on cpu, cuda or PyTorch's xpu devices"
    )


def moved(x: Tensor, device: torch.device) -> Tensor:
    """Moves a CPU input to the GPU, as tinycudann does, and refuses every other mismatch."""
    for each in (x.device, device):
        if each.type not in ("cpu", "cuda", "xpu", "smalt"):
            raise RuntimeError(
                f"smalt.tcnn cannot run on {each.type} tensors; "
                "move the module and its input to the CPU, or a CUDA, XPU or smalt device"
            )
    if not x.is_cpu:
        raise RuntimeError(
            f"the input is on {x.device} and the module on {device}; move one with .to()"
        )
    if not is_compiling():
        warnings.warn(f"the input is on the CPU, so it is copied to {device}", stacklevel=2)
    return x.to(device)
