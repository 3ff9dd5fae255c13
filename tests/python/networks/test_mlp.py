"""Model's outputs, losses and gradients against float64."""

import numpy as np
import pytest
import torch

import smalt
from networks import reference
from networks.support import (
    PRECISIONS,
    TOLERANCE,
    check_model,
    config,
    error,
    expected_results,
    grid,
    is_emulated,
    make_model,
    mlp,
    uniform,
)

pytestmark = pytest.mark.usefixtures("variant")

ONE_BLOB = {"otype": "OneBlob", "n_bins": 64}
MIXED = {
    "otype": "Composite",
    "nested": [
        grid(3, n_dims_to_encode=3),
        {"otype": "OneBlob", "n_bins": 4, "n_dims_to_encode": 1},
        {"otype": "Identity", "scale": 2.0, "offset": -1.0},
    ],
}

SHAPES = {
    "mlp64": (64, 64, config(mlp(64, 4))),
    "mlp16": (16, 16, config(mlp(16, 4))),
    "mlp32": (32, 32, config(mlp(32, 3))),
    "mlp128": (128, 128, config(mlp(128, 4))),
    "deep": (64, 64, config(mlp(64, 12))),
    "linear": (5, 7, config(mlp(0, 0))),
    "narrow_ends": (3, 1, config(mlp(64, 1))),
    "width48": (63, 20, config(mlp(48, 2))),
    "width256": (27, 3, config(mlp(256, 2))),
    "wide_and_deep": (64, 20, config(mlp(232, 4))),
    "inputs159": (159, 12, config(mlp(64, 2))),
    "odd_with_biases": (7, 5, config(mlp(41, 2, use_biases=True))),
    "scaled": (24, 4, config(mlp(32, 1), {"otype": "Identity", "scale": 3.0, "offset": -1.0})),
    "image": (2, 3, config(mlp(64, 2), grid(16, per_level_scale=1.5), "RelativeL2")),
    "field": (3, 16, config(mlp(64, 1), grid(16, per_level_scale=1.3))),
    "oneblob": (2, 3, config(mlp(128, 5), ONE_BLOB, "RelativeL2")),
    "composite": (6, 3, config(mlp(32, 2), MIXED)),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(name, precision, device):
    check_model(*SHAPES[name], device, precision, rows=9 if is_emulated(device) else 333)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_activations(name, precision, device):
    network = mlp(16, 1, activation=name, output_activation=name)
    check_model(5, 3, config(network), device, precision, rows=100)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        *((name, 3) for name in ("L1", "RelativeL1", "MAPE", "SMAPE", "CrossEntropy", "Variance")),
        *(("RelativeL2Luminance", outputs) for outputs in (3, 7, 12)),
    ],
)
def test_losses(name, outputs, precision, device):
    network = mlp(16, 1, output_activation="Sigmoid")
    check_model(4, outputs, config(network, loss=name), device, precision, rows=100)


@pytest.mark.parametrize("rows", [1, 63, 64, 65, 255, 40_001])
def test_batch_sizes(rows, device):
    if is_emulated(device):
        rows = min(rows, 600)
    check_model(27, 3, config(mlp(64, 2)), device, "float16", rows)


@pytest.mark.parametrize(("inputs", "outputs"), [(63, 3), (9, 17), (30, 2), (2, 31), (33, 10)])
def test_16_bit_rows_of_any_length(inputs, outputs, device):
    """Such rows do not start on 16-byte boundaries, and those of an odd length share words."""
    model, network = make_model(inputs, outputs, config(mlp(64, 1)), device, "float16")
    rows = 9 if is_emulated(device) else 333
    x, y = (uniform(rows, n, seed=n).astype(np.float16) for n in (inputs, outputs))
    predicted, _, gradient = expected_results(network, "L2", model.params, x, y)
    assert error(model.gradients(x, y), gradient) < TOLERANCE["float16"]

    x[[2, 5]] = np.inf
    others = np.delete(np.arange(rows), [2, 5])
    out = model(x, out=np.full((rows, outputs), np.nan, np.float16))
    assert error(out[others], predicted[others]) < TOLERANCE["float16"]


@pytest.mark.parametrize(("loss", "scale"), [("RelativeL2", 800), ("L2", 1e12)])
def test_float16_takes_large_targets(loss, scale, device):
    check_model(16, 3, config(mlp(32, 2), loss=loss), device, "float16", 200, target_scale=scale)


@pytest.mark.parametrize(("first", "last"), [(1, 2e-4), (1e-3, 4e3)])
def test_float16_deltas_neither_vanish_nor_overflow(first, last, device):
    """Tiny outputs make tiny deltas; huge weights make the hidden deltas dwarf the output's."""
    model, network = make_model(16, 16, config(mlp(16, 1)), device, "float16")
    model.params = model.params * np.repeat(np.float32([first, last]), 256)
    x = uniform(300, 16)
    y = model(x) * np.float32(1.5)
    _, _, gradient = expected_results(network, "L2", model.params, x, y)
    for half in (slice(256), slice(256, None)):
        assert error(model.gradients(x, y)[half], gradient[half]) < TOLERANCE["float16"]


def test_float16_follows_targets_that_grow_along_the_batch(device):
    rows = 500 if is_emulated(device) else 150_000
    model, network = make_model(16, 16, config(mlp(16, 1)), device, "float16")
    x = uniform(rows, 16)
    y = uniform(rows, 16) * np.geomspace(1, 1e9, rows, dtype=np.float32)[:, None]
    _, _, gradient = expected_results(network, "L2", model.params, x, y)
    assert error(model.gradients(x, y), gradient) < TOLERANCE["float16"]


def test_many_chunks_of_an_encoding(device):
    rows = {"cpu": 70_000, "gpu": 900_000, "emulator": 100}[
        smalt.Model(1, 1, {}, device).device.kind
    ]
    check_model(2, 1, config(mlp(16, 1), grid(8, n_features_per_level=8)), device, "float16", rows)


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "repeats"), [("mlp64", 256), ("width48", 3200), ("wide_and_deep", 70)]
)
def test_millions_of_rows_in_float16(shape, repeats, device):
    """The mean loss over copies of a batch has that batch's gradient."""
    inputs, outputs, settings = SHAPES[shape]
    model, network = make_model(inputs, outputs, settings, device, "float16")
    x, y = uniform(4096, inputs), uniform(4096, outputs, seed=1)
    predicted, _, gradient = expected_results(network, "L2", model.params, x, y)
    x, y = np.tile(x, (repeats, 1)), np.tile(y, (repeats, 1))
    assert error(model.gradients(x, y), gradient) < TOLERANCE["float16"]
    assert error(model(x)[-4096:], predicted) < TOLERANCE["float16"]


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
@pytest.mark.parametrize("largest", [1e-3, 4, 80, 8e3, 1e7])
def test_a_cpu_has_accurate_activations_over_their_range(name, largest):
    network = mlp(0, 0, output_activation=name)
    model, expected = make_model(16, 16, config(network), "cpu")
    model.params = np.eye(16, dtype=np.float32).ravel()
    x = ((2 * uniform(200, 16) - 1) * largest).astype(np.float32)
    wanted = expected(torch.from_numpy(x).double(), torch.from_numpy(model.params).double())
    floor = {"Sine": 3e-7, "Squareplus": 1e-7 * largest}.get(name, 1e-37)
    # Softplus rounds its argument once more.
    tolerance = 1e-5 if name == "Softplus" else 1e-6
    np.testing.assert_allclose(model(x), wanted.float().numpy(), tolerance, floor)
