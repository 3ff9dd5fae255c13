"""Freed memory goes back to the machine."""

import random

import pytest

import smalt
from kmeans.support import run_python
from networks.support import config, mlp
from smalt import _core

MIB = 1 << 20


@pytest.fixture
def caching(device):
    if device == "emu":
        pytest.skip("the emulator keeps no freed memory")
    smalt.empty_cache()
    _core.reset_peak_memory(found := _core.find_device(device))
    yield found
    smalt.empty_cache()


def test_varying_sizes_reserve_at_most_twice_the_peak(caching):
    sizes = random.Random(0)
    surplus = _core.memory_stats(caching).cached  # In the blocks of objects that are still alive.
    for _ in range(200):
        size = sizes.randint(10 * MIB, 100 * MIB)
        arrays = [_core.Array.empty(caching, [size // part], "uint8") for part in (1, 1, 1, 2, 7)]
        held = _core.memory_stats(caching)
        assert held.in_use + held.cached <= max(2 * held.peak_in_use, held.peak_in_use + 256 * MIB)
        del arrays
    assert _core.memory_stats(caching).cached > 256 * MIB
    smalt.empty_cache()
    assert _core.memory_stats(caching).cached <= surplus


def test_a_dead_model_leaves_at_most_the_allowance(caching):
    model = smalt.Model(2, 1, config(mlp(16, 1)), caching)
    arrays = [_core.Array.empty(caching, [100 * MIB], "uint8") for _ in range(4)]
    del arrays
    assert _core.memory_stats(caching).cached >= 400 * MIB
    del model
    assert 0 < _core.memory_stats(caching).cached <= 256 * MIB


RESIDENT = """
import numpy as np, smalt
from smalt._interop import to_device
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
cpu = smalt.devices()[0]  # First, since that loads every back end.
source, before = np.ones(3 << 20, np.uint8), resident()
np.ones(30 << 20, np.uint8)  # malloc now serves smaller blocks from its heap.
pairs = [(to_device(source, cpu), source[:2000].copy()) for _ in range(40)]
survivors, full = [small for _, small in pairs], resident()
del pairs
smalt.empty_cache()
print(full - before, resident() - before)
"""


def test_the_host_gets_its_pages_back():
    full, emptied = map(int, run_python("-c", RESIDENT).split())
    assert emptied < full / 3
