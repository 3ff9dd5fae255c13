"""smalt.settings."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import threadpoolctl

from smalt import _core
from smalt._config import whole_number
from smalt._overrides import Overrides

_Value = TypeVar("_Value")
_Given = TypeVar("_Given")


class _Setting(Generic[_Value, _Given]):
    """One of the core's settings, which reads as a `_Value` and is assigned a `_Given`."""

    def __init__(self, doc: str) -> None:
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.native = name, getattr(_core.settings(), name)

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        value: _Value = self.native.get()
        return value

    def __set__(self, instance: object, value: _Given) -> None:
        _write({self.name: self.checked(value)})

    def checked(self, value: _Given) -> Any:
        """`value` as the core takes it."""
        raise NotImplementedError


class _Switch(_Setting[bool, bool]):
    def checked(self, value: bool) -> bool:
        if value not in (True, False):
            raise TypeError(f"{self.name} is {value!r}; give True or False")
        return bool(value)


class _Threads(_Setting[int, int]):
    def checked(self, value: int) -> int:
        return whole_number(value, self.name, 1, _core.MAX_THREADS)


class _Text(_Setting[str | None, _Given]):
    def __get__(self, instance: object, owner: type | None = None) -> str | None:
        return os.fsdecode(self.native.get()) or None


class _Folder(_Text[str | os.PathLike[str] | None]):
    def checked(self, value: str | os.PathLike[str] | None) -> bytes | None:
        if not isinstance(value, str | os.PathLike | None):
            raise TypeError(f"{self.name} is {value!r}; give a folder's path, or None")
        return None if value is None else os.fsencode(os.path.abspath(value))


class _Size(_Text[int | str | None]):
    def checked(self, value: int | str | None) -> bytes | None:
        if isinstance(value, str):
            return value.encode()  # The call that needs it reads it, as it does the variable.
        return None if value is None else b"%d" % whole_number(value, self.name, 1, 2**60 - 1)


class Settings:
    """The settings of the whole process. Each starts from its `SMALT_*` environment variable."""

    __slots__ = ()

    strict = _Switch("Whether a fallback to scikit-learn or to PyTorch's CPU is an error.")
    portable = _Switch("Whether the portable kernels run in place of the tuned ones.")
    trace = _Switch("Whether each launch is printed, with its variant and shape.")
    verify = _Switch("Whether the PyTorch device checks each operator against PyTorch's CPU.")
    print_compiled = _Switch("Whether `torch.compile` prints the source that it generates.")
    cuda_mma_sync = _Switch("Whether Hopper runs the kernels of the other NVIDIA GPUs.")
    tcnn_float16 = _Switch("Whether `smalt.tcnn` modules return float16, as tinycudann's do.")
    num_threads = _Threads("How many threads work on the CPU.")
    cache_dir = _Folder("Where compiled kernels are kept. None is the user's cache folder.")
    kmeans_memory = _Size('The most device memory for a KMeans call, in bytes or as "8G".')

    def override(self, **values: Any) -> AbstractContextManager[None]:
        """Changes settings, for every thread, until the `with` block ends."""
        for name in values.keys() - _ALL.keys():
            raise TypeError(f"there is no setting {name!r}; choose from {', '.join(_ALL)}")
        return _overrides.applying({n: _ALL[n].checked(value) for n, value in values.items()})

    def __repr__(self) -> str:
        return f"<smalt.settings {', '.join(f'{n}={getattr(self, n)!r}' for n in _ALL)}>"


def _write(values: dict[str, Any]) -> None:
    for name, value in values.items():
        _ALL[name].native.set(value)
    for observer in observers:
        observer()


observers: list[Callable[[], None]] = []  # Called after each change.
_ALL = {name: value for name, value in vars(Settings).items() if isinstance(value, _Setting)}
_overrides = Overrides(lambda name: _ALL[name].native.given(), _write)
settings = Settings()


class _ThreadPool(threadpoolctl.LibController):  # type: ignore[misc]
    """Lets threadpoolctl limit Smalt. Its pool does the work that OpenMP does for scikit-learn."""

    user_api = "openmp"
    internal_api = "smalt"
    filename_prefixes = ("libsmalt",)

    def get_num_threads(self) -> int:
        return settings.num_threads

    def set_num_threads(self, num_threads: int) -> None:
        settings.num_threads = min(max(num_threads, 1), _core.MAX_THREADS)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_ThreadPool)
