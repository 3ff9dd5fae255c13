"""The radiance field in examples/nerf: its reader, its kernels, and that it learns."""

import importlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import smalt

FOLDER = Path(__file__).parents[2] / "examples" / "nerf"
LENS = {"w": 12, "h": 8, "fl_x": 20, "fl_y": 22, "cx": 5, "cy": 4.5, "k1": 0.3, "p2": 0.02}
# At (4, 0, 0), facing the origin, with z up.
POSE = [[0, 0, 1, 4], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]


@pytest.fixture(scope="module")
def nerf():
    names = ("scene", "field", "still_life", "train")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


def write_scene(folder, common, names, file="transforms.json", absent=()):
    """Each picture is 6 x 4."""
    random = np.random.default_rng(0)
    for name in names:
        if name not in absent:
            picture = Image.fromarray(random.integers(256, size=(4, 6, 4), dtype=np.uint8))
            picture.save((folder / name).with_suffix(".png"))
    frames = [{"file_path": name, "transform_matrix": POSE} for name in names]
    (folder / file).write_text(json.dumps({"frames": frames} | common))
    return folder


def test_instant_ngp_s_form(nerf, tmp_path, capsys):
    names = [f"{number}.png" for number in range(19, 9, -1)]
    write_scene(tmp_path, LENS | {"aabb_scale": 4}, names, absent=["12.png"])
    scene = nerf.scene.read_scene(tmp_path)
    assert "skipping 1 of 10 frames, which have no picture" in capsys.readouterr().err
    assert (scene.held_out.names, len(scene.training.names), scene.side) == (["10", "19"], 7, 4)
    axes, halved = [0, 1, 0, 0, 0, -1, -1, 0, 0, 1.32, 0, 0], [6, 4, 10, 11, 2.5, 2.25]
    assert_allclose(scene.training.cameras[0], [*axes, *halved, 0.3, 0, 0, 0, 0.02], 1e-6)


def test_blender_s_form(nerf, tmp_path):
    for part, names in (("train", ["./a", "./b"]), ("test", ["./c"])):
        write_scene(tmp_path, {"camera_angle_x": np.pi / 2}, names, f"transforms_{part}.json")
    scene = nerf.scene.read_scene(tmp_path)
    assert (scene.training.names, scene.held_out.names, scene.side) == (["a", "b"], ["c"], 1)
    assert_allclose(scene.held_out.cameras[0, 12:18], [6, 4, 3, 3, 3, 2], 1e-6)
    with Image.open(tmp_path / "c.png") as picture:
        assert_array_equal(scene.held_out.pictures[0], picture)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frames": None}, 'no list of "frames"'),
        ({"frames": [{"file_path": "gone"}]}, "names no picture that exists, such as gone"),
        ({"frames": [{"file_path": "a.png"}]}, "frame 0: transform_matrix is None"),
        ({"frames": [{"file_path": "transforms.json"}]}, "cannot identify image file"),
        ({"aabb_scale": 3}, "aabb_scale is 3; give a power of two"),
        ({"fl_x": None, "fl_y": None}, "no focal length"),
        ({"fl_x": None, "camera_angle_x": 60}, "camera_angle_x is 60; give .* radians"),
        ({"k1": "much"}, "k1 is 'much'; give a finite number"),
        ({"w": 8, "h": 12}, "its picture is 6 x 4, but w and h say 8 x 12"),
        ({"camera_model": "OPENCV_FISHEYE"}, "undistort the pictures first"),
    ],
)
def test_a_bad_scene_is_explained(change, message, nerf, tmp_path):
    with pytest.raises(ValueError, match=message):
        nerf.scene.read_scene(write_scene(tmp_path, LENS | change, ["a.png", "b.png"]))


@pytest.fixture
def make_field(nerf, device, tmp_path):
    """Tiny fields with two cascades, some empty cells, and densities from faint to opaque."""
    scene = nerf.scene.read_scene(write_scene(tmp_path, LENS | {"aabb_scale": 2}, ["a", "b", "c"]))
    settings = nerf.field.Settings(
        samples=48, candidates=160, steps_per_ray=64, cells=4, period=8, levels=2, log2_entries=6
    )

    def make():
        field = nerf.field.RadianceField(scene, settings, deterministic=True)
        random, params = np.random.default_rng(0), field.geometry.params.copy()
        params[-256:] = random.normal(0, 20, 256)
        field.geometry.params = params
        field.cells[:] = np.where(random.random(len(field.cells)) < 0.5, 9, -1).astype("f")
        field.tallies[0] = 12, 0
        return field

    with smalt.use_device(device):
        yield make


