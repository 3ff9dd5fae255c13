"""Which tests run, and on which devices."""

import gc

import pytest

import smalt
from smalt._devices import resolve_device

# Searching for garbage is a third of the time that importing PyTorch and the others takes.
gc.disable()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_addoption(parser):
    parser.addoption(
        "--device", action="append", help="test this device; default: the CPU and every GPU"
    )
    parser.addoption("--huge", action="store_true", help="also run the tests marked huge")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--variations",
        type=int,
        help="run at most this many of each test's cases, evenly spread; default: all",
    )


def pytest_configure(config):
    if named := config.option.device:
        chosen = map(resolve_device, named)
    else:
        chosen = (found for found in smalt.devices() if found.name == "cpu" or found.kind == "gpu")
    config.option.device = [device.name for device in chosen]


def is_wanted(item):
    options = item.config.option
    has_sycl = any(name.startswith("sycl") for name in options.device)
    wanted = {"huge": options.huge, "slow": options.slow, "sycl": has_sycl}
    return all(wanted.get(marker.name, True) for marker in item.iter_markers())


def thinned(items, most):
    cases = {}
    for item in items:
        cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    return {group[i * len(group) // most] for group in cases.values() for i in range(most)}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("generic")
    yield
    kept = [item for item in items if is_wanted(item)]
    kept = thinned(kept, config.option.variations) if config.option.variations else set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
