"""Replays give the bits of the same calls made one by one."""

import contextlib
import gc
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalt
from smalt._devices import resolve_device

EXAMPLES = Path(__file__).parents[3] / "examples"
vincr = smalt.load_kernel(EXAMPLES / "vincr.hpp")
DECAYING = {
    "otype": "ExponentialDecay",
    "decay_start": 3,
    "decay_interval": 2,
    "decay_base": 0.5,
    "nested": {"otype": "Adam", "learning_rate": 1e-2},
}
CONFIG = {
    "encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 6},
    "network": {"n_neurons": 16, "n_hidden_layers": 1},
    "optimizer": {"otype": "EMA", "nested": DECAYING},
}


def batch(seed, rows=24):
    values = np.random.default_rng(seed).random((rows, 3), np.float32)
    return values[:, :2].copy(), values[:, 2:].copy()


HOST = batch(0)[0]


def make_model(device, config=CONFIG):
    return smalt.Model(2, 1, config, device, deterministic=True)


@pytest.fixture(params=["device", "host"])
def place(request, device):
    """Puts values where the test wants its arrays."""
    with smalt.use_device(device):
        yield smalt.array if request.param == "device" else np.array


def test_replays_train_as_calls_do(device, place, variant):
    recorded, plain = make_model(device), make_model(device)
    x, y = map(place, batch(0))
    graph = smalt.record(lambda: (recorded.train_step(x, y), recorded(x)))
    for _ in range(2):
        plain.train_step(*batch(0))
    for seed in range(1, 7):
        x[:], y[:] = batch(seed)
        if seed == 4:  # Ordinary calls may come between.
            recorded.train_step(x, y)
        else:
            loss, prediction = graph()
        expected = plain.train_step(*batch(seed))
    assert (recorded.steps, float(loss)) == (8, float(expected))
    assert_array_equal(recorded.params, plain.params)
    assert_array_equal(np.asarray(prediction), plain(batch(6)[0]))


def test_a_replay_runs_no_python_and_is_one_launch_where_there_are_graphs(device):
    x, calls = smalt.zeros(5, device=device), []
    graph = smalt.record(lambda: calls.append([vincr(x) for _ in range(3)]))
    with smalt.profile() as report:
        graph()
    launched = [(kernel.name, kernel.launches) for kernel in report.kernels]
    details = dict(smalt._core.device_details(smalt._core.find_device(device)))
    has_graphs = device.startswith("cuda") or details.get("graphs") == "yes"
    assert launched == [("Graph", 1) if has_graphs else ("VIncr", 3)]
    assert (len(calls), x.numpy().tolist()) == (2, [9] * 5)


def test_a_graph_keeps_what_it_uses_and_then_lets_go(device, place):
    found = resolve_device(device)
    gc.collect()
    found.synchronize()
    before = smalt._core.memory_stats(found).in_use
    model, x = make_model(device), place(batch(0)[0])
    graph, expected = smalt.record(lambda m=model, x=x: m(x)), np.asarray(model(x))
    source = weakref.ref(x)
    del model, x
    smalt.empty_cache()
    litter = [smalt.array(np.full(2**size, np.nan, np.float32)) for size in range(4, 14)]
    graph.result[:] = 0
    assert_array_equal(np.asarray(graph()), expected)
    del graph, litter
    found.synchronize()
    assert source() is None
    assert smalt._core.memory_stats(found).in_use == before


def test_a_step_may_slice_host_arrays_and_chain_host_results(device):
    model, x = smalt.Model(2, 2, CONFIG, device), batch(0)[0]

    def step():
        return model(model(x[4:])[1:])

    graph = smalt.record(step)
    x += 0.25
    assert_array_equal(graph(), step())


def test_a_step_may_clear_an_array(device):
    x = smalt.zeros(4, device=device)
    graph = smalt.record(lambda: (x[:2].copy_from(0.0), x[3:].copy_from(0), vincr(x)))
    graph()
    assert x.numpy().tolist() == [1, 1, 3, 1]


def test_a_step_reuses_its_scratch_memory():
    found, x = resolve_device("cpu"), smalt.zeros(1 << 16, device="cpu")

    def step():
        for _ in range(50):
            vincr(smalt.zeros(x.shape, device="cpu"))

    before = smalt._core.memory_stats(found).in_use
    graph = smalt.record(step)
    assert smalt._core.memory_stats(found).in_use - before == 4 * x.size
    graph()


