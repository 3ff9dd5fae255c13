"""Distributed checkpoints fetch tensors from only one kind of device, and prefer CUDA."""

from types import ModuleType
from typing import Any

from smalt.torch._adapters.patching import Function, around


def adapt(filesystem: ModuleType) -> None:
    @around(filesystem._OverlappingCpuLoader, "__init__")
    def create(
        original: Function, self: Any, resolve: Function, *others: Any, **named: Any
    ) -> None:
        def fetch(item: Any) -> Any:
            tensor = resolve(item)
            return tensor.cpu() if tensor.device.type == "smalt" != self.device_type else tensor

        original(self, fetch, *others, **named)
