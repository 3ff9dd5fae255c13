"""What model files cost and depend on, and the snapshots and losses of other tools."""

import gzip
import json
import os
import re
import sys

import numpy as np
import pytest
import safetensors.numpy

import smalt
from networks.support import PRECISIONS, check_model, config, grid, mlp, uniform
from networks.test_processes import run

SMALL = config(mlp(16, 1))

PEAKS = """
import re, sys, numpy as np, smalt
from pathlib import Path
def status(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
def peak(work):
    Path("/proc/self/clear_refs").write_text("5")
    before, kept = status("VmRSS"), work()
    print((status("VmHWM") - before) * 1024 / (16 * model.n_params))
    return kept
table = {"otype": "Grid", "log2_hashmap_size": 17, "indexing": "2.0"}
model = smalt.Model(3, 1, {"encoding": table}, "cpu")
words = np.ones(model.n_params, "f").tobytes()
adam = {f"{name}_binary": words for name in ("first_moments", "second_moments", "param_steps")}
snapshot = {"params_type": "float", "params_binary": words, "optimizer": adam | {"current_step": 1}}
peak(lambda: model.save(sys.argv[1]))
loaded = peak(lambda: smalt.Model.load(sys.argv[1], "cpu"))
state = peak(model.__getstate__)
peak(lambda: model.import_tcnn(snapshot))
"""


def test_no_needless_copy_is_held(tmp_path):
    peaks = run(sys.executable, "-c", PEAKS, tmp_path / "model").stdout.split()
    saving, loading, pickling, importing = map(float, peaks)  # In units of the file's size.
    assert saving < 0.2
    assert 0.8 < loading < 1.3
    assert pickling < 1.3
    assert importing < 0.5


def test_what_can_be_made_can_be_saved_and_loaded(tmp_path):
    def with_entries(count):
        optimizer = {"otype": "Composite", "nested": [{"n_params_to_optimize": 1}] * count}
        return smalt.Model(2, 1, config(mlp(128, 2), optimizer=optimizer), "cpu")

    model = with_entries(3000)
    assert len(json.dumps(model.config, separators=(",", ":"))) > 1 << 20
    model.save(tmp_path / "model")
    assert smalt.Model.load(tmp_path / "model", "cpu").config == model.config
    with pytest.raises(ValueError, match="the limit is 4194304"):
        with_entries(6000)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("later", ["2.0", "nonsense"])
def test_a_file_records_its_grid_s_indexing(later, tmp_path, monkeypatch):
    settings, x = config(mlp(16, 1), grid(2, base_resolution=1 << 16)), uniform(9, 2)
    other = smalt.Model(2, 3, settings, "cpu")
    monkeypatch.setenv("SMALT_GRID_INDEXING", "1.x")
    model = smalt.Model(2, 3, settings, "cpu")
    model.save(tmp_path / "model")
    monkeypatch.setenv("SMALT_GRID_INDEXING", later)
    assert np.array_equal(smalt.Model.load(tmp_path / "model", "cpu")(x), model(x))
    assert other.config["encoding"]["indexing"] == "2.0"


def test_a_checksum_whose_digits_a_locale_grouped(tmp_path):
    model, path = smalt.Model(2, 3, SMALL, "cpu"), tmp_path / "model"
    model.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    metadata["checksum"] = re.sub(r"(?<=.)(?=(...)+$)", ",", metadata["checksum"])
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)
    assert np.array_equal(smalt.Model.load(path, "cpu").params, model.params)


def test_a_path_that_is_not_utf_8(tmp_path):
    model, path = smalt.Model(2, 3, SMALL, "cpu"), tmp_path / os.fsdecode(b"caf\xe9")
    model.save(path)
    assert np.array_equal(smalt.Model.load(path, "cpu").params, model.params)
    path.write_bytes(b"neither a model nor JSON")
    with pytest.raises(ValueError, match=r"caf.+ is not a safetensors file"):
        smalt.Model.load(path)
    with pytest.raises(ValueError, match=r"caf.+ is not valid JSON"):
        smalt.Model(2, 3, path)
    with pytest.raises(FileNotFoundError) as missing:
        smalt.Model.load(path.with_suffix(".gone"))
    assert missing.value.filename == str(path.with_suffix(".gone"))


def packed(weights):
    """MessagePack, as instant-ngp wraps a trainer."""
    binary = b"\xc5" + weights.nbytes.to_bytes(2, "big") + weights.tobytes()
    return b"\x81\xa8snapshot\x81\xadparams_binary" + binary


def test_importing_a_tiny_cuda_nn_trainer(tmp_path):
    model = smalt.Model(2, 3, SMALL, "cpu")
    weights, moments = uniform(model.n_params).astype(np.float16), uniform(model.n_params, seed=1)
    adam = {f"{name}_moments_binary": moments.tobytes() for name in ("first", "second")}
    model.import_tcnn({"params_binary": weights.tobytes(), "optimizer": adam | {"current_step": 7}})
    model.save(tmp_path / "m.safetensors")
    state = safetensors.numpy.load_file(tmp_path / "m.safetensors")
    assert np.array_equal(state["params"], weights)
    assert np.array_equal(state["optimizer.second_moments"], moments)
    assert model.steps == state["optimizer.param_steps"][0] == 7
    with pytest.raises(ValueError, match="has 2 values; the model has 512"):
        model.import_tcnn({"params_binary": b"1234"})
    assert np.array_equal(model.params, weights)


@pytest.mark.parametrize("form", ["a.json", "a.msgpack", "a.ingp", "a.INGP", "parsed JSON"])
def test_each_form_of_a_snapshot(form, tmp_path):
    model = smalt.Model(2, 3, SMALL, "cpu")
    weights = uniform(model.n_params).astype(np.float16)
    spelt = {"params_binary": {"bytes": list(weights.tobytes()), "subtype": None}}
    files = {"a.json": json.dumps(spelt).encode(), "a.msgpack": packed(weights)}
    (tmp_path / form).write_bytes(files.get(form) or gzip.compress(packed(weights)))
    model.import_tcnn(spelt | {"loss": np.nan} if form == "parsed JSON" else tmp_path / form)
    assert np.array_equal(model.params, weights)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda good: good, "cannot decompress"),
        (lambda good: gzip.compress(good)[:-9], "is truncated"),
        (lambda good: gzip.compress(bytes(65 << 20), 1), "too large to be of a model with 512"),
        (lambda good: gzip.compress(b"\x81\xa1a\xdd\0\x40\0\0" + bytes(1 << 22)), "more than"),
    ],
    ids=["not compressed", "truncated", "many bytes", "many values"],
)
def test_bad_ingp_files(contents, message, tmp_path):
    model = smalt.Model(2, 3, SMALL, "cpu")
    (tmp_path / "a.ingp").write_bytes(contents(packed(model.params.astype(np.float16))))
    with pytest.raises(ValueError, match=message):
        model.import_tcnn(tmp_path / "a.ingp")


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_instant_ngp_s_huber_loss(precision, device):
    """With these targets, errors fall on both sides of the knee."""
    check_model(3, 4, config(mlp(16, 1), loss="Huber"), device, precision, 70, target_scale=0.2)
