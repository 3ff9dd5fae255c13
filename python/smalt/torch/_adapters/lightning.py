"""Lightning's `Trainer` and `Fabric`, in the joint package or in their own.

They have registries for accelerators, but then take any that they do not know for the CPU when they
pick a device, and for CUDA when they set up autocast and DDP.
"""

import importlib
from types import ModuleType
from typing import Any

import torch

from smalt.torch._adapters.patching import Function, around


class _Accelerator:
    """What Lightning's base classes for accelerators ask for."""

    def setup_device(self, device: torch.device) -> None:
        torch.accelerator.set_device_index(device)

    def teardown(self) -> None:
        torch.accelerator.empty_cache()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return torch.accelerator.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A count, -1 for all, or a list of indices, any of them perhaps as text."""
        present = range(torch.accelerator.device_count())
        if isinstance(devices, str):
            devices = [int(i) for i in devices.split(",") if i] if "," in devices else int(devices)
        chosen = devices
        if isinstance(chosen, int):
            chosen = list(present if chosen == -1 else range(chosen))
        if not chosen or not set(chosen) <= set(present):
            raise ValueError(f"devices is {devices!r}, but the smalt devices are {list(present)}")
        return list(chosen)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("smalt", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return torch.accelerator.device_count()

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "smalt"


def adapt_trainer(module: ModuleType) -> None:
    connector = module._AcceleratorConnector
    _adapt(module, connector, module.AcceleratorRegistry, "_precision_flag")
    _leave_out_ddp_indices(module.DDPStrategy, "determine_ddp_device_ids")


def adapt_fabric(module: ModuleType) -> None:
    _adapt(module, module._Connector, module.ACCELERATOR_REGISTRY, "_precision_input")
    strategies = importlib.import_module("..strategies", module.__name__)
    _leave_out_ddp_indices(strategies.DDPStrategy, "_determine_ddp_device_ids")


def _adapt(module: ModuleType, connector: Any, registry: Any, precision: str) -> None:
    ours = type("SmaltAccelerator", (_Accelerator, module.Accelerator), {})
    # Spawned processes get the accelerator by pickle, which finds its class by name.
    ours.__module__, vars(module)[ours.__name__] = module.__name__, ours
    registry.register("smalt", ours, description="Smalt's PyTorch device")

    connector._choose_auto_accelerator = staticmethod(lambda: "smalt")
    if torch.get_device_module("smalt").get_device_properties(0).kind == "gpu":
        connector._choose_gpu_accelerator_backend = staticmethod(lambda: "smalt")

    @around(connector, "_choose_strategy")
    def choose_strategy(original: Function, self: Any) -> Any:
        strategy = original(self)
        if isinstance(self.accelerator, ours) and isinstance(strategy, module.SingleDeviceStrategy):
            return module.SingleDeviceStrategy(device=self._parallel_devices[0])
        return strategy

    @around(connector, "_check_and_init_precision")
    def choose_precision(original: Function, self: Any) -> Any:
        wanted = getattr(self, precision)
        is_given = any(isinstance(value, module.Precision) for value in vars(self).values())
        if isinstance(self.accelerator, ours) and wanted.endswith("-mixed") and not is_given:
            return module.MixedPrecision(wanted, "smalt")
        return original(self)


def _leave_out_ddp_indices(strategy: Any, method: str) -> None:
    """Given indices, the strategy makes a CUDA stream. DDP finds the device without them."""

    @around(strategy, method)
    def indices(original: Function, self: Any) -> Any:
        return None if self.root_device.type == "smalt" else original(self)
