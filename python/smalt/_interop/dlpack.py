"""Anything else, such as JAX's arrays or a list: through DLPack if it can be, or else as a copy."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from smalt import _core
from smalt._core import Array
from smalt._interop.adapter import Adapter, cuda_device
from smalt._interop.numpy import borrow_converted, to_numpy

_HOST = (1, 3)  # kDLCPU and kDLCUDAHost.
_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged.
_LEGACY_DEFAULT_STREAM = 1
# What libraries raise for an argument, an array or a device that they cannot export.
_DECLINED = (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError)


class DLPack(Adapter):
    def takes(self, kind: type) -> bool:
        return True

    def borrow(self, array: Any, what: str) -> Array:
        kind, index = _device_of(array)
        on_gpu = kind in _CUDA
        capsule = _export(array, on_gpu) if on_gpu or kind in _HOST else None
        if capsule is None:
            return borrow_converted(array, what)
        device = cuda_device(index) if on_gpu else None
        return _core.borrow_capsule(capsule, _interface_is_writable(array, on_gpu), device)

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        kind, index = _device_of(like)
        if kind in _CUDA:
            return Array.empty(cuda_device(index), shape, dtype)
        return super().empty(like, shape, dtype)

    def finish(self, like: Any, result: Any) -> Any:
        has_library = hasattr(like, "__array_namespace__") and hasattr(like, "__dlpack_device__")
        if isinstance(result, Array):
            if not has_library:
                return to_numpy(result)
            assert result.device is not None
            result.device.synchronize()  # The consumer's stream is unknown.
            result = result.to_dlpack(_CUDA[0], _device_of(like)[1])
        return like.__array_namespace__().from_dlpack(result) if has_library else result


def _device_of(array: Any) -> tuple[int | None, int]:
    """The kind is None for an array that is on no one device, such as a sharded one."""
    with suppress(AttributeError, *_DECLINED):
        kind, index = array.__dlpack_device__()
        return kind, index
    return None, 0


def _export(array: Any, on_gpu: bool) -> object:
    """The protocol grew its arguments one by one. Without a stream, it means the default one."""
    stream = {"stream": _LEGACY_DEFAULT_STREAM} if on_gpu else {}
    versioned = {"max_version": (1, 0)}
    for arguments in (stream | versioned, stream, versioned, {}):
        with suppress(*_DECLINED):
            return array.__dlpack__(**arguments)
    return None


def _interface_is_writable(array: Any, on_gpu: bool) -> bool:
    """The older array interfaces can say what an unversioned capsule cannot."""
    with suppress(AttributeError, KeyError, *_DECLINED):
        facts = array.__cuda_array_interface__ if on_gpu else array.__array_interface__
        return not facts["data"][1]
    return False
