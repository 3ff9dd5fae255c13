"""The devices that PyTorch and Smalt have in common."""

import pytest
import torch

import smalt
from smalt._devices import resolve_device


@pytest.fixture(params=["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"])
def place(request):
    """A device's name. Modules start there."""
    chosen = request.config.getoption("device")
    if chosen and request.param not in [resolve_device(name).name for name in chosen]:
        pytest.skip("--device names another")
    with smalt.use_device(request.param):
        yield request.param
