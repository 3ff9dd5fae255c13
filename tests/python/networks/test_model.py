"""Model's arrays, errors and files."""

import copy
import json
import pickle
import re
import resource
import signal

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import smalt
from networks.support import DATA, config, error, grid, is_emulated, mlp, uniform
from smalt import _core

SMALL = config(mlp(16, 1))


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_any_layout_and_float_type(precision, device):
    model = smalt.Model(32, 8, SMALL, device, precision)
    x, y = np.floor(uniform(70, 32) * 128) / 128, np.floor(uniform(70, 8) * 128) / 128
    outputs, gradient = model(x), model.gradients(x, y)
    place = device if device.startswith("cuda") else "cpu"
    for arrange in (
        lambda a: a.astype(np.float64),
        lambda a: a.astype(">f4"),
        lambda a: a.tolist(),
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: torch.tensor(a, device=place, dtype=torch.bfloat16),
        lambda a: torch.tensor(a, device=place, dtype=torch.float16, requires_grad=True),
        lambda a: torch.tensor(np.pad(a, ((0, 0), (1, 2))), device=place)[:, 1:-2],
        lambda a: torch.tensor(a.T.copy(), device=place).double().T,
        lambda a: torch.nn.Parameter(torch.tensor(a, device=place)),
        lambda a: torch.tensor(-1j * a, device=place).conj().imag,  # Its negation is only a flag.
    ):
        given = arrange(x)
        result = model(given)
        assert getattr(result, "device", "cpu") == getattr(given, "device", "cpu")
        assert torch.is_tensor(result) == torch.is_tensor(given)
        # A GPU orders the columns to suit each layout, which moves roundings.
        assert error(result, outputs) < 1e-3
        assert error(model.gradients(given, arrange(y)), gradient) < 2e-3
    out = torch.zeros(70, 16, dtype=torch.float16, device=place)
    model(x, out=out[:, 8:])
    assert error(out[:, 8:], outputs) < 1e-3
    assert not out[:, :8].any()


def test_gpu_arrays_are_used_on_their_own_stream(device):
    if not device.startswith("cuda"):
        pytest.skip("only CUDA has streams of the caller's")
    model, twin = smalt.Model(32, 8, SMALL, device), smalt.Model(32, 8, SMALL, device)
    x, y = uniform(1000, 32), uniform(1000, 8)
    twin.train_step(x, y)
    on_device = [torch.tensor(a, device=device) for a in (x, y)]
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(200_000_000)
        model.train_step(*(a.clone() for a in on_device))
    assert model.params.tobytes() == twin.params.tobytes()


def test_an_empty_batch(device):
    model = smalt.Model(2, 3, config(mlp(16, 1), grid()), device)
    before, x, y = model.params, uniform(0, 2), uniform(0, 3)
    assert model(x).shape == (0, 3)
    assert not model.gradients(x, y).any()
    assert float(model.train_step(x, y)) == 0
    assert np.array_equal(model.params, before)


def test_losses_can_be_read_long_after(device):
    model, twin = smalt.Model(2, 3, SMALL, device), smalt.Model(2, 3, SMALL, device)
    x, y = uniform(4, 2), uniform(4, 3)
    pending = [model.train_step(x, y) for _ in range(140)]
    assert [float(loss) for loss in pending] == [float(twin.train_step(x, y)) for _ in pending]
    assert f"{pending[0]:.3f}" == f"{float(pending[0]):.3f}"


@pytest.mark.parametrize(
    ("x", "y", "kind", "message"),
    [
        (uniform(5, 4), uniform(5, 3), ValueError, "x has shape (5, 4); the model needs (rows, 2)"),
        (uniform(5, 2), uniform(6, 3), ValueError, "y has shape (6, 3); the model needs (5, 3)"),
        (uniform(2), uniform(1, 3), ValueError, "x has shape (2,); it must have two dimensions"),
        (uniform(5, 2), np.ones((5, 3), np.uint8), TypeError, "y has dtype uint8; give float16,"),
        (uniform(5, 2) * 1j, uniform(5, 3), TypeError, "x has dtype complex64"),
        (torch.eye(5, 2).to_sparse(), uniform(5, 3), TypeError, "x is a torch.sparse_coo tensor"),
        (torch.empty(5, 2, device="meta"), uniform(5, 3), TypeError, "tensor on meta"),
        (None, uniform(5, 3), TypeError, "x has dtype object"),
        ([[1, 2], [3]], uniform(2, 3), ValueError, "x is not a rectangular array"),
    ],
)
def test_bad_arrays_leave_the_model_unchanged(x, y, kind, message, device):
    model = smalt.Model(2, 3, SMALL, device)
    before = pickle.dumps(model)
    with pytest.raises(kind, match=re.escape(message)):
        model.train_step(x, y)
    for values in (model.params[1:], model.params * np.nan):
        with pytest.raises(ValueError, match="params"):
            model.params = values
    assert pickle.dumps(model) == before


