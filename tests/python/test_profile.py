"""The profiler's tables, traces and counts."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import smalt

EXAMPLES = Path(__file__).parents[2] / "examples"
vincr = smalt.load_kernel(EXAMPLES / "vincr.hpp")
vvadd = smalt.load_kernel(EXAMPLES / "vvadd.hpp")

COUNTED = """
struct Counted {
  smalt::View<const int> x;
  smalt::View<int> total;
  void operator()(smalt::Group& group) const {
    const auto own = group.scratch<int>(group.size());
    own[group.rank()] = 0;
    for (const auto i : group.items(x.size())) own[group.rank()] += x[i];
    group.barrier();
    const int sum = group.sum(own[group.rank()]);
    if (group.rank() == 1) group.atomic_add(total, 0, sum);
  }
};
"""


def test_counts_equal_those_worked_out_on_paper(tmp_path):
    (tmp_path / "counted.hpp").write_text(COUNTED)
    counted, total = smalt.load_kernel(tmp_path / "counted.hpp"), np.zeros(1, np.int32)
    with smalt.use_emulator("3x2", scratch_bytes=64), smalt.profile() as report:
        counted(np.ones(16, np.int32), total, groups=2)
    assert total[0] == 16
    (kernel,) = report.kernels
    # Two groups of six share 16 items, so ranks 0 to 3 take three and ranks 4 and 5 take two. An
    # item is two loads and a store. Each group adds a store, a load and two barriers.
    assert {name: grid.tolist() for name, grid in kernel.counts.items()} == {
        "loads": [[8, 8, 8], [8, 6, 6]],
        "stores": [[5, 5, 5], [5, 4, 4]],
        "atomics": [[0, 2, 0], [0, 0, 0]],
        "barriers": [[4, 4, 4], [4, 4, 4]],
    }
    assert str(report).splitlines()[1].split()[-4:] == ["44", "28", "2", "24"]


def test_the_heat_map_shows_imbalance():
    with smalt.use_emulator("3x2"), smalt.profile() as report:
        for size in 1, 1, 2, 4:
            vincr(np.zeros(size, np.float32), groups=1)
    assert report.kernels[0].heat_map("stores").splitlines() == [
        "VIncr: stores by tile, from 0 to 4; the busiest has 3.00 times the mean",
        "     0  1  2",
        "  0 ██ ▒▒ ░░",
        "  1 ░░ ·· ··",
    ]
    assert report.kernels[0].heat_map() in str(report)
    with pytest.raises(ValueError, match="'flops'"):
        report.kernels[0].heat_map("flops")


def test_launches_are_timed_and_traced(device, tmp_path):
    x = np.zeros(5000, np.float32)
    with smalt.use_device(device):
        vincr(x)
        start = time.perf_counter()
        with smalt.profile() as outer:
            vincr(x, groups=5)
            with smalt.profile() as inner:
                vvadd(x, x, np.empty_like(x))
            vincr(x)
        elapsed = time.perf_counter() - start
        vincr(x)
    assert {(k.name, k.device, k.launches) for k in outer.kernels} == {
        ("VIncr", device, 2),
        ("VVAdd<float>", device, 1),
    }
    assert [kernel.name for kernel in inner.kernels] == ["VVAdd<float>"]
    assert all(bool(kernel.counts) == (device == "emu") for kernel in outer.kernels)
    assert "VVAdd<float>" in str(outer)

    outer.save_trace(tmp_path / "trace.json")
    process, *spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert process["args"]["name"] == device
    assert [span["name"] for span in spans] == ["VIncr", "VVAdd<float>", "VIncr"]
    assert spans[0]["args"]["groups"] == 5
    moments = [moment for span in spans for moment in (span["ts"], span["ts"] + span["dur"])]
    assert (np.diff([0, *moments, elapsed * 1e6]) > 0).all()
    assert sum(s["dur"] for s in spans) == pytest.approx(
        sum(k.seconds for k in outer.kernels) * 1e6
    )


def test_every_thread_is_counted(device):
    def work():
        with smalt.use_device(device):
            for _ in range(400):
                vincr(np.zeros(3, np.float32))

    threads = [threading.Thread(target=work) for _ in range(3)]
    with smalt.profile() as report:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [kernel.launches for kernel in report.kernels] == [1200]


def test_a_report_is_read_after_its_block():
    with smalt.profile() as report, pytest.raises(RuntimeError, match="after the `with` block"):
        str(report)
    assert str(report) == "No kernel was launched."
