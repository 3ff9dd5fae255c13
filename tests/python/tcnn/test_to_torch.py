"""Copies in plain PyTorch: their values, their pickles, and their ONNX exports."""

import io
import pickle

import numpy as np
import pytest
import torch

import smalt
from networks.support import config, error, grid, mlp, uniform
from networks.test_derivatives import ENCODINGS
from smalt import tcnn
from tcnn.support import make, rand, slope
from tcnn.test_tracers import needs_export, onnx_by_torchscript

SMALL = mlp(8, 1, activation="Tanh")
MORE = {
    "empty": (2, {"otype": "Empty"}),
    "rng_1d": (1, grid(hash="Rng", log2_hashmap_size=3)),
    "rng_5d": (5, grid(2, hash="Rng")),
}


def run_onnx(exported, x):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: np.asarray(x)})[0]


@pytest.mark.parametrize("name", ENCODINGS | MORE)
def test_every_encoding(name, place):
    """Alone, and padded for a network. Some points lie outside the unit cube."""
    inputs, encoding = (ENCODINGS | MORE)[name]
    x = (1.5 * rand(33, inputs, device=place) - 0.25).requires_grad_()
    for network in [None] if name == "empty" else [None, SMALL]:
        module, _ = make(encoding, network, inputs=inputs)
        stored = pickle.dumps(module.to_torch())
        assert b"smalt" not in stored
        plain = pickle.loads(stored)
        assert error(plain(x), module(x)) < 2e-5
    if name == "harmonics":
        # Off the sphere they reach 500, and the Tanh's slope then has too few digits in float32.
        x = 0.5 + 0.5 * torch.nn.functional.normalize(x - 0.5)
    assert error(slope(plain(x).square(), x), slope(module(x).square(), x)) < 2e-5


@pytest.mark.parametrize(
    "name", ["nrc", "frequency", "joined", "product", "old_hash", "nearest_grid", "Rng", "listed"]
)
def test_encodings_export_to_onnx(name):
    inputs, encoding = ENCODINGS[name]
    module, x = make(encoding, SMALL, inputs=inputs)[0].cpu(), 1.5 * rand(9, inputs) - 0.25
    assert error(run_onnx(onnx_by_torchscript(module.to_torch(), x / 2), x), module(x)) < 2e-5


@pytest.mark.parametrize("max_level", [0, 3])
def test_a_copy_has_only_the_levels_in_use(max_level):
    module, x = make(network=None)[0].cpu(), rand(9, 3)
    module.max_level = max_level
    plain = module.to_torch()
    assert error(plain(x), module(x)) < 2e-5
    assert sum(each.numel() for each in plain.parameters()) < len(module.params)


@pytest.mark.parametrize("encoding", [None, grid(), {"otype": "Identity", "scale": 0.5}])
@pytest.mark.parametrize(
    "network",
    [
        {"n_neurons": [8, 5, 7], "skip_connections": [1, 3], "use_biases": True},
        mlp(8, 2, activation="Sine", output_activation="Sine", sine_frequency=3),
    ],
)
def test_widths_skips_and_sines(network, encoding):
    arguments = [network] if encoding is None else [encoding, network]
    kind = tcnn.Network if encoding is None else tcnn.NetworkWithInputEncoding
    module, x = kind(3, 2, *arguments, dtype=torch.float32).cpu(), rand(9, 3)
    module.params.data.copy_(rand(len(module.params)) - 0.4)
    stored = pickle.dumps(module.to_torch())
    assert b"smalt" not in stored
    assert error(pickle.loads(stored)(x), module(x)) < 2e-5


def test_a_copy_shares_no_memory_and_can_be_trained():
    module, x = make()[0].cpu(), rand(9, 3)
    plain, before = module.to_torch(), module(x)
    plain(x).sum().backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    assert all(each.grad.any() for each in plain.parameters())
    assert torch.equal(module(x), before)


def by_torchscript(plain, x):
    options = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(plain, (x,), file := io.BytesIO(), **axes, **options)
    return file.getvalue()


def by_dynamo(plain, x):
    pytest.importorskip("onnxscript")
    rows = [{0: torch.export.Dim("rows")}]
    program = torch.onnx.export(plain.eval(), (x,), dynamic_shapes=rows, dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


@pytest.mark.parametrize(
    "export", [by_torchscript, pytest.param(by_dynamo, marks=[needs_export, pytest.mark.huge])]
)
def test_a_trained_hash_grid_runs_in_onnx_runtime(export, place):
    """It has the average of the weights, and takes any number of rows."""
    optimizer = {"otype": "EMA", "decay": 0.8, "nested": {"otype": "Adam", "learning_rate": 1e-2}}
    settings = config(mlp(16, 1), grid(6, log2_hashmap_size=10), optimizer=optimizer)
    model = smalt.Model(3, 1, settings, place, "float32")
    x = uniform(2000, 3)
    y = np.sin(8 * x[:, :1] * x[:, 1:2])
    for _ in range(60):
        model.train_step(x, y)
    served = run_onnx(export(model.to_torch(), rand(5, 3)), x)
    assert error(served, model(x)) < 2e-5
    assert error(served, y) < 0.1