def test_format_version_1_opens_whole(device):
    stored = DATA / "models" / "version1.safetensors"
    expected = json.loads(stored.with_suffix(".json").read_text())
    model = smalt.Model.load(stored, device)
    assert (model.steps, model.skipped_steps, model.precision) == (5, 1, "float32")
    assert error(model(expected["x"]), expected["outputs"]) < 1e-5
    model.train_step(expected["x"], expected["y"])
    assert error(model(expected["x"]), expected["outputs_after_a_step"]) < 1e-5


def test_format_version_2_opens_whole(device):
    """Both files come from the model of version 1, at one level."""
    expected = smalt.Model.load(DATA / "models" / "version1.safetensors", device)
    expected.max_level, x = 1, uniform(9, expected.n_input_dims)
    for name, steps in (("version2", 5), ("version2_weights", 0)):
        model = smalt.Model.load(DATA / "models" / f"{name}.safetensors", device)
        assert (model.steps, model.max_level) == (steps, 1)
        assert np.array_equal(model(x), expected(x))


@pytest.mark.parametrize("optimizer", ["Adam", "EMA", "Average"])
def test_a_file_of_weights_only(optimizer, device, tmp_path):
    """It is as a new model that was assigned the weights of inference."""
    settings = {**SMALL, "optimizer": {"otype": optimizer}}
    model, fresh = (smalt.Model(2, 3, settings, device, deterministic=True) for _ in range(2))
    x, y, path = uniform(9, 2), uniform(9, 3), tmp_path / "m.safetensors"
    for _ in range(3):
        model.train_step(x, y)
    model.save(path, weights_only=True)
    assert list(safetensors.numpy.load_file(path)) == ["params"]
    loaded, fresh.params = smalt.Model.load(path, device), model.inference_params
    assert np.array_equal(loaded(x), model(x))
    for each in (loaded, fresh):
        each.train_step(x, y)
    assert pickle.dumps(loaded) == pickle.dumps(fresh)


def test_the_official_package_reads_our_files(tmp_path):
    model = smalt.Model(2, 3, SMALL, "cpu")
    model.save(tmp_path / "m.safetensors")
    with safetensors.safe_open(tmp_path / "m.safetensors", "numpy") as file:
        assert np.array_equal(file.get_tensor("params"), model.params)
        assert json.loads(file.metadata()["config"]) == model.config
    assert np.array_equal(copy.deepcopy(model).params, model.params)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a safetensors file"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum does not match"),
        (lambda data: data.replace(b"ReLU", b"SiLU"), "checksum does not match"),
        (lambda data: data.replace(b'version":"3"', b'version":"4"'), "version 4, and this Smalt"),
        (lambda data: safetensors.numpy.save({"a": np.ones(2)}), "but not a Smalt model"),
    ],
)
def test_damaged_files(damage, message, tmp_path):
    path = tmp_path / "m.safetensors"
    smalt.Model(2, 3, SMALL, "cpu").save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"m.safetensors .*{message}"):
        smalt.Model.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "m.safetensors"
    path.write_bytes(b"old")
    model = smalt.Model(2, 3, SMALL, "cpu")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_pickle_opens_whole(version):
    expected = json.loads((DATA / "models" / "version1.json").read_text())
    model = pickle.loads((DATA / "models" / f"version{version}.pickle").read_bytes())
    assert (model.steps, model.skipped_steps) == (5, 1)
    assert error(model(expected["x"]), expected["outputs"]) < 1e-5
    assert getattr(model, "note", None) == {1: None, 2: "kept"}[version]


class Scaled(smalt.Model):
    __slots__ = ("__secret", "offset", "unset")

    def __init__(self):
        super().__init__(2, 3, SMALL, "cpu")
        self.scale, self.offset, self.__secret, self.itself = [255.0], 0.5, 7, self


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_a_subclass_s_attributes(clone):
    model = Scaled()
    twin = clone(model)
    assert (type(twin), twin.scale, twin.offset, twin._Scaled__secret) == (Scaled, [255.0], 0.5, 7)
    assert not hasattr(twin, "unset")
    assert twin.itself is (model if clone is copy.copy else twin)
    twin.train_step(uniform(4, 2), uniform(4, 3))
    assert (model.steps, twin.steps) == (0, 1)


