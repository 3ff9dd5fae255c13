"""Ctrl-C, exit and fork in the middle of a call. Work that is not stopped would take hours."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import smalt
import smalt.tcnn as tcnn
from kmeans.support import run_python
from networks.support import config, mlp, uniform

IDENTITY = {"otype": "Identity"}
SLOW = config(mlp(256, 16), IDENTITY)


@contextmanager
def soon(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextmanager
def interrupted():
    with pytest.raises(KeyboardInterrupt), soon(signal.default_int_handler):
        yield


def endless(device):
    return np.broadcast_to(np.float32(0.5), (1 << 20 if device == "emu" else 1 << 30, 1))


@pytest.mark.parametrize("device_name", ["cpu", "emu"])
def test_an_interrupted_step_is_no_step(device_name, variant):
    small = config(mlp(256, 16) if device_name == "cpu" else mlp(16, 1), IDENTITY)
    model, twin = (smalt.Model(1, 1, small, device_name) for _ in range(2))
    with interrupted():
        model.train_step(
            np.broadcast_to(np.float32("nan"), endless(device_name).shape), endless(device_name)
        )
    x = uniform(5, 1)
    assert float(model.train_step(x, x)) == float(twin.train_step(x, x))
    assert (model.steps, model.skipped_steps) == (1, 0)
    assert np.array_equal(model.params, twin.params)


def test_inference_and_modules_are_interrupted(variant):
    x = endless("cpu")[: 1 << 27]
    with interrupted():
        smalt.Model(1, 1, SLOW, "cpu")(x)
    with interrupted():
        tcnn.Network(1, 1, SLOW["network"]).cpu()(torch.ones(1, 1).expand(1 << 25, 1))


def test_a_handler_may_save_the_model_that_it_interrupted(tmp_path):
    model, x = smalt.Model(1, 1, SLOW, "cpu"), uniform(100, 1)
    expected = model(x)

    def save_and_stop(*_):
        model.save(tmp_path / "model")
        assert np.array_equal(model(x), expected)
        with pytest.raises(RuntimeError, match="signal's handler"):
            model.train_step(x, x)
        raise SystemExit

    with pytest.raises(SystemExit), soon(save_and_stop):
        model.train_step(endless("cpu"), endless("cpu"))
    assert np.array_equal(smalt.Model.load(tmp_path / "model", "cpu")(x), expected)


@pytest.mark.filterwarnings("ignore:.* wrote nothing to")
def test_an_endless_kernel_on_the_emulator(tmp_path):
    (tmp_path / "k.hpp").write_text("""struct K { smalt::View<int> x; bool go;
      void operator()(smalt::Group&) const { while (go) x[0] += 1; } };""")
    kernel = smalt.load_kernel(tmp_path / "k.hpp")
    with smalt.use_emulator("1x1"):
        kernel(np.zeros(1, np.int32), False)
        with interrupted():
            kernel(np.zeros(1, np.int32), True)
        kernel(np.zeros(1, np.int32), False)


def test_a_compiler_is_stopped(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"#!/bin/sh\nsleep 3600 &\necho $! > {tmp_path}/child\nwait\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    (tmp_path / "k.hpp").write_text("struct K { void operator()(smalt::Group&) const {} };")
    kernel = smalt.load_kernel(tmp_path / "k.hpp")

    def once_it_runs(*_):
        if (tmp_path / "child").exists() and (tmp_path / "child").read_text():
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    with smalt.use_device("cpu"), pytest.raises(KeyboardInterrupt), soon(once_it_runs):
        kernel()
    status = f"/proc/{int((tmp_path / 'child').read_text())}/cmdline"
    while subprocess.run(["grep", "-qs", "sleep", status]).returncode == 0:
        time.sleep(0.01)


DAEMON = """
import sys, threading, time, numpy as np, smalt
model = smalt.Model(1, 1, {"network": {"n_neurons": 16, "n_hidden_layers": 1}})
x = np.broadcast_to(np.float32(0.5), (int(sys.argv[1]), 1))
started = threading.Barrier(3)
def serve():
    started.wait()
    while True:
        model.train_step(x, x)
for _ in range(2):
    threading.Thread(target=serve, daemon=True).start()
started.wait()
time.sleep(0.2)
print("the last words", end="")
sys.exit(7)
"""


@pytest.mark.parametrize("rows", [10, 1 << 24])
def test_exit_while_daemon_threads_are_inside(rows, device):
    variables = os.environ | {"SMALT_DEVICE": device}
    command = [sys.executable, "-c", DAEMON, str(rows)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (7, "the last words", "")


FORKS = """
import os, signal, sys, threading, numpy as np, smalt
config = {"encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": int(sys.argv[1]),
                       "base_resolution": 512}, "network": {"n_neurons": 16, "n_hidden_layers": 1}}
model, x = smalt.Model(2, 2, config), np.random.default_rng(0).random((8, 2), np.float32)
def train():
    while model.steps < 200 and not done.is_set():
        model.train_step(x, x)
done = threading.Event()
thread = threading.Thread(target=train)
thread.start()
children = []
for _ in range(4):
    done.wait(0.01)
    if (child := os.fork()) == 0:
        signal.alarm(200)
        model.train_step(x, x)
        twin = smalt.Model(2, 2, config)
        for _ in range(model.steps):
            twin.train_step(x, x)
        os._exit(not np.array_equal(model.params, twin.params))
    children.append(child)
done.set()
thread.join()
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
"""


@pytest.mark.parametrize(("name", "bits"), [("cpu", 17), ("emu", 6)])
def test_a_child_finds_a_busy_model_between_two_steps(name, bits):
    run_python("-Wignore", "-c", FORKS, bits, SMALT_DEVICE=name)


EXIT_DURING_A_RELEASE = """
import threading, time, numpy as np
from smalt import _core
class Owner:
    def __del__(self, sleep=time.sleep):
        releasing.set()
        for _ in range(200):
            sleep(0.001)  # Lets go of the GIL, as a tensor's destructor does.
releasing, X = threading.Event(), np.zeros((1, 1), np.float32)
arrays = [_core.Array.from_pointer(X.ctypes.data, "float32", (1, 1), (1, 1), None, 0, Owner())]
threading.Thread(target=arrays.clear, daemon=True).start()
releasing.wait()
class Late:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)
late = Late()
"""


def test_exit_while_another_thread_releases_an_array():
    run_python("-c", EXIT_DURING_A_RELEASE)
