"""The handling of arguments that `kmeans`, `Codebook` and the estimators share."""

import sys
from operator import index
from typing import Any

import numpy as np

from smalt import _core, _interop
from smalt._core import Array, Device, Metric
from smalt._devices import device_was_chosen, resolve_device

READ_AS_STORED = ("float32", "float64", "float16", "bfloat16", "uint8")
# Below this many products in one pass, a CPU is done before a GPU has started.
_WORTH_A_GPU = 1 << 30


def device_for_host_rows(values: int, centres: int, float64: bool) -> Device:
    """For rows that hold so many values in all."""
    if values * (centres + 16) < _WORTH_A_GPU and not device_was_chosen():
        return _core.find_device("cpu")
    return resolve_device(float64=float64)


def integer(value: Any, name: str) -> int:
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; give an integer") from None


def metric_named(name: Any) -> Metric:
    if name not in ("euclidean", "cosine"):
        raise ValueError(f"metric is {name!r}; give 'euclidean' or 'cosine'")
    return Metric[name]


def converted(array: Any, dtype: str, what: str) -> Array:
    """A copy in another type, on the same device."""
    if _interop.is_tensor(array):
        array = array.detach().to(getattr(sys.modules["torch"], dtype))
    else:
        with np.errstate(over="ignore"):  # The core names a value that is too large.
            array = (array if hasattr(array, "astype") else np.asarray(array)).astype(dtype)
    return _interop.borrow(array, what)
