"""Transformers picks devices from lists of its own, in `Trainer`, pipelines and `generate`."""

import functools
from collections import deque
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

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


def adapt_generation(utils: ModuleType) -> None:
    """With a static cache on a GPU, `generate` compiles the model and runs ahead of the device."""

    @around(utils.GenerationMixin, "_valid_auto_compile_criteria")
    def compiles(original: Function, self: Any, *arguments: Any, **keywords: Any) -> Any:
        return original(_AsOnCuda(self) if _is_gpu(self.device) else self, *arguments, **keywords)

    if not hasattr(utils, "DeferredStopCheck"):  # Earlier releases wait for each token.
        return

    @around(utils.DeferredStopCheck, "is_supported")
    def defers(original: Function, device: torch.device, *arguments: Any, **keywords: Any) -> Any:
        return original(_AsOnCuda.device if _is_gpu(device) else device, *arguments, **keywords)

    @around(utils.DeferredStopCheck, "__init__")
    def create(
        original: Function, self: Any, tokens: Any, *arguments: Any, **keywords: Any
    ) -> None:
        original(self, tokens, *arguments, **keywords)
        if _is_gpu(tokens.device):  # A copy to any other memory would wait.
            self.slots = deque(tree_map_only(torch.Tensor, torch.Tensor.pin_memory, [*self.slots]))


class _AsOnCuda:
    """A model, for code that only asks it questions."""

    device = torch.device("cuda")

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _is_gpu(device: torch.device) -> bool:
    module = torch.get_device_module("smalt")
    return device.type == "smalt" and module.get_device_properties(device).kind == "gpu"


def _generator(arguments: Any) -> torch.Generator:
    generator: torch.Generator = torch.get_device_module("smalt")._get_generator(arguments.device)
    return generator


def _state_file(arguments: Any, folder: str) -> Path:
    return Path(folder, f"rng_state_smalt_{arguments.process_index}.pth")
