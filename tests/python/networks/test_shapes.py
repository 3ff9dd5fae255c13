"""A width for each layer, skip connections and SIREN's frequency, and the kernels over jets."""

import json

import numpy as np
import pytest

import smalt
from networks.support import (
    IDENTITY,
    PRECISIONS,
    NativeModule,
    check_model,
    config,
    grid,
    is_emulated,
    mlp,
    uniform,
)
from networks.test_derivatives import SMOOTH, check_derivatives
from smalt._devices import resolve_device
from sycl.support import has_sycl_tiles


def listed(*widths, **keys):
    return {"n_neurons": list(widths)} | keys


SIREN = {"activation": "Sine", "sine_frequency": 30}

MODELS = {
    "narrowing": (32, 3, config(listed(128, 64, 16))),
    "widening": (5, 20, config(listed(7, 50, 33, use_biases=True))),
    "bottleneck": (3, 3, config(listed(256, 32, 256, 200), loss="RelativeL2Luminance")),
    "skip": (20, 4, config(mlp(64, 4, skip_connections=[2]))),
    "every_skip": (3, 2, config(listed(41, 16, 30, skip_connections=[1, 2, 3], use_biases=True))),
    "skip_of_a_grid": (3, 2, config(mlp(32, 2, skip_connections=[1]), grid())),
    "siren": (2, 3, config(mlp(64, 2, **SIREN))),
}


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_models(name, precision, device):
    check_model(*MODELS[name], device, precision, rows=5 if is_emulated(device) else 333)


SMOOTH_NETWORKS = {
    "pinn": (2, 1, IDENTITY, mlp(64, 3, activation="Tanh")),
    "listed": (3, 2, IDENTITY, listed(9, 40, 20, activation="SiLU", use_biases=True)),
    "skips": (
        3,
        18,
        {"otype": "Identity", "scale": 0.5, "offset": 0.25},
        listed(22, 16, activation="Tanh", skip_connections=[1, 2], use_biases=True),
    ),
    "grid": (3, 1, grid(**SMOOTH), mlp(16, 2, activation="Softplus", skip_connections=[1])),
    "siren": (2, 2, IDENTITY, mlp(8, 2, activation="Sine", sine_frequency=2.5, use_biases=True)),
    "linear": (2, 2, IDENTITY, mlp(0, 0, output_activation="Sigmoid")),
}


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", SMOOTH_NETWORKS)
def test_derivatives(name, precision, variant, device):
    """Only the portable kernels take a direction among the parameters."""
    check_derivatives(device, *SMOOTH_NETWORKS[name], precision, variant == "portable")


def test_a_list_of_equal_widths_is_the_plain_network():
    plain, same = (smalt.Model(3, 2, config(each), "cpu") for each in (mlp(24, 2), listed(24, 24)))
    assert np.array_equal(plain.params, same.params)
    assert np.array_equal(plain(uniform(9, 3)), same(uniform(9, 3)))


def test_the_layout_and_the_resolved_config():
    network = listed(40, 24, skip_connections=[2])
    native = NativeModule("cpu", 3, 2, IDENTITY, network, "float32").native
    assert native.n_params == 40 * 16 + 24 * 40 + 16 * (24 + 16)
    resolved = json.loads(native.hyperparams)["network"]
    assert (network | {"n_hidden_layers": 2}).items() <= resolved.items()
    assert "sine_frequency" not in resolved


def test_siren_starts_as_its_paper_says():
    params = smalt.Model(2, 1, config(mlp(256, 2, **SIREN)), "cpu").params
    first, second, last = (np.abs(part).max() for part in np.split(params, [4096, 69632]))
    hidden = np.sqrt(6 / 256) / 30
    np.testing.assert_allclose([first, second, last], [1 / 2, hidden, hidden], 0.01)


@pytest.mark.parametrize(
    ("network", "key"),
    [
        (listed(16, 16, n_hidden_layers=3), "n_neurons"),
        (listed(16, 0), "n_neurons"),
        (listed(16, "wide"), "n_neurons"),
        (listed(*[8] * 64), "n_neurons"),
        *(
            (mlp(16, 2, skip_connections=s), "skip_connections")
            for s in ([3], [0], [-1], [1, 1], 1)
        ),
        (mlp(16, 0, skip_connections=[1]), "skip_connections"),
        (mlp(16, 2, sine_frequency=30), "sine_frequency"),
        *((mlp(**SIREN | {"sine_frequency": f}), "sine_frequency") for f in (0, -1, "30")),
    ],
)
def test_a_config_that_cannot_work_names_its_key(network, key):
    with pytest.raises(ValueError, match=f"network.{key} is"):
        smalt.Model(3, 2, config(network), "cpu")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("order", [0, 1, 2])
def test_jets_are_fused_and_repeatable(order, precision, device, monkeypatch):
    monkeypatch.setattr("smalt.settings.portable", False)
    found = resolve_device(device)
    has_tensor_cores = device.startswith("cuda") and int(found.architecture[3:]) >= 80
    if not (device == "cpu" or has_tensor_cores or has_sycl_tiles(found)):
        pytest.skip(f"{device} has no kernel over jets")
    module = NativeModule(device, *SMOOTH_NETWORKS["skips"], precision)
    rows = 1000 if found.kind == "cpu" else 100_000
    params, x = np.array(module.native.initial_params(1)), uniform(rows, 3)
    directions = [(uniform(rows, 3, seed=seed), None) for seed in range(order)]
    upstream = uniform(rows, 18)
    with smalt.profile() as report:
        module.forward(x, params, directions)
        gradients = module.backward(x, params, upstream, directions)
    kernels = ("cpu::FusedMlp", "nn::JetsForward", "nn::JetsBackward", "intel::MlpJets")
    assert sum(k.launches for k in report.kernels if k.name.partition("<")[0] in kernels) == 2, (
        report
    )
    assert not [k.name for k in report.kernels if "Activate" in k.name or "Gemm" in k.name]
    again = module.backward(x, params, upstream, directions)
    assert all(map(np.array_equal, gradients, again))
