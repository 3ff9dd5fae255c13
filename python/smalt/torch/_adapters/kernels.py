"""Hugging Face's `kernels`, which Transformers asks for faster layers as it loads a model.

It refuses a device that it does not list. Past that check it finds no layers for ours, and so
leaves the model as it is.
"""

from types import ModuleType

from smalt.torch._adapters.patching import Function, around


def adapt(kernelize: ModuleType) -> None:
    @around(kernelize, "_validate_device_type")
    def validate(original: Function, device_type: str) -> None:
        if device_type != "smalt":
            original(device_type)
