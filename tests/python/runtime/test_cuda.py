"""Sharing a GPU, and its driver, with the rest of the program."""

import ctypes
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import smalt
from kmeans.support import run_python
from networks.support import config, grid, mlp, uniform
from smalt import _core
from smalt._interop import to_numpy
from test_load_kernel import vincr

SMALL = config(mlp(16, 1), grid(2))
PER_THREAD_STREAM = 2
MIB = 1 << 20


@pytest.fixture
def gpu(device):
    if not device.startswith("cuda"):
        pytest.skip("needs a CUDA device")
    return _core.find_device(device)


def until(condition):
    """Fails only by never being true: the limit is not a measure of speed."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_callers_arrays_are_held_for_the_work_and_no_longer(own_stream, gpu):
    model = smalt.Model(2, 1, SMALL, gpu)
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        arrays = [torch.rand(1000, width, device=gpu.name) for width in (2, 1) * 20]
        model.train_step(*arrays[:2])
        torch.cuda._sleep(2_000_000_000)
        for x, y in zip(arrays[::2], arrays[1::2], strict=True):
            model.train_step(x, y)
        alive = [weakref.ref(array) for array in arrays]
        del arrays, x, y
        assert all(array() is not None for array in alive) or torch.cuda.current_stream().query()
    until(lambda: not any(array() is not None for array in alive))


def test_releasing_arrays_does_not_break_a_capture(gpu):
    x, busy, graph = torch.zeros(8, device=gpu.name), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    vincr(x)
    with torch.cuda.graph(graph):
        with torch.cuda.stream(busy):  # Its events are polled meanwhile.
            vincr(x)
        vincr(x)
        vincr(x)
        time.sleep(0.05)
    torch.cuda.synchronize()
    graph.replay()
    assert x.tolist() == [4] * 8


def test_dead_streams_hold_little(gpu):
    driver, model = ctypes.CDLL("libcuda.so.1"), smalt.Model(2, 1, config(mlp(), grid(16)), gpu)
    x, y = (torch.rand(1 << 18, width, device=gpu.name) for width in (2, 1))
    streams = [ctypes.c_void_p() for _ in range(200)]
    assert not any(driver.cuStreamCreate(ctypes.byref(stream), 1) for stream in streams)
    torch.cuda.synchronize()
    smalt.empty_cache()
    _core.reset_peak_memory(gpu)
    for stream in streams:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            model.train_step(x, y)
        assert driver.cuStreamDestroy_v2(stream) == 0
    held = _core.memory_stats(gpu)
    assert held.peak_in_use - held.in_use > 8 * MIB
    assert held.cached <= 256 * MIB
    assert model.steps == len(streams)


def test_a_thread_without_a_context_is_left_without_one(gpu):
    def work():
        model = smalt.Model(2, 1, SMALL, gpu)
        model(uniform(10, 2))
        context = ctypes.c_void_p(1)
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is None


def test_each_thread_has_its_own_per_thread_stream(gpu):
    """Scratch memory that one of them freed must not serve the other while it is still in use."""
    rows, start = 1 << 18, threading.Barrier(2)

    def work(seed):
        def on_own_stream(tensor):
            facts = tensor.data_ptr(), "float32", tuple(tensor.shape), tensor.stride()
            return _core.Array.from_pointer(*facts, gpu, PER_THREAD_STREAM, tensor)

        model = smalt.Model(2, 1, config(mlp(), grid(16)), gpu, seed=seed)
        x = torch.from_numpy(uniform(rows, 2, seed=seed)).to(gpu.name)
        expected = model(x).cpu().numpy()
        out = [on_own_stream(x.new_empty(rows, 1)) for _ in range(50)]
        start.wait()
        for each in out:
            model(on_own_stream(x), out=each)
        return all(np.array_equal(to_numpy(each), expected) for each in out)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, (1, 2)))


FORKED = """
import os, torch, smalt
torch.ones(1, device="cuda").item()
if (child := os.fork()) == 0:
    try:
        smalt.Model(1, 1, {}, "cuda")
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""


def test_a_child_of_a_process_that_used_cuda_is_told_to_spawn(gpu):
    assert "'spawn'" in run_python("-Wignore", "-c", FORKED)
