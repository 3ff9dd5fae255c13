"""Teaches other libraries about the device, as each is imported, before smalt.torch or after it.

An adapter is a file here with a function that takes the library's module. None imports a library
that the program has not, and none changes what a library does for tensors that stay on the CPU.
"""

import importlib
import sys
import warnings

from smalt._startup.sitecustomize import Watcher

_ADAPTERS = {
    "accelerate.state": "accelerate.adapt",
    "kernels._internals.layer.kernelize": "kernels.adapt",
    "lightning.fabric.connector": "lightning.adapt_fabric",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "lightning.adapt_trainer",
    "lightning_fabric.connector": "lightning.adapt_fabric",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "lightning.adapt_trainer",
    "safetensors": "safetensors.adapt",
    "torch._dynamo.backends.registry": "compiling.adapt_registry",
    "torch._inductor.compile_fx": "compiling.adapt_inductor",
    "torch.distributed.checkpoint.filesystem": "checkpoints.adapt",
    "torch.distributed.distributed_c10d": "distributed.adapt",
    "torchvision": "torchvision.adapt",
    "transformers.generation.utils": "transformers.adapt_generation",
    "transformers.pipelines.base": "transformers.adapt_pipelines",
    "transformers.trainer": "transformers.adapt_trainer",
    "transformers.training_args": "transformers.adapt_arguments",
}


def install() -> None:
    """Adapts the libraries that have been imported, and watches for the rest."""
    sys.meta_path.insert(0, Watcher(_ADAPTERS, _adapt))
    for name in [name for name in _ADAPTERS if name in sys.modules]:
        _adapt(name)


def _adapt(name: str) -> None:
    file, _, function = _ADAPTERS[name].partition(".")
    adapt = getattr(importlib.import_module(f"{__name__}.{file}"), function)
    try:
        adapt(sys.modules[name])
    except AttributeError as error:  # A release that we do not know must still import.
        warnings.warn(
            f"this release of {name} may not work with the smalt device ({error}); "
            "upgrade both Smalt and that library",
            RuntimeWarning,
            stacklevel=2,
        )
