"""The long benchmarks' arithmetic and checks. Where a time matters, the clock is a stand-in."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import smalt
from smalt import _core
from smalt._bench import ON_REQUEST, Result, kmeans, networks, scale, sweep, waits, workloads
from smalt.cli import bench, main

CPU = _core.find_device("cpu")


def test_long_workloads_run_only_when_named(monkeypatch):
    ran = []
    stand_ins = {name: lambda *_, name=name: ran.append(name) or [] for name in workloads()}
    monkeypatch.setattr(bench, "workloads", lambda: stand_ins)
    assert main(["bench", "--device", "cpu", "--no-peers"]) == 0
    assert set(stand_ins) - set(ran) == set(ON_REQUEST)
    assert main(["bench", "waits", "--device", "cpu", "--no-peers"]) == 0
    assert ran[-1] == "waits"


def test_the_sweep_divides_each_time_by_its_work(monkeypatch):
    """Every shape takes as long as its weights alone would, but for one cliff."""

    def time_model(name, problem, rows, device, rounds):
        widths = [problem.inputs, *[problem.width] * problem.depth, problem.outputs]
        seconds = rows * np.dot(widths[:-1], widths[1:]) * (3 if problem.width == 48 else 1)
        yield Result(name, "infer", "bfloat16", seconds * 1e-11)

    monkeypatch.setattr(networks, "time_model", time_model)
    rows = list(workloads()["sweep-networks"](CPU, False))
    costs = {row.size: row.notes["cost against mlp64"] for row in rows}
    assert costs.pop("48 → 48 x 4 → 48, bfloat16") == 3
    assert set(costs.values()) == {1}
    assert rows[0].notes["GFLOP/s"] == 200


def test_a_network_of_the_sweep_checks_its_answer(monkeypatch):
    case = replace(sweep.CASES["63-to-3"], rows=(101, 101))
    assert [result.task for result, _ in case.measure(CPU)] == ["train", "infer"]
    monkeypatch.setattr(networks, "to_numpy", lambda array: np.zeros(array.shape))
    with pytest.raises(RuntimeError, match="got its outputs wrong"):
        list(case.measure(CPU))


@pytest.mark.parametrize("name", ["table-weights", "table-float64"])
def test_a_clustering_of_the_sweep_checks_its_answer(name, monkeypatch):
    case = replace(sweep.CASES[name], rows=(4096, 4096))
    monkeypatch.setattr(kmeans, "iteration_seconds", lambda *_: 1)
    ((result, work),) = case.measure(CPU)
    assert result.size.endswith(name.removeprefix("table-"))
    assert work.flops == 2 * 4096 * 14 * 127
    monkeypatch.setattr(kmeans, "_nearest", lambda X, _: (np.zeros(len(X)), 1))
    with pytest.raises(RuntimeError, match="labels differ"):
        list(case.measure(CPU))


def test_a_peer_that_fails_does_not_lose_the_row(monkeypatch, tmp_path):
    from smalt._bench import _fields, _jobs

    (tmp_path / "tinycudann.py").write_text("raise OSError('built for\\nanother GPU')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tinycudann", raising=False)
    assert _fields.has_tinycudann("cuda:0")
    monkeypatch.setattr(_jobs, "has_tinycudann", lambda _: True)
    job = _jobs.Job(8, 4, 11, _fields.mlp_config(16, 1), tasks=("train",), against_tcnn=True)
    (row,) = _jobs.time_job("small", job, CPU, True)
    assert list(row.peers) == ["torch.nn"]
    assert row.notes == {"tiny-cuda-nn failed": "OSError: built for another GPU"}


def test_the_stand_in_for_tinycudann_is_no_peer(monkeypatch):
    from smalt._bench import _fields

    monkeypatch.delitem(sys.modules, "tinycudann", raising=False)
    monkeypatch.syspath_prepend(Path(smalt.__file__).with_name("_startup"))
    assert not _fields.has_tinycudann("cuda:0")
    monkeypatch.setitem(sys.modules, "tinycudann", _fields.tcnn)
    assert not _fields.has_tinycudann("cuda:0")


def test_a_training_step_takes_no_more_memory_for_more_rows():
    half, whole = (row.notes["peak KiB"] for row in waits.PARTS["step memory"](CPU, False))
    assert 0 < whole <= half


def test_calls_are_timed_on_each_kind_of_array():
    sizes = [row.size for row in waits.PARTS["calls"](CPU, False)]
    assert [size.rpartition(" ")[2] for size in sizes] == ["NumPy"] * 3 + ["PyTorch"] * 3


def test_a_streamed_pass_is_compared_with_its_halves(monkeypatch):
    times = iter([0.011, 0.004])
    monkeypatch.setattr(kmeans, "iteration_seconds", lambda *_: next(times))
    monkeypatch.setattr(waits, "_upload_seconds", lambda *_: 0.010)
    result = waits.streamed_pass(kmeans.mixture(4096, 8), 4, 100 << 10, CPU)
    assert result.notes["share of the shorter that is hidden"] == 0.75


def scaling_with_clock(monkeypatch, power):
    """A job takes its rows to this power, on a machine that slows down all the time."""
    drift = iter(np.linspace(1, 3, 1000))

    def seconds_of(call):
        (rows,) = call.args
        return (rows.stop - rows.start) ** power * next(drift)

    monkeypatch.setattr(scale, "seconds_of", seconds_of)
    return list(scale.scaling(CPU, False, usual=4000))


def test_scaling_ignores_drift(monkeypatch):
    rows = scaling_with_clock(monkeypatch, 1)
    assert [row.notes["time against a tenth of the rows"] for row in rows] == [10, 10, 10]


def test_scaling_fails_on_time_that_grows_faster_than_the_rows(monkeypatch):
    with pytest.raises(RuntimeError, match=r"grow faster than their rows: train.*fit.*streamed"):
        scaling_with_clock(monkeypatch, 1.05)


def test_scaling_fails_on_memory_that_grows_faster_than_the_rows(monkeypatch):
    class Wasteful(smalt.Model):
        def train_step(self, x, y):
            _core.Array.empty(CPU, [len(x), len(x)], "uint8")
            return super().train_step(x, y)

    monkeypatch.setattr(scale, "Model", Wasteful)
    with pytest.raises(RuntimeError, match="grow faster than their rows: train"):
        scaling_with_clock(monkeypatch, 1)