def check_rays(field):
    """Seen through the lens, each passes through the middle of its pixel."""
    rays, pixels = field.rays.numpy()[:12], field.ray_pixels.numpy()[:12] % 24
    x, y = -rays[:, 4] / rays[:, 3], rays[:, 5] / rays[:, 3]
    r2 = x * x + y * y
    assert_allclose(10 * (x * (1 + 0.3 * r2) + 0.02 * (r2 + 2 * x * x)) + 2, pixels % 6, atol=1e-4)
    assert_allclose(11 * (y * (1 + 0.3 * r2) + 0.04 * x * y) + 1.75, pixels // 6, atol=1e-4)


def expected_samples(field, ray, cells):
    """The points and reaches of a ray's candidates, and how many of them light reaches."""
    row = field.rays.numpy()[ray].astype(np.float64)
    reaches = row[6] * (1 + field.growth) ** np.arange(200)
    reaches = reaches[reaches < row[7]]
    points = row[:3] + row[3:6] * (reaches[:, None] - 1)
    cascades = (abs(points).max(1) > 0.5).astype(int)
    x, y, z = (4 * (points / 2 ** cascades[:, None] + 0.5)).astype(int).T
    occupied = cells.reshape(2, 4, 4, 4)[cascades, z, y, x] >= 0
    return points[occupied], reaches[occupied]


def check_samples(field, cells):
    cast, (marched, candidates), (lit, rows) = field.tallies.numpy()
    starts, counts = field.samples.starts.numpy(), field.samples.counts.numpy()
    densities = np.exp(field.candidates.features.numpy()[:, 0].clip(max=15))
    first = 0
    for ray in range(lit):
        points, reaches = expected_samples(field, ray, cells)
        depths = np.cumsum(densities[first : first + len(points)] * field.growth * reaches)
        first, count = first + len(points), min(np.searchsorted(depths, 7) + 1, len(points))
        assert (starts[ray], counts[ray]) == (counts[:ray].sum(), count)
        assert_allclose(
            field.samples.points.numpy()[starts[ray] :][:count], points[:count], 0, 1e-4
        )
    # Both buffers overflowed, some rays ended early, and the next step will cast fewer.
    assert 1 < lit < marched < 12
    assert rows == counts[:lit].sum() < first
    assert cast[0] == min(160 * marched // candidates, 48 * lit // rows)


def check_gradients(field, backgrounds):
    """Against autograd in float64, with the spread as a sum over every pair."""
    rays, settings = int(field.tallies[2, 0]), field.settings
    logs, colours, reaches = (
        torch.tensor(values).double().requires_grad_()
        for values in (
            field.samples.features.numpy()[:, 0],
            field.colours.numpy(),
            field.samples.reaches.numpy(),
        )
    )
    targets = torch.tensor(field.pixels.numpy()[field.ray_pixels.numpy()[:rays]] / 255)
    loss = 0
    for ray, background in enumerate(torch.tensor(backgrounds[:rays])):
        own = slice(start := int(field.samples.starts[ray]), start + int(field.samples.counts[ray]))
        thickness = logs[own].clamp(max=15).exp() * field.growth * reaches[own]
        weights = (thickness - thickness.cumsum(0)).exp() * (1 - (-thickness).exp())
        rendered = weights @ colours[own] + (1 - weights.sum()) * background
        error = (rendered - torch.lerp(background.double(), targets[ray, :3], targets[ray, 3])) ** 2
        assert float(field.errors[ray]) == pytest.approx(error.mean().item(), 1e-4)
        gaps = (reaches[own].log() - reaches[own, None].log()).abs()
        loss = loss + (error.mean() + settings.spread_weight * weights @ gaps @ weights) / rays
    damping = ((reaches.detach() - 1) / (settings.damping * field.distance)).clamp(max=1) ** 2
    for_logs, for_colours = torch.autograd.grad(loss, (logs, colours))
    assert_allclose(field.gradients.numpy()[:, 0], for_logs * damping, 1e-3, 1e-6)
    assert_allclose(field.colour_gradients.numpy(), for_colours * damping[:, None], 1e-3, 1e-7)


BACKGROUNDS = """
struct Draw {
  smalt::RandomSource source;
  smalt::Output<float, 2> colours;
  void operator()(smalt::Group& group) const {
    for (const auto ray : group.items(colours.size(0))) {
      auto random = source.generator(ray);
      for (int channel = 0; channel < 3; ++channel) colours(ray, channel) = random.uniform();
    }
  }
};"""


def test_a_step_s_kernels(make_field):
    field = make_field()
    cells = field.cells.numpy()
    field.train_step()
    check_rays(field)
    check_samples(field, cells)
    backgrounds = np.empty((12, 3), np.float32)
    smalt.Kernel.from_source(BACKGROUNDS)(smalt.RandomSource(0, launches=1), backgrounds)
    check_gradients(field, backgrounds)
    probed = np.exp(field.probed.numpy()[:, 0].clip(max=15))
    cells[::8] = np.where(cells[::8] < 0, -1, np.maximum(9 * field.settings.decay, probed))
    assert_allclose(field.cells.numpy(), cells, 1e-5)


def test_replays_give_the_bits_of_calls(make_field):
    replayed, called = make_field(), make_field()
    step = smalt.record(replayed.train_step)
    replayed.set_learning_rate(0.1)
    step()
    for count in range(3):
        called.set_learning_rate(0.1 if count == 2 else called.settings.learning_rate)
        called.train_step()
    assert (replayed.geometry.steps, replayed.colour.steps) == (3, 3)
    assert_array_equal(replayed.geometry.params, called.geometry.params)
    assert_array_equal(replayed.cells.numpy(), called.cells.numpy())


def test_the_program_learns_its_made_up_scene(nerf, device, tmp_path, monkeypatch, capsys):
    with smalt.use_device(device):
        is_emulated = smalt.empty(0).device.kind == "emulator"
        size, steps = (2, 2) if is_emulated else (24, 200)
        small = nerf.field.Settings(2048, 4096, 64, cells=16, period=8, levels=4, log2_entries=12)
        monkeypatch.setitem(nerf.train.PLANS, "cpu", (small, 0, 0))
        options = ["-o", str(tmp_path), f"--steps={steps}", f"--size={size}", "--views=1"]
        monkeypatch.setattr(sys, "argv", ["train.py", *options])
        nerf.train.main()
    score = float(re.search(r"held-out views: ([\d.]+) dB", capsys.readouterr().out)[1])
    with Image.open(tmp_path / "000-view-04.png") as image:
        drawn, truth = np.hsplit(np.asarray(image) / 255, 2)
    assert score == pytest.approx(-10 * np.log10(np.square(drawn - truth).mean()), abs=0.2)
    assert is_emulated or np.square(drawn - truth).mean() < truth.var() / 3
