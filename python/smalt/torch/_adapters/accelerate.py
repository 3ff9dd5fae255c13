"""Accelerate finds the device by itself, but starts several processes only for those it lists."""

import os
from types import ModuleType
from typing import Any

import torch

from smalt.torch._adapters.patching import Function, around


def adapt(state: ModuleType) -> None:
    several = state.DistributedType.MULTI_GPU

    @around(state.PartialState, "_prepare_backend")
    def choose_backend(original: Function, self: Any, *arguments: Any, **keywords: Any) -> Any:
        backend, kind = original(self, *arguments, **keywords)
        is_launched = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if self._cpu or not is_launched or (self.device and self.device.type != "smalt"):
            return backend, kind
        return backend or "smalt", several

    @around(state.PartialState, "set_device")
    def set_device(original: Function, self: Any) -> None:
        if self._cpu or self.device is not None:
            original(self)
            return
        if self.distributed_type == several:
            index = self.local_process_index % torch.accelerator.device_count()
            torch.accelerator.set_device_index(index)
        self.device = torch.device("smalt", torch.accelerator.current_device_index())
