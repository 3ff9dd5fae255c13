"""The devices that PyTorch and Smalt have in common."""

import sys

import pytest
import torch

import smalt
from smalt import tcnn


@pytest.fixture(params=["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"])
def place(request):
    """A device's name. Modules start there."""
    if request.param not in request.config.option.device:
        pytest.skip("--device names another")
    with smalt.use_device(request.param):
        yield request.param


@pytest.fixture
def patched(monkeypatch):
    """`tcnn.patch()`, for one test."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    tcnn.patch()
    yield
    for name in [name for name in sys.modules if name.startswith(("tinycudann", "tiny_dpcpp_nn"))]:
        del sys.modules[name]
