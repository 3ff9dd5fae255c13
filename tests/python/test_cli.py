"""The smalt command."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import images

import smalt
from smalt.cli import main

CHINA = Path(images.__path__[0]) / "china.jpg"
RAMP = np.add.outer(np.linspace(0, 0.3, 12), np.linspace(0, 0.7, 20))
COLOURS = np.uint8(255 * np.stack([RAMP, 1 - RAMP, RAMP**2, 0.5 + RAMP / 2], -1))


def fit(source, output, *options):
    return main(["fit-image", str(source), "-o", str(output), "--device", "cpu", *options])


def test_devices(capsys):
    assert main(["devices", "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert [found["name"] for found in listing["devices"]] == [d.name for d in smalt.devices()]
    assert listing["auto"] != "emu"
    assert all(backend["reason"] for backend in listing["missing"])


def test_use_device_changes_what_auto_means(monkeypatch):
    monkeypatch.setenv("SMALT_DEVICE", "cpu")
    with smalt.use_device("emu"):
        assert smalt.Model(1, 1, {}).device.name == "emu"
    assert smalt.Model(1, 1, {}).device.name == "cpu"


def test_bench(capsys):
    assert main(["bench", "mlp64-small", "--device", "cpu", "--json", "--no-peers"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["task"] for row in rows] == ["train", "infer"]
    assert main(["bench", "mlp65"]) == 1
    assert "unknown workload 'mlp65'; choose from" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", [d.name for d in smalt.devices() if d.name == "cpu" or d.kind == "gpu"]
)
def test_a_photograph_reaches_33_5_decibels_in_300_steps(name, tmp_path, capsys):
    assert fit(CHINA, tmp_path / "out.png", "--steps", "300", "--device", name) == 0
    drawn, true = (np.asarray(Image.open(path), float) for path in (tmp_path / "out.png", CHINA))
    psnr = 10 * np.log10(255**2 / np.mean((drawn - true) ** 2))
    assert psnr >= 33.5
    output = capsys.readouterr()
    assert abs(float(re.search(r"PSNR (\S+) dB", output.out)[1]) - psnr) < 0.1
    assert "steps/s" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.png -o out.png", "cannot read the image 'none.png': No such file"),
        ("bad.json -o out.png", "it is not a picture"),
        ("cut.jpg -o out.png", "truncated"),
        ("in.png -o out.xyz", "end its name in .png"),
        ("in.png -o nowhere/out.png", "cannot write 'nowhere/out.png'"),
        ("in.png -o out.png --save nowhere/model", "cannot write 'nowhere/model'"),
        ("in.png -o out.png --save .", "cannot write '.'"),
        ("in.png -o dangling.png", "cannot write 'dangling.png'"),
        ("square.png -o out.ico", "ICO cannot hold this picture of 40 x 40 pixels"),
        ("wide.png -o out.webp", "WEBP cannot hold this picture of 66000 x 1 pixels"),
        ("wide.png -o out.gif", "GIF cannot hold"),
        ("tall.png -o out.jpg", "JPEG cannot hold"),
        ("in.png -o in.png", "would be lost"),
        ("in.png -o out.png --batch 0", "--batch is 0"),
        ("in.png -o out.png --device tpu", "unknown device 'tpu'"),
        ("in.png -o out.png --config bad.json", 'loss.otype is "L3"; choose from L2'),
    ],
)
def test_bad_input_gets_one_line_before_training(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(COLOURS).save("in.png")
    Image.new("L", (40, 40)).save("square.png")
    Image.new("L", (66_000, 1)).save("wide.png")
    Image.new("L", (1, 66_000)).save("tall.png")
    Path("dangling.png").symlink_to("nowhere/out.png")
    Path("bad.json").write_text('{"loss": {"otype": "L3"}}')
    Path("cut.jpg").write_bytes(CHINA.read_bytes()[:20_000])
    assert main(["fit-image", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(Path().glob("out.*"))


@pytest.mark.parametrize(("steps", "message"), [(5, "all 5 steps were skipped"), (300, "in a row")])
def test_training_that_does_nothing_fails(steps, message, tmp_path, monkeypatch, capsys):
    """Cross entropy takes the logarithm of outputs, of which some are negative."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(COLOURS).save("in.png")
    Path("config.json").write_text('{"loss": {"otype": "CrossEntropy"}}')
    options = f"--config config.json --steps {steps} --batch 64 --save out.safetensors"
    assert fit("in.png", "out.png", *options.split()) == 1
    assert re.search(f"smalt: error: .*{message}", capsys.readouterr().err)
    assert not list(Path().glob("out.*"))