@pytest.mark.parametrize(
    "edit",
    [
        "model.params[:] = 0",
        "model.params[:4] *= 2",
        "model.params.fill(0)",
        "np.multiply(model.params, 2, out=model.params)",
        "layer = model.params[:256].reshape(16, 16); layer *= 2",
        "model.inference_params[0] = 1",
        "averages = model.inference_params; averages *= 2",
        "model.config['optimizer']['nested'][0]['learning_rate'] = 1",
        "model.config['optimizer']['nested'].pop()",
        "model.config.update(loss={})",
        "del model.config['loss']",
    ],
)
def test_an_edit_to_a_copy_is_refused(edit):
    optimizer = {"otype": "Composite", "nested": [{"n_params_to_optimize": 512}]}
    model = smalt.Model(2, 3, SMALL | {"optimizer": optimizer}, "cpu")
    with pytest.raises((ValueError, TypeError), match="read-only"):
        exec(edit, {"model": model, "np": np})


def test_edits_by_assignment():
    model = smalt.Model(2, 3, SMALL, "cpu")
    start = model.params
    model.params *= 2
    model.params += np.ones(model.n_params)
    assert np.array_equal(model.params, start * 2 + 1)
    for plain in (start.copy(), start + 1, pickle.loads(pickle.dumps(start))):
        assert (type(plain), plain.flags.writeable) == (np.ndarray, True)
    assert type(start.sum()) is np.float32
    with pytest.raises(ValueError, match="params has masked values"):
        model.params = np.ma.masked_greater(start, 0)
    for settings in (model.config.copy(), copy.deepcopy(model.config)):
        settings["network"]["n_neurons"] = 32
        assert smalt.Model(2, 3, settings, "cpu").n_params == 2 * model.n_params


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize(
    "parts",
    [
        lambda a: (a[:-1, :3], a[1:, :3]),
        lambda a: (a[:, :3], a[:, :3]),
        lambda a: (a[:, :3], a[:, 3:]),
        lambda a: (a[:150, 1:4], a[::2, :3]),
        lambda a: (a.reshape(3, -1).T, a.reshape(-1, 3)),
    ],
    ids=["a row on", "the same", "other columns", "every other row", "transposed"],
)
def test_out_may_overlap_x(parts, device):
    model = smalt.Model(3, 3, SMALL, device, "float32")
    table = torch.tensor(uniform(300, 6), device=device if device.startswith("cuda") else "cpu")
    x, out = parts(table)
    expected = model(x.clone())
    model(x, out=out)
    assert error(out, expected) < 1e-6


@pytest.mark.parametrize("strides", [(0, 1), (3, 0), (0, 0), (2, 1), (4, 2)])
def test_out_may_not_overlap_itself(strides, device):
    model, memory = smalt.Model(2, 3, SMALL, device), np.zeros(64, np.float32)

    def out(steps):
        return np.lib.stride_tricks.as_strided(memory, (5, 3), [4 * step for step in steps])

    with pytest.raises(ValueError, match="out overlaps itself"):
        model(uniform(5, 2), out=out(strides))
    assert not memory.any()
    # Its rows interleave, but no two values meet.
    assert error(model(uniform(5, 2), out=out((3, 2))), model(uniform(5, 2))) < 1e-3


def test_autograd_sees_a_write_to_out(device):
    place = device if device.startswith("cuda") else "cpu"
    weight, out = torch.ones(5, 3, device=place, requires_grad=True), torch.ones(5, 3, device=place)
    total = (weight * out).sum()
    smalt.Model(2, 3, SMALL, device)(uniform(5, 2), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_dead_model_s_memory_is_returned(device):
    if is_emulated(device):
        pytest.skip("the emulator has no cache")
    found = _core.find_device(device)
    history = {"otype": "Average", "n_samples": 1024}
    model = smalt.Model(2, 3, config(mlp(272, 2), optimizer=history), device)
    held = _core.memory_stats(found).in_use
    del model
    assert held - _core.memory_stats(found).in_use > 300 << 20
    assert _core.memory_stats(found).cached <= 256 << 20
