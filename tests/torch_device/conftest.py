"""These tests need a process of their own, since registering the device changes PyTorch."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import smalt
from smalt._devices import resolve_device

sys.path.insert(0, str(Path(__file__).parent))

# A program gets the devices of one back end. Here every device gets an index, so that one process
# tests them all, and tests several indices without several GPUs.
DEVICES = sorted(smalt.devices(), key=lambda device: device != resolve_device("auto"))
NAMES = [device.name for device in DEVICES]
with mock.patch("smalt._torch_shim.choose_devices", return_value=DEVICES):
    importlib.import_module("smalt.torch")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs once on each, and gets it as "smalt:N"."""
    if "device" in metafunc.fixturenames:
        names = metafunc.config.option.device
        metafunc.parametrize("device", [f"smalt:{NAMES.index(name)}" for name in names], ids=names)


def pytest_runtest_setup(item):
    """Only a test that says that it needs float64 is skipped on a device that lacks it."""
    values = item.callspec.params if hasattr(item, "callspec") else {}
    needs = item.get_closest_marker("float64") or any(v is torch.float64 for v in values.values())
    device = DEVICES[torch.device(values.get("device", "smalt:0")).index]
    if needs and not device.has_float64:
        pytest.skip(f"{device} has no float64")


@pytest.fixture(autouse=True)
def native_and_exact(monkeypatch):
    monkeypatch.setenv("SMALT_STRICT", "1")
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def fresh_compiler():
    """Dynamo stops compiling a function after a few variants of it."""
    torch.compiler.reset()
