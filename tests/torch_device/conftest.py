"""These tests need a process of their own, since registering the device changes PyTorch."""

import sys
from pathlib import Path

import pytest
import torch

import smalt.torch
from smalt._devices import resolve_device

sys.path.insert(0, str(Path(__file__).parent))

NAMES = [smalt.torch.get_device_properties(i).name for i in range(smalt.torch.device_count())]


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="test this device; default: every one")
    parser.addoption("--huge", action="store_true", help="also run the tests marked huge")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs once on each, and gets it as "smalt:N"."""
    if "device" in metafunc.fixturenames:
        names = [resolve_device(name).name for name in metafunc.config.getoption("device") or NAMES]
        metafunc.parametrize("device", [f"smalt:{NAMES.index(name)}" for name in names], ids=names)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("generic")
    if not config.getoption("huge"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("huge")])
        items[:] = [item for item in items if not item.get_closest_marker("huge")]


@pytest.fixture(autouse=True)
def native_and_exact(monkeypatch):
    monkeypatch.setenv("SMALT_STRICT", "1")
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
