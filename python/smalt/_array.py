"""A small array type, for programs that keep data on a device without another array library."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smalt import _core
from smalt._core import Device
from smalt._devices import resolve_device

Shape = int | Sequence[int]

_DLPACK_KINDS = {"cpu": 1, "cuda": 2}
_BASIC_INDICES = (int, np.integer, slice, type(None), type(...))


class Array:
    """Values in a device's memory, from `smalt.array`, `smalt.zeros` or `smalt.empty`.

    Models, kernels and clustering use it in place, and answer with an Array. It has no arithmetic:
    write a kernel, or hand it to another library through DLPack.
    """

    __slots__ = ("__weakref__", "_native")

    def __init__(self, native: "_core.Array") -> None:
        self._native = native

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape)

    @property
    def ndim(self) -> int:
        return len(self._native.shape)

    @property
    def size(self) -> int:
        return math.prod(self._native.shape)

    @property
    def dtype(self) -> str:
        """NumPy's name for it, or "bfloat16"."""
        return self._native.dtype

    @property
    def device(self) -> Device:
        device = self._native.device
        assert device is not None
        return device

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, once the device has done its earlier work."""
        strides = self._native.strides
        last = sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        spanned = np.empty(last + 1 if self.size else 0, _numpy_dtype(self.dtype))
        _on_host(spanned).copy_from(self._native.view(0, spanned.shape, [1]))
        values = as_strided(spanned, self.shape, [stride * spanned.itemsize for stride in strides])
        return spanned.reshape(self.shape) if self._native.is_row_major else values.copy()

    def copy_from(self, values: "Array | ArrayLike") -> None:
        """Overwrites it with an Array of its own shape and dtype, or with values that broadcast."""
        self._require_contiguous("written")
        if isinstance(values, Array):
            if (values.shape, values.dtype) != (self.shape, self.dtype):
                raise ValueError(f"{values!r} does not fit {self!r}; give the same shape and dtype")
            values._require_contiguous("copied")
            self._native.copy_from(values._native)
        elif _is_zero(values):
            self._native.clear()
        else:
            host = np.empty(self.shape, _numpy_dtype(self.dtype))
            np.copyto(host, _unmasked(values))
            self._native.copy_from(_on_host(host))

    def reshape(self, *shape: Any) -> "Array":
        """A view of a contiguous array in another shape, in which one size may be -1."""
        self._require_contiguous("reshaped")
        layout = self._layout().reshape(*shape)
        return Array(self._native.view(0, layout.shape, layout.strides))

    def __getitem__(self, key: Any) -> "Array":
        keys = key if isinstance(key, tuple) else (key,)
        for part in keys:
            if not isinstance(part, _BASIC_INDICES) or isinstance(part, bool):
                raise TypeError(f"an index is a {type(part).__name__}; give integers and slices")
            if isinstance(part, slice) and part.step is not None and part.step < 0:
                raise ValueError(f"a slice has step {part.step}; an Array cannot be reversed")
        whole = self._layout()
        part = whole[keys if ... in keys else (*keys, ...)]  # An array, never an element.
        offset = part.ctypes.data - whole.ctypes.data if part.size else 0
        return Array(self._native.view(offset, part.shape, part.strides))

    def __setitem__(self, key: Any, values: "Array | ArrayLike") -> None:
        self[key].copy_from(values)

    def __len__(self) -> int:
        return len(self._layout())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Array | int | float):  # By identity, it would seem to compare values.
            raise TypeError("a smalt.Array has no comparisons; compare its .numpy()")
        return NotImplemented

    def __hash__(self) -> int:
        return id(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("NumPy gets a copy of a smalt.Array; leave out copy=False")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        backend, _, index = self.device.name.partition(":")
        if backend not in _DLPACK_KINDS:
            raise BufferError(f"an array on {self.device} cannot be shared; copy it with .numpy()")
        return _DLPACK_KINDS[backend], int(index or 0)

    def __dlpack__(self, **options: Any) -> object:
        exported: Any = self._native.to_dlpack(*self.__dlpack_device__())
        self.device.synchronize()
        return exported.__dlpack__(**options | {"stream": None})

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a smalt.Array is not pickled or copied; keep its .numpy() instead")

    def __repr__(self) -> str:
        return f"<smalt.Array {self.shape} of {self.dtype} on {self.device}>"

    def _layout(self) -> NDArray[np.uint8]:
        """Lets NumPy work out views, with a byte for each element. It must never be read."""
        return as_strided(np.empty(1, np.uint8), self.shape, self._native.strides)

    def _require_contiguous(self, deed: str) -> None:
        if not self._native.is_row_major:
            raise ValueError(
                f"{self!r} has gaps, so it cannot be {deed} as a whole; use whole rows, or a kernel"
            )


def empty(shape: Shape, dtype: DTypeLike = "float32", device: str | Device = "auto") -> Array:
    """An Array whose values are not set."""
    sizes = [operator.index(size) for size in np.array(shape, object, ndmin=1)]
    if min(sizes, default=0) < 0 or math.prod(max(size, 1) for size in sizes) >= 2**56:
        raise ValueError(f"shape is {shape}; give sizes from 0, with fewer than 2^56 values in all")
    name = _dtype_name(dtype)
    return Array(_core.Array.empty(resolve_device(device, float64=name == "float64"), sizes, name))


def zeros(shape: Shape, dtype: DTypeLike = "float32", device: str | Device = "auto") -> Array:
    """An Array of zeros."""
    made = empty(shape, dtype, device)
    made.copy_from(0)
    return made


def array(
    values: ArrayLike, dtype: DTypeLike | None = None, device: str | Device = "auto"
) -> Array:
    """A copy of values that NumPy can read. Without a `dtype`, Python's floats become float32."""
    host = np.asarray(
        _unmasked(values), None if dtype is None else _numpy_dtype(_dtype_name(dtype))
    )
    is_untyped = dtype is None and not hasattr(values, "dtype") and host.dtype == np.float64
    made = empty(host.shape, "float32" if is_untyped else host.dtype, device)
    made.copy_from(host)
    return made


def _is_zero(values: ArrayLike) -> bool:
    """In every bit, which -0.0 is not."""
    return isinstance(values, int | float) and values == 0 and math.copysign(1, values) > 0


def _dtype_name(dtype: DTypeLike) -> str:
    if dtype is None:  # NumPy would take it for float64.
        return "float32"
    return "bfloat16" if dtype == "bfloat16" else np.dtype(dtype).name


def _unmasked(values: ArrayLike) -> ArrayLike:
    if np.ma.is_masked(values):
        raise ValueError("some values are masked; fill them in, as with .filled(0)")
    return values


def _numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise TypeError(f"NumPy has no {name}; import ml_dtypes, which adds it") from None


def _on_host(values: NDArray[Any]) -> _core.Array:
    bits = values.view(f"u{values.itemsize}")
    return _core.Array.from_numpy(bits, True).viewed_as(values.dtype.name)
