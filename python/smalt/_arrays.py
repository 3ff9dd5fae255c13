"""Borrowing other libraries' arrays, and making results of the same kind.

No library is imported here: one that the caller has not loaded cannot have made the array.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalt import _core, _oneapi
from smalt._core import Array, Device

_DLPACK_HOST = (1, 3)  # Ordinary and pinned memory.
_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_LEGACY_DEFAULT_STREAM = 1
# What libraries raise for an argument, an array or a device that they cannot export.
_DECLINED = (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError)


def borrow(array: Any, what: str, *, write: bool = False) -> Array:
    """Describes `array` to the core, in place if its layout allows. `what` names it in errors.

    To `write`, it must say that it is writable and need no copy. Autograd is told of the write.
    """
    borrowed = _borrower(array.__class__)(array, what)
    if write:
        if is_tensor(array):
            _prepare_to_write(array, what)
        elif not borrowed.writable:
            raise ValueError(
                f"{what} is written, so it must be writable, aligned and not reversed; "
                "pass a copy in a library whose arrays can change, such as np.array(it)"
            )
    return borrowed


def empty_of_kind(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """An uninitialised array on `like`'s device, to `borrow`, fill and pass to `finish`."""
    borrower = _borrower(like.__class__)
    if borrower is _borrow_numpy:
        return np.empty(shape, dtype)
    if borrower is _borrow_plain_torch or borrower is _borrow_torch:
        return like.new_empty(*shape, dtype=getattr(sys.modules["torch"], dtype))
    if borrower is _borrow_cupy:
        return _empty_cupy(like, shape, dtype)
    if _is_usm(like):
        return like.__array_namespace__().empty(tuple(shape), dtype=dtype, device=like.device)
    if isinstance(like, Array) and like.device is not None:
        return Array.empty(like.device, shape, dtype)
    kind, index = _dlpack_device(like)
    if kind in _DLPACK_CUDA:
        return Array.empty(_cuda_device(index), shape, dtype)
    return np.empty(shape, dtype)


def finish(like: Any, result: Any) -> Any:
    """A filled array from `empty_of_kind`, as `like`'s library knows it."""
    if type(result) is type(like) or not hasattr(like, "__dlpack_device__"):
        return result
    if isinstance(result, Array):
        assert result.device is not None
        result.device.synchronize()  # The consumer's stream is unknown.
        if not hasattr(like, "__array_namespace__"):
            return to_numpy(result)
        result = result.to_dlpack(_DLPACK_CUDA[0], _dlpack_device(like)[1])
    if hasattr(like, "__array_namespace__") and not isinstance(like, np.ndarray):
        return like.__array_namespace__().from_dlpack(result)
    return result


def to_device(array: NDArray[Any], device: Device) -> Array:
    """A copy of a NumPy array in a device's own memory."""
    host = borrow(np.ascontiguousarray(array), "array")
    copy = Array.empty(device, host.shape, host.dtype)
    copy.copy_from(host)
    return copy


def to_numpy(array: Array) -> NDArray[Any]:
    """A copy of a row-major array that is on a device."""
    host = np.empty(array.shape, array.dtype)
    borrow(host, "array").copy_from(array)
    return host


def is_tensor(value: object) -> bool:
    """Whether it is one of PyTorch's."""
    return _is_subclass(type(value), "torch", "Tensor")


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
    return (_cuda_device if tensor.is_cuda else xpu_device)(tensor.get_device())


@cache
def xpu_device(index: int) -> Device:
    """Smalt's device for PyTorch's `xpu:index`."""
    torch = sys.modules["torch"]
    release = _oneapi.torch_release(torch.version.xpu)
    torch.xpu.init()
    return _oneapi.device_of_queue(torch._C._xpu_getCurrentRawStream(index), "PyTorch", release)


def _is_usm(array: Any) -> bool:
    return hasattr(array, "sycl_queue") and hasattr(array, "__sycl_usm_array_interface__")


def _is_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@cache
def _cuda_device(index: int) -> Device:
    return _core.find_device(f"cuda:{index}")


