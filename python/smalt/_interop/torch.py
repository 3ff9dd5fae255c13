"""PyTorch's tensors, on the CPU and on CUDA, XPU and smalt devices."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from smalt import _core, _oneapi
from smalt._core import Array, Device
from smalt._interop.adapter import Adapter, cuda_device, dtype_name, is_subclass


class Torch(Adapter):
    def takes(self, kind: type) -> bool:
        return is_subclass(kind, "torch", "Tensor")

    def borrow(self, array: Any, what: str) -> Array:
        torch, on_host = sys.modules["torch"], array.is_cpu
        if array.layout is not torch.strided or not (on_host or is_reachable(array)):
            raise TypeError(
                f"{what} is a {array.layout} tensor on {array.device}; "
                "give a dense one on the CPU, or a CUDA, XPU or smalt device"
            )
        tensor = array.resolve_neg() if array.is_neg() else array
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise TypeError(
                f"{what} is a {type(tensor).__name__}, which has no memory of its own; "
                "give an ordinary tensor"
            )
        if on_host:
            device, stream = None, 0
        elif tensor.is_cuda:
            index = tensor.get_device()
            device, stream = cuda_device(index), torch._C._cuda_getCurrentRawStream(index)
        elif tensor.is_xpu:
            index = tensor.get_device()
            device, stream = xpu_device(index), torch._C._xpu_getCurrentRawStream(index)
        else:
            device = device_of_tensor(tensor)
            stream = torch.smalt.current_stream(tensor.device).stream_id
        return Array.from_pointer(
            address, dtype_name(tensor.dtype), tensor.shape, tensor.stride(), device, stream, tensor
        )

    def prepare_to_write(self, array: Any, borrowed: Array, what: str) -> None:
        torch = sys.modules["torch"]
        if array.is_neg():
            raise ValueError(f"{what} is a negated view; pass it.resolve_neg()")
        if array.grad_fn is not None and torch.is_grad_enabled():
            raise ValueError(
                f"{what} is written, but autograd would still take it for the result of "
                f"{array.grad_fn.name()}; pass it.detach(), or call under torch.no_grad()"
            )
        if not array.is_inference():  # So that a backward pass which saved it raises.
            torch.autograd.graph.increment_version(array)

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return like.new_empty(*shape, dtype=getattr(sys.modules["torch"], dtype))


class PlainTorch(Torch):
    """A faster way, through DLPack's C interface, for the classes that override nothing."""

    def takes(self, kind: type) -> bool:
        torch = sys.modules.get("torch")
        is_plain = torch is not None and kind in (torch.Tensor, torch.nn.Parameter)
        return is_plain and hasattr(kind, "__dlpack_c_exchange_api__")

    def borrow(self, array: Any, what: str) -> Array:
        return borrow_tensor(array, what)


# `borrow` for what is known to be a tensor. It usually runs no Python, which a small call notices.
borrow_tensor: Callable[[Any, str], Array] = partial(_core.borrow_tensor, Torch().borrow)


def is_tensor(value: object) -> bool:
    """Whether it is one of PyTorch's."""
    return is_subclass(type(value), "torch", "Tensor")


def is_reachable(tensor: Any) -> bool:
    """Whether Smalt can use the memory of a tensor's device."""
    return bool(tensor.is_cuda or tensor.is_cpu or tensor.is_xpu or tensor.device.type == "smalt")


def device_of_tensor(tensor: Any) -> Device:
    """For a tensor that `is_reachable`."""
    if tensor.is_cpu:
        return _core.find_device("cpu")
    if tensor.device.type == "smalt":
        device: Device = sys.modules["smalt.torch"].get_device_properties(tensor.device)
        return device
    return (cuda_device if tensor.is_cuda else xpu_device)(tensor.get_device())


@cache
def xpu_device(index: int) -> Device:
    """Smalt's device for PyTorch's `xpu:index`."""
    torch = sys.modules["torch"]
    release = _oneapi.torch_release(torch.version.xpu)
    torch.xpu.init()
    return _oneapi.device_of_queue(torch._C._xpu_getCurrentRawStream(index), "PyTorch", release)
