"""Copies of a model's state that refuse edits, since those would never reach the model."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray


def read_only_array(array: NDArray[np.float32]) -> NDArray[np.float32]:
    """The same array, locked."""
    array.flags.writeable = False
    return array


def read_only_params(array: NDArray[np.float32]) -> NDArray[np.float32]:
    """A locked array on which `*=` and its like give a new one, as they do on a tuple."""
    params = read_only_array(array).view(_Params)
    params.is_whole = True
    return params


def read_only_config(value: Any) -> Any:
    """Parsed JSON, locked at every level. Its copies and pickles are ordinary."""
    if isinstance(value, dict):
        return _Section({key: read_only_config(item) for key, item in value.items()})
    return _Entries(map(read_only_config, value)) if isinstance(value, list) else value


def _rebinding(name: str) -> Callable[["_Params", Any], Any]:
    in_place = getattr(operator, name)

    def method(self: "_Params", other: Any) -> Any:
        if self.is_whole and not self.flags.writeable:
            return in_place(self.copy(), other)
        in_place(np.asarray(self), other)
        return self

    return method


class _Params(np.ndarray[Any, np.dtype[np.float32]]):
    """Lets `model.params *= 2` work. In all else it passes for a plain array."""

    is_whole = False  # The result of `*=` on a view has no setter to go to.

    __iadd__ = _rebinding("iadd")
    __isub__ = _rebinding("isub")
    __imul__ = _rebinding("imul")
    __itruediv__ = _rebinding("itruediv")
    __ipow__ = _rebinding("ipow")

    def copy(self, order: Any = "C") -> Any:
        return np.array(self, order=order)

    def __array_wrap__(self, array: Any, *_details: Any) -> Any:
        return np.asarray(array) if array.ndim else np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _refuse(*_arguments: Any, **_options: Any) -> NoReturn:
    raise TypeError("a model's config is read-only; edit model.config.copy(), and make a new Model")


def _unlocked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unlocked(item) for key, item in value.items()}
    return list(map(_unlocked, value)) if isinstance(value, list) else value


class _Section(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse
    copy = _unlocked

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)


class _Entries(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    copy = _unlocked

    def __reduce__(self) -> Any:
        return list, (self.copy(),)