def test_a_codebook_is_recorded(device, place):
    random = np.random.default_rng(0)
    centres, rows = random.random((9, 4), np.float32), random.random((2, 6, 4), np.float32)
    codebook, x = smalt.Codebook(centres), place(rows[0])
    graph = smalt.record(lambda: codebook.search(x, k=2))
    x[:] = rows[1]
    distances = np.linalg.norm(np.float64(rows[1][:, None]) - centres, axis=2)
    assert_array_equal(np.asarray(graph()[1]), distances.argsort()[:, :2])


def test_replays_report_a_stall(device):
    model = make_model(device, {"network": {"n_neurons": 16, "n_hidden_layers": 0}})
    x, y = (smalt.array(values, device=device) for values in batch(0, rows=1))
    graph = smalt.record(lambda: model.train_step(x, y))
    y[:] = np.nan
    with pytest.raises(FloatingPointError, match="row 0 of y"):
        float([graph() for _ in range(110)][-1])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, x, y: float(model.train_step(x, y)), "reads a result"),
        (lambda model, x, y: model.params, "reads a result"),
        (lambda model, x, y: x.copy_from(1), "copies values from the host"),
        (lambda model, x, y: model(np.zeros((3, 2))), "x must first be converted"),
        (lambda model, x, y: model([[0, 0]]), "x must first be converted"),
        (lambda model, x, y: model(batch(0)[0][::-1]), "x must first be copied"),
        (lambda model, x, y: model(batch(0)[0]), "x is another NumPy array in each call"),
        (lambda model, x, y: model.backward(HOST, model(HOST) - 1), "dy is another NumPy array"),
        (lambda model, x, y: vincr(np.zeros(2, np.float32)), "is another NumPy array"),
        (lambda model, x, y: smalt.record(lambda: model(x)), "graph of its own"),
    ],
)
def test_what_a_replay_could_not_do_is_named(device, step, message):
    model = make_model(device)
    x, y = (smalt.array(values, device=device) for values in batch(0, rows=3))
    with pytest.raises(RuntimeError, match=rf"test_recording.py:\d+, `\(lambda .*{message}"):
        smalt.record(lambda: step(model, x, y))
    assert np.isfinite(float(model.train_step(x, y)))


def test_steps_that_make_no_sound_graph_are_refused():
    torch = pytest.importorskip("torch")
    on_cpu, on_emu = smalt.zeros(2, device="cpu"), smalt.zeros(2, device="emu")
    tensor = torch.zeros(2)

    def careless():
        with contextlib.suppress(RuntimeError):
            on_cpu.numpy()
        vincr(on_cpu)

    with pytest.raises(RuntimeError, match="ignored an error"):
        smalt.record(careless)
    with pytest.raises(RuntimeError, match="runs on emu, and the step began on cpu"):
        smalt.record(lambda: (vincr(on_cpu), vincr(on_emu)))
    with pytest.raises(RuntimeError, match=r"tensor.mul_\(2\).* runs aten.mul_.* on a cpu tensor"):
        smalt.record(lambda: (vincr(tensor), tensor.mul_(2)))
    with pytest.raises(ValueError, match="no work"):
        smalt.record(lambda: None)


def test_other_threads_go_on_unrecorded():
    mine, theirs = smalt.zeros(1, device="cpu"), smalt.zeros(1, device="cpu")

    def step():
        thread = threading.Thread(target=lambda: (vincr(theirs), theirs.numpy()))
        thread.start()
        thread.join()
        vincr(mine)

    smalt.record(step)()
    assert (float(mine), float(theirs)) == (3, 2)


def test_tensors_are_replayed_in_their_stream_s_order():
    torch = pytest.importorskip("torch")
    on_gpu = torch.cuda.is_available()
    model = make_model("cuda:0" if on_gpu else "cpu")
    with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
        x = torch.zeros(24, 2, device=model.device.name)
        graph = smalt.record(lambda: model(x))
        if on_gpu:
            torch.cuda._sleep(50_000_000)
        x += 0.5
        assert torch.equal(graph().clone(), model(x))


def test_the_emulator_checks_replays():
    gather = smalt.Kernel.from_source("""
        struct Gather {
          smalt::View<const int> index;
          smalt::View<int> x;
          void operator()(smalt::Group& group) const {
            for (auto i : group.items(1)) x[index[i]] += 1;
          }
        };""")
    with smalt.use_emulator():
        index, x = smalt.zeros(1, "int32"), smalt.zeros(4, "int32")
        graph = smalt.record(lambda: gather(index, x))
        index[0] = 4
        with pytest.raises(RuntimeError, match=r"index 4 of 'x'\n.*<source>:6\n +for \(auto i"):
            graph()
