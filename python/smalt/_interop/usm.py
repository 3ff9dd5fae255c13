"""Arrays in SYCL's unified shared memory: dpnp's and dpctl's."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from smalt import _oneapi
from smalt._core import Array, Device
from smalt._interop.adapter import Adapter


class Usm(Adapter):
    def takes(self, kind: type) -> bool:
        return hasattr(kind, "__sycl_usm_array_interface__")

    def borrow(self, array: Any, what: str) -> Array:
        """Their queues are out of order, so the host waits before our work and after it."""
        device = _device_of(array.sycl_queue)
        facts, writable = array.__sycl_usm_array_interface__, array.flags.writable
        if any(stride < 0 for stride in facts["strides"] or ()):
            array = array.__array_namespace__().asarray(array, copy=True, order="C")
            facts, writable = array.__sycl_usm_array_interface__, False
        array.sycl_queue.wait()
        dtype, shape = np.dtype(facts["typestr"]), tuple(facts["shape"])
        strides = facts["strides"] or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        address = facts["data"][0] + facts.get("offset", 0) * dtype.itemsize
        return Array.from_pointer(
            address, dtype.name, shape, tuple(strides), device, 0, array, writable, synchronous=True
        )

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return like.__array_namespace__().empty(tuple(shape), dtype=dtype, device=like.device)


@cache
def _device_of(queue: Any) -> Device:
    return _oneapi.device_of_queue(queue.addressof_ref(), "dpctl")
