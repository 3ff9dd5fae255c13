"""Transformers picks devices from lists of its own, in `Trainer` and in pipelines."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from smalt.torch._adapters.patching import Function, around


def adapt_arguments(training_args: ModuleType) -> None:
    """`TrainingArguments` takes the device that Accelerate has chosen, and allows bfloat16."""
    devices: functools.cached_property[torch.device] = (
        training_args.TrainingArguments._setup_devices
    )

    @around(devices, "func")
    def set_up_devices(original: Function, self: Any) -> Any:
        chosen = original(self)
        state = self.distributed_state
        if self.use_cpu or state is None or state.device.type != "smalt":
            return chosen
        self._n_gpu = 1  # More would mean DataParallel.
        return state.device

    vars(training_args)["is_torch_bf16_gpu_available"] = lambda: True


def adapt_trainer(trainer: ModuleType) -> None:
    """Checkpoints hold the device's random state, so that a resumed run repeats its dropout."""

    @around(trainer.Trainer, "_save_rng_state")
    def save(original: Function, self: Any, folder: str) -> None:
        original(self, folder)
        if self.args.device.type == "smalt":
            torch.save(_generator(self.args).get_state(), _state_file(self.args, folder))

    @around(trainer.Trainer, "_load_rng_state")
    def load(original: Function, self: Any, folder: str | None) -> None:
        original(self, folder)
        if folder and self.args.device.type == "smalt" and _state_file(self.args, folder).is_file():
            _generator(self.args).set_state(torch.load(_state_file(self.args, folder), "cpu"))


def adapt_pipelines(base: ModuleType) -> None:
    """A pipeline stays with a model that is on the device, and takes a number as its index."""

    @around(base.Pipeline, "__init__")
    def create(original: Function, self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        is_ours = getattr(getattr(model, "device", None), "type", None) == "smalt"
        is_spread = getattr(model, "hf_device_map", None) is not None
        asked = keywords.get("device")
        if isinstance(asked, int) and asked >= 0:
            keywords["device"] = torch.device("smalt", asked)
        elif asked is None and is_ours and not is_spread:
            keywords["device"] = model.device
        original(self, model, *arguments, **keywords)
        if is_ours and is_spread:
            self.device = model.device


def _generator(arguments: Any) -> torch.Generator:
    generator: torch.Generator = torch.get_device_module("smalt")._get_generator(arguments.device)
    return generator


def _state_file(arguments: Any, folder: str) -> Path:
    return Path(folder, f"rng_state_smalt_{arguments.process_index}.pth")
