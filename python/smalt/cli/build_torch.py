"""Build the PyTorch device for the installed PyTorch now, in place of on its first import."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    try:
        from smalt._torch_shim import shim_image

        shim_image()
    except ImportError as error:
        raise RuntimeError(str(error)) from None
    print("The PyTorch device is built and cached.")
    return 0