@lru_cache
def _borrower(kind: type) -> Callable[[Any, str], Array]:
    if _is_subclass(kind, "numpy.ma", "MaskedArray"):
        return _borrow_masked
    if issubclass(kind, np.ndarray):
        return _borrow_numpy
    if issubclass(kind, Array):
        return lambda array, _what: array
    if _is_subclass(kind, "torch", "Tensor"):
        torch = sys.modules["torch"]
        is_plain = kind in (torch.Tensor, torch.nn.Parameter)
        has_exchange = hasattr(kind, "__dlpack_c_exchange_api__")
        return _borrow_plain_torch if is_plain and has_exchange else _borrow_torch
    if _is_subclass(kind, "cupy", "ndarray"):
        return _borrow_cupy
    return _borrow_other


def _borrow_other(array: Any, what: str) -> Array:
    if _is_usm(array):
        return _borrow_usm(array)
    if (borrowed := _borrow_dlpack(array)) is not None:
        return borrowed
    try:
        converted = np.asanyarray(array).view()
    except ValueError as error:
        raise ValueError(f"{what} is not a rectangular array: {error}") from None
    converted.flags.writeable = False  # It may be a copy.
    return borrow(converted, what)


def _borrow_masked(array: Any, what: str) -> Array:
    if count := np.ma.count_masked(array):
        raise ValueError(
            f"{what} has {count} masked values, and Smalt would use what lies under the mask; "
            "drop those rows, or pass it.filled(value)"
        )
    return _borrow_numpy(array.data, what)


def _borrow_numpy(array: NDArray[Any], what: str) -> Array:
    dtype = array.dtype
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        if dtype.name == "bfloat16":
            return _borrow_numpy(array.view(np.uint16), what).viewed_as("bfloat16")
        raise TypeError(f"{what} has dtype {dtype}; give an array of real numbers, such as float32")
    flags = array.flags
    is_plain = flags.c_contiguous or _element_strides(array.strides, dtype.itemsize) is not None
    if not (dtype.isnative and flags.aligned and is_plain):
        # Writes to the copy would be lost.
        return Array.from_numpy(np.array(array, dtype.newbyteorder("="), order="C"), False)
    return Array.from_numpy(array, flags.writeable)


