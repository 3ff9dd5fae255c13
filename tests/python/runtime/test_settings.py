"""smalt.settings, and the other ways to limit the CPU's threads."""

import os
import threading
from contextlib import suppress

import pytest

import smalt
from kmeans.support import run_python
from smalt import _core, settings


def test_an_override_ends_with_its_block(tmp_path):
    before = repr(settings)
    with suppress(KeyError), settings.override(num_threads=3, cache_dir=tmp_path):
        with settings.override(num_threads=5):
            inner = settings.num_threads, settings.cache_dir
        outer = settings.num_threads
        raise KeyError
    assert (inner, outer) == ((5, str(tmp_path)), 3)
    assert repr(settings) == before


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"threads": 2}, TypeError, "no setting 'threads'; choose from .*num_threads"),
        ({"num_threads": 0}, ValueError, "num_threads is 0; give 1 to 1024"),
        ({"tcnn_float16": "no"}, TypeError, "tcnn_float16 is 'no'; give True or False"),
        ({"cache_dir": 3}, TypeError, "cache_dir is 3"),
    ],
)
def test_bad_values_change_nothing(values, error, message):
    before = repr(settings)
    with pytest.raises(error, match=message):
        settings.override(**{"num_threads": 7} | values)
    ((name, value),) = values.items()
    with pytest.raises(AttributeError if name == "threads" else error):
        setattr(settings, name, value)
    assert repr(settings) == before


def test_blocks_in_two_threads_may_end_in_either_order():
    def state():
        found = _core.emulator_settings()
        return found.checks, found.columns

    def other():
        with smalt.use_emulator(checks=False):
            entered.set()
            leave.wait()

    before, entered, leave = state(), threading.Event(), threading.Event()
    thread = threading.Thread(target=other)
    thread.start()
    entered.wait()
    with smalt.use_emulator("5x1"):
        both = state()
        leave.set()
        thread.join()
        assert (both, state()) == ((False, 5), (before[0], 5))
    assert state() == before


def test_a_refused_emulator_setting_leaves_none_behind():
    before = _core.emulator_settings().checks
    with pytest.raises(ValueError, match="99"), smalt.use_emulator("99x1", checks=not before):
        pass
    assert _core.emulator_settings().checks == before


@pytest.mark.parametrize(
    ("openmp", "own", "expected"), [("1", "", 1), ("1,4", "", 1), ("1", "3", 3), ("many", "", None)]
)
def test_openmps_variable_is_the_default(openmp, own, expected):
    def threads(**variables):
        return int(run_python("-c", "import smalt; print(smalt.settings.num_threads)", **variables))

    expected = expected or threads(OMP_NUM_THREADS="", SMALT_NUM_THREADS="")
    assert 1 <= threads(OMP_NUM_THREADS=openmp, SMALT_NUM_THREADS=own) == expected
    assert own or expected <= len(os.sched_getaffinity(0))


LIMITED = """
import glob, numpy as np, smalt, threadpoolctl
def workers():
    return [name for name in glob.glob("/proc/self/task/*/comm") if "smalt" in open(name).read()]
model, x = smalt.Model(3, 1, {"network": {"n_neurons": 16}}, "cpu"), np.ones((20_000, 3), "f")
with threadpoolctl.threadpool_limits(1):
    expected = model(x)
assert workers() == []
assert np.array_equal(model(x), expected) and smalt.settings.num_threads == 3
while len(workers()) < 2:
    model(x)
with threadpoolctl.threadpool_limits(1, "openmp"):
    assert np.array_equal(model(x), expected) and smalt.settings.num_threads == 1
"""


def test_threadpoolctl_limits_the_pool():
    run_python("-c", LIMITED, SMALT_NUM_THREADS="3")
