"""Runs the tutorial in docs/kernels.md as a reader would, and the examples that it is made of."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

import smalt

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)


def apply_diff(diff, path):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != drop) for drop in "+-")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def test_the_tutorial_prints_what_it_shows(device, tmp_path_factory, monkeypatch, capsys):
    pytest.importorskip("torch", minversion="2.4")
    folder = tmp_path_factory.mktemp("tutorial").resolve()
    shutil.copytree(ROOT / "examples", folder / "examples")
    monkeypatch.chdir(folder)
    examples = "".join(path.read_text() for path in folder.glob("examples/*.hpp"))
    variables = {}
    with smalt.use_device(device):
        for language, text in BLOCKS:
            if language == "cpp":
                assert text in examples
            elif language == "python":
                exec(text, variables)
            elif language == "diff":
                apply_diff(text, folder / "examples/racy_sum.hpp")
            else:
                assert capsys.readouterr().out.replace(str(folder), "...") == text
    assert "report" in variables


def output_of(example, device, capsys):
    with smalt.use_device(device):
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


def test_vincr(device, capsys):
    assert output_of("vincr.py", device, capsys) == "[ 1.  2.  3.  4.  5.  6.  7.  8.  9. 10.]\n"


def test_vvadd(device, capsys):
    torch = pytest.importorskip("torch", minversion="2.4")
    assert output_of("vvadd.py", device, capsys) == "[1.0, 2.0, 3.0, 4.0, 5.0]\ngradcheck: True\n"
    place = device if device.startswith("cuda") and torch.cuda.is_available() else "cpu"
    with smalt.use_device(device):
        for dtype in torch.float32, torch.float16, torch.bfloat16:
            a, b = torch.randn(2, 30, 101, dtype=dtype, device=place).transpose(1, 2)
            assert torch.equal(torch.ops.example.vvadd(a, b), a + b)
        a, b = torch.randn(2, 7, dtype=torch.float64, device=place, requires_grad=True)
        assert torch.autograd.gradcheck(torch.ops.example.vvadd, (a, b))


def test_racy_sum(capsys):
    assert output_of("racy_sum.py", "cpu", capsys) == "499500\n"
    with smalt.use_emulator("16x8"), pytest.raises(RuntimeError, match="data race"):
        output_of("racy_sum.py", "emu", capsys)
