"""Fixtures that the tests of the package share."""

import pytest

import smalt
from smalt._devices import resolve_device


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs once on each, and gets its name."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.option.device)


def pytest_collection_modifyitems(items):
    # The emulator has only the portable kernels, so the other variant would repeat them.
    repeats = {"device": "emu", "variant": "tuned"}.items()
    items[:] = [
        i for i in items if not (hasattr(i, "callspec") and repeats <= i.callspec.params.items())
    ]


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
