"""Operators that are compositions of the shim's, and so need no kernels of their own."""

import importlib
import pkgutil


def register() -> None:
    """Each module here registers its operators as it is imported."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