@lru_cache
def _element_strides(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    """None unless they are whole and not negative."""
    if any(stride < 0 or stride % itemsize for stride in strides):
        return None
    return tuple(stride // itemsize for stride in strides)


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _borrow_plain_torch(tensor: Any, what: str) -> Array:
    """DLPack has no word for a lazy negation, and PyTorch's export drops it."""
    borrowed = None if tensor.is_neg() else _core.borrow_by_exchange(tensor)
    return borrowed or _borrow_torch(tensor, what)


def _borrow_torch(tensor: Any, what: str) -> Array:
    torch, on_host = sys.modules["torch"], tensor.is_cpu
    if tensor.layout is not torch.strided or not (on_host or is_reachable(tensor)):
        raise TypeError(
            f"{what} is a {tensor.layout} tensor on {tensor.device}; "
            "give a dense one on the CPU, or a CUDA, XPU or smalt device"
        )
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if not tensor.data_ptr() and tensor.numel():
        raise TypeError(
            f"{what} is a {type(tensor).__name__}, which has no memory of its own; "
            "give an ordinary tensor"
        )
    if on_host:
        device, stream = None, 0
    elif tensor.is_cuda:
        index = tensor.get_device()
        device, stream = _cuda_device(index), torch._C._cuda_getCurrentRawStream(index)
    elif tensor.is_xpu:
        index = tensor.get_device()
        device, stream = xpu_device(index), torch._C._xpu_getCurrentRawStream(index)
    else:
        device = device_of_tensor(tensor)
        stream = torch.smalt.current_stream(tensor.device).stream_id
    dtype = _dtype_name(tensor.dtype)
    return Array.from_pointer(
        tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), device, stream, tensor
    )


def _prepare_to_write(tensor: Any, what: str) -> None:
    torch = sys.modules["torch"]
    if tensor.is_neg():
        raise ValueError(f"{what} is a negated view; pass it.resolve_neg()")
    if tensor.grad_fn is not None and torch.is_grad_enabled():
        raise ValueError(
            f"{what} is written, but autograd would still take it for the result of "
            f"{tensor.grad_fn.name()}; pass it.detach(), or call under torch.no_grad()"
        )
    if not tensor.is_inference():  # So that a backward pass which saved it raises.
        torch.autograd.graph.increment_version(tensor)


def _empty_cupy(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """Selecting a device takes a microsecond, even if it is the current one."""
    cupy = sys.modules["cupy"]
    if like.data.device_id == cupy.cuda.runtime.getDevice():
        return cupy.ndarray(shape, dtype)
    with like.device:
        return cupy.ndarray(shape, dtype)


def _borrow_cupy(array: Any, what: str, writable: bool = True) -> Array:
    strides = _element_strides(array.strides, array.itemsize)
    if strides is None:
        with array.device:
            return _borrow_cupy(array.copy(), what, False)  # Writes to it would be lost.
    memory = array.data
    index = memory.device_id
    stream = sys.modules["cupy"].cuda.get_current_stream(index).ptr
    return Array.from_pointer(
        memory.ptr,
        _dtype_name(array.dtype),
        array.shape,
        strides,
        _cuda_device(index),
        stream,
        array,
        writable,
    )


@cache
def _usm_device(queue: Any) -> Device:
    return _oneapi.device_of_queue(queue.addressof_ref(), "dpctl")


def _borrow_usm(array: Any) -> Array:
    """dpnp's queues are out of order, so the host waits for its work before ours, and after."""
    device = _usm_device(array.sycl_queue)
    facts = array.__sycl_usm_array_interface__
    address, writable = facts["data"][0], array.flags.writable
    if any(stride < 0 for stride in facts["strides"] or ()):
        array = array.__array_namespace__().asarray(array, copy=True, order="C")
        facts = array.__sycl_usm_array_interface__
        address, writable = facts["data"][0], False  # Writes to the copy would be lost.
    array.sycl_queue.wait()
    dtype, shape = np.dtype(facts["typestr"]), facts["shape"]
    strides = facts["strides"] or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    address += facts.get("offset", 0) * dtype.itemsize
    return Array.from_pointer(
        address,
        dtype.name,
        tuple(shape),
        tuple(strides),
        device,
        0,
        array,
        writable,
        synchronous=True,
    )


def _dlpack_device(array: Any) -> tuple[int | None, int]:
    """The kind is None for an array that is on no one device, such as a sharded one."""
    with suppress(AttributeError, *_DECLINED):
        kind, index = array.__dlpack_device__()
        return kind, index
    return None, 0


def _borrow_dlpack(array: Any) -> Array | None:
    """None if the library cannot share it, and must be asked for a copy."""
    kind, index = _dlpack_device(array)
    if kind not in (*_DLPACK_HOST, *_DLPACK_CUDA):
        return None
    on_gpu = kind in _DLPACK_CUDA
    # The protocol grew these arguments one by one. Without a stream, it means the default one.
    stream = {"stream": _LEGACY_DEFAULT_STREAM} if on_gpu else {}
    newest = {"max_version": (1, 0)}
    for arguments in (stream | newest, stream, newest, {}):
        try:
            capsule = array.__dlpack__(**arguments)
        except _DECLINED:
            continue
        device = _cuda_device(index) if on_gpu else None
        return _core.borrow_capsule(capsule, _interface_is_writable(array, on_gpu), device)
    return None


def _interface_is_writable(array: Any, on_gpu: bool) -> bool:
    """The older array interfaces can say what an unversioned capsule cannot."""
    with suppress(AttributeError, KeyError, *_DECLINED):
        facts = array.__cuda_array_interface__ if on_gpu else array.__array_interface__
        return not facts["data"][1]
    return False
