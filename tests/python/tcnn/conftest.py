"""The devices that PyTorch and Smalt have in common."""

import sys

import pytest
import torch

import smalt
from smalt import tcnn
from smalt._devices import resolve_device


@pytest.fixture(params=["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"])
def place(request):
    """A device's name. Modules start there."""
    chosen = request.config.getoption("device")
    if chosen and request.param not in [resolve_device(name).name for name in chosen]:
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
