"""smalt selftest."""

import os

import numpy as np
import pytest

import smalt
from smalt._devices import resolve_device
from smalt._selftest import Case, check, clustering, networks, warm_up
from smalt.cli import main, selftest


@pytest.fixture
def tuned_device(device):
    if device == "emu":
        pytest.skip("the emulator has no tuned kernels")
    return device


def test_a_case_compares_tuned_kernels_with_portable_ones(tuned_device):
    cases, found = [networks.CASES[1], clustering.CASES[1]], resolve_device(tuned_device)
    ended = []
    warm_up(cases, found, lambda: ended.append(True))
    assert len(ended) == 2 * len(cases)
    for case in cases:
        outcome = check(case, found)
        assert not outcome.problem
        assert min(outcome.seconds, outcome.portable_seconds) > 0
        assert outcome.variants or not tuned_device.startswith(("cpu", "cuda"))


@pytest.mark.slow
def test_every_case_passes(tuned_device, capsys):
    options = ["--smaller-gpus"] * tuned_device.startswith("cuda")
    assert main(["selftest", "--device", tuned_device, *options]) == 0
    rows = {line[:32].strip(): line for line in capsys.readouterr().out.splitlines()}
    assert "All passed." in rows
    assert " ms " in rows["MLP of 64, auto"]
    assert " ms " in rows["attention, bfloat16"]
    assert "none is tuned" not in rows["second derivatives"]


def test_wrong_answers_and_errors_are_failures():
    def off_by(error):
        return lambda _: [np.ones(4), np.ones(4) + (0 if smalt.settings.portable else error)]

    cases = [Case(str(error), off_by(error), 1e-2) for error in (1e-3, 0.1, np.nan)]
    x, labels = np.eye(3), np.array([0, 1, 1])
    cases.append(Case("labels", lambda _: clustering._require_nearest(x, x, labels), 0))
    assert [check(case, smalt.devices()[0]).problem for case in cases] == [
        "",
        "off by 0.1, where 0.01 is allowed",
        "off by nan, where 0.01 is allowed",
        "RuntimeError: 1 of 3 labels are not those of the nearest centre",
    ]


def test_a_process_that_dies_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(selftest.sys, "executable", "false")
    assert main(["selftest", "--device", "cpu", "--no-torch"]) == 1
    assert "FAILED: the process ended with status 1" in capsys.readouterr().out


def test_a_case_that_crashes_or_hangs_is_named_and_the_rest_run(tmp_path):
    (tmp_path / "faulty.py").write_text("""
import os, signal, time
from smalt._selftest import Case

def crash(device):
    os.write(2, b"lost the device")
    os._exit(3)

def hang(device):
    if signal.alarm(0):  # Spares the test the wait, if there is a limit.
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
        time.sleep(600)

CASES = [Case("a crash", crash, 0), Case("a hang", hang, 0), Case("right", lambda _: [1.0], 0)]
""")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    outcomes = selftest._outcomes(
        resolve_device("cpu"), ["faulty"], PYTHONPATH=path, SMALT_NUM_THREADS="1"
    )
    assert [(outcome.name, outcome.problem) for outcome in outcomes] == [
        ("all cases at once", "the process ended with status 3\nlost the device"),
        ("a crash", "the process ended with status 3\nlost the device"),
        ("a hang", "no result within 300 seconds"),
        ("right", ""),
    ]


def test_only_an_nvidia_gpu_has_smaller_ones(capsys):
    assert main(["selftest", "--device", "cpu", "--smaller-gpus"]) == 1
    assert "needs an NVIDIA GPU, but the device is cpu" in capsys.readouterr().err
