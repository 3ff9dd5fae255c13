"""Models whose weights do not fit on a GPU's chip."""

import numpy as np
import pytest

import smalt
from networks.support import IDENTITY, PRECISIONS, NativeModule, check_model, config, mlp, uniform
from networks.test_range import Case
from smalt._devices import resolve_device


@pytest.fixture(autouse=True)
def _on_tensor_cores(device, monkeypatch):
    monkeypatch.setattr("smalt.settings.portable", False)
    if not device.startswith("cuda") or int(resolve_device(device).architecture[3:]) < 80:
        pytest.skip(f"{device} has no kernels for wide layers")


MODELS = {
    "512": (64, 4, mlp(512, 2)),
    "odd": (7, 300, mlp(301, 2, use_biases=True, activation="Tanh")),
    "nerf": (63, 4, mlp(256, 5, skip_connections=[3], use_biases=True)),
    "listed": (300, 3, {"n_neurons": [96, 600, 130, 16], "skip_connections": [1, 4]}),
    "deep": (16, 2, mlp(144, 18, activation="SiLU", skip_connections=[9, 16])),
    "linear": (400, 70, mlp(0, 0, output_activation="Sigmoid", use_biases=True)),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_models(name, precision, device):
    inputs, outputs, network = MODELS[name]
    with smalt.profile() as report:
        check_model(inputs, outputs, config(network), device, precision, rows=1111)
    names = {k.name for k in report.kernels}
    is_streamed = precision != "float32" or name != "linear"
    assert ({"nn::WideChain", "nn::WideGradient"} if is_streamed else {"nn::JetsBackward"}) <= names
    assert not [name for name in names if "Gemm" in name]


@pytest.mark.parametrize("scale", [1e-20, 1, 3e9])
@pytest.mark.parametrize("inputs", [3, 16])
def test_inputs_and_gradients_of_any_magnitude(inputs, scale, device):
    case = Case(device, inputs, 2, IDENTITY, mlp(160, 1, skip_connections=[1]))
    case.check(upstream_scale=scale)
    case.x *= np.float32(scale)
    case.check()


def test_many_rows_are_repeatable(device):
    """Each block takes several tiles, and a batch's copies have that batch's gradient."""
    module = NativeModule(device, 16, 2, IDENTITY, mlp(320, 2, skip_connections=[1]), "float16")
    params, x, upstream = module.native.initial_params(1), uniform(1000, 16), uniform(1000, 2)
    dx, dp = module.backward(x, params, upstream)
    copies = np.tile(x, (60, 1)), params, np.tile(upstream, (60, 1))
    found = module.backward(*copies)
    assert np.array_equal(found[0], np.tile(dx, (60, 1)))
    assert np.linalg.norm(found[1] / 60 - dp) < 1e-4 * np.linalg.norm(dp)
    assert np.array_equal(module.backward(*copies)[1], found[1])
