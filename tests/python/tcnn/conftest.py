"""The devices that PyTorch and Smalt have in common."""

import pytest
import torch

import smalt


@pytest.fixture(params=["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"])
def place(request):
    """A device's name. Modules start there."""
    with smalt.use_device(request.param):
        yield request.param
