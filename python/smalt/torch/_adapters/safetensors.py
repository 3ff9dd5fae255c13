"""safetensors refuses devices that it does not list, so it reads for the CPU, and we move."""

import sys
from abc import ABC
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def adapt(safetensors: ModuleType) -> None:
    original = safetensors.safe_open

    class safe_open(ABC):  # noqa: B024
        __doc__ = original.__doc__

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if str(device).partition(":")[0] != "smalt":
                return original(filename, framework, device, **options)
            return _Moving(original(filename, framework, "cpu", **options), torch.device(device))

    safe_open.register(original)
    safe_open.register(_Moving)
    # Modules that were imported earlier have the class under a name of their own.
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        if names.get("safe_open") is original and not module.__name__.endswith("_rust"):
            names["safe_open"] = safe_open


class _Moving:
    """A file, or a slice of one of its tensors, whose tensors go to the device as they are read."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source, self._device = source, device

    def __enter__(self) -> "_Moving":
        self._source.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._source.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._source, name)
        return lambda *arguments, **keywords: self._moved(method(*arguments, **keywords))

    def __getitem__(self, index: Any) -> Any:
        return self._moved(self._source[index])

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name), self._device)

    def _moved(self, value: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), value)
