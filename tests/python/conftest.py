"""Options and fixtures that all the tests share."""

import pytest

import smalt
from smalt._devices import resolve_device


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="test this device; default: every one")
    parser.addoption("--huge", action="store_true", help="also run the tests marked huge")


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs once on each, and gets its name."""
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("device")
        found = map(resolve_device, chosen) if chosen else smalt.devices()
        metafunc.parametrize("device", [device.name for device in found])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # The emulator has only the portable kernels, so the other variant would repeat them.
    repeats = {"device": "emu", "variant": "tuned"}.items()
    items[:] = [
        i for i in items if not (hasattr(i, "callspec") and repeats <= i.callspec.params.items())
    ]
    for item in items:
        if "device" in getattr(item, "fixturenames", ()):
            item.add_marker("generic")
    if not config.getoption("huge"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("huge")])
        items[:] = [item for item in items if not item.get_closest_marker("huge")]


@pytest.fixture(params=["tuned", "portable"])
def variant(request, monkeypatch):
    """Runs a test on the kernels that the planner picks, then on the portable ones."""
    portable = request.param == "portable"
    monkeypatch.setattr(smalt.settings, "portable", portable)
    monkeypatch.setenv("SMALT_PORTABLE", str(portable))  # For child processes.
    return request.param


def asks_for_float64(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = (getattr(value, "__name__", None) or str(value) for value in values)
    return item.get_closest_marker("float64") or any(n.endswith("float64") for n in names)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A device without float64 must refuse a case that asks for it, which then counts as skipped.

    Any other case that it refuses is a float32 job that uses doubles, and fails.
    """
    try:
        return (yield)
    except (ValueError, TypeError, RuntimeError, AssertionError, pytest.fail.Exception) as error:
        device = getattr(item, "funcargs", {}).get("device")
        # pytest.warns replaces the refusal with a failure of its own.
        refused = "has no float64" in f"{error} {error.__context__}" and asks_for_float64(item)
        if refused and device and not resolve_device(device).has_float64:
            pytest.skip(f"{device} has no float64")
        raise
