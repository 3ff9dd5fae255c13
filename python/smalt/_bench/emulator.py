"""How fast the emulator runs with all its checks on."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from smalt._bench import Result, compile_seconds, median_seconds
from smalt._core import Device
from smalt._emulator import use_emulator
from smalt._kernel import load_kernel

_SIZE = 1_000_000


def emulator(device: Device, peers: bool) -> Iterator[Result]:
    """A custom operator on host arrays, copies included. It runs on emu whatever the device."""
    add = load_kernel(Path(__file__).with_name("add.hpp"))
    a, b, total = np.random.default_rng(0).random((3, _SIZE), np.float32)
    compiling = compile_seconds()
    with use_emulator("16x8", scratch_bytes=4096, seed=0, checks=True) as emu:
        add(a, b, total)
        if not np.array_equal(total, a + b):
            raise RuntimeError("the emulator's sum of two vectors is wrong")
        seconds = median_seconds(lambda _: add(a, b, total), emu.synchronize)
    size = "10^6 floats, on emu at 16x8 with checks"
    yield Result("emulator", "vector sum", size, seconds, "custom", compile_seconds() - compiling)


WORKLOADS = {"emulator": emulator}
