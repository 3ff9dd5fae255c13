"""The examples learn and draw, and the benchmarks' models are right."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from smalt import _core
from smalt._bench import _jobs
from smalt._bench._fields import check_step

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", ["fit_sdf.py"])
def test_example(name, place, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "picture.png"
    monkeypatch.setattr(sys, "argv", [name, "-o", str(picture), "--steps=40", "--size=24"])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    first, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first / 2
    with Image.open(picture) as image:
        pixels = np.asarray(image)
    assert pixels.shape == (24, 48, 3)
    assert pixels[:, :24].std() > 10


@pytest.mark.parametrize("name", ["nerfacto", "sdf"])
def test_benchmark_models_agree_with_float32(name, place):
    check_step(name, place)


def test_the_pde_is_solved(place, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "picture.png"
    options = ["-o", str(picture), "--steps=100", "--points=128", "--size=24"]
    monkeypatch.setattr(sys, "argv", ["solve_pde.py", *options])
    runpy.run_path(str(EXAMPLES / "solve_pde.py"), run_name="__main__")
    errors = re.findall(r"^(Smalt|torch.nn): .* s, error ([\d.e-]+)", capsys.readouterr().out, re.M)
    assert [name for name, error in errors if float(error) < 0.1] == ["Smalt", "torch.nn"]
    with Image.open(picture) as image:
        pixels = np.asarray(image).astype(int)
    assert pixels[:, :24].std() > 10 > abs(pixels[:, :24] - pixels[:, 24:]).mean()


def test_a_job_of_the_benchmark_checks_its_answer(place, monkeypatch):
    job, device = replace(_jobs.JOBS["pinn"][2], log2_rows=11), _core.find_device(place)
    (result,) = _jobs.time_job("pinn", job, device, peers=True)
    assert min(result.seconds, result.peers["torch.nn"]) > 0
    monkeypatch.setattr(
        _jobs.Module, "derivatives", lambda self, x, order: [self(x)[..., None] + 1] * 3
    )
    with pytest.raises(RuntimeError, match="benchmark's loss is wrong"):
        list(_jobs.time_job("pinn", job, device, peers=False))
