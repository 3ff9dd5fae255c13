"""An ensemble, and the derivatives along every axis, each take one pass of the fused MLP."""

import pytest
import torch
from torch import func

import smalt
from networks.support import TOLERANCE, error, mlp
from tcnn.support import check_loss, eikonal, make, rand, squares
from tcnn.test_autograd import laplacian
from tcnn.test_axis_derivatives import results_of

NETWORK = mlp(21, 3, activation="Tanh", use_biases=True, skip_connections=[2])


@pytest.fixture(autouse=True)
def _where_jets_are_fused(place, monkeypatch):
    monkeypatch.setattr("smalt.settings.portable", False)
    kind = torch.device(place).type
    if kind != "cpu" and (kind != "cuda" or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip(f"{place} has no kernel over jets")


def passes(report):
    names = ("cpu::FusedMlp", "nn::JetsForward", "nn::JetsBackward")
    return sum(kernel.launches for kernel in report.kernels if kernel.name in names)


def test_each_call_follows_the_setting_for_portable_kernels():
    module, expected = make(None, NETWORK)
    for portable in (False, True, False):
        with smalt.settings.override(portable=portable), smalt.profile() as report:
            check_loss(module, expected, eikonal, rand(150, 3))
        assert (passes(report) == 0) == portable


@pytest.mark.parametrize(("inputs", "order"), [(1, 2), (4, 2), (8, 1)])
def test_derivatives_along_every_axis(inputs, order):
    module, expected = make(None, NETWORK, inputs=inputs)

    def loss(f, x):
        return sum(each.double().square().mean().log() for each in results_of(f, x, order))

    with smalt.profile() as report:
        check_loss(module, expected, loss, rand(150, inputs))
    assert passes(report) == 2


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("loss", [eikonal, laplacian])
def test_a_single_layer(loss, precision, place):
    network = mlp(16, 0, output_activation="Sigmoid", use_biases=True)
    module, expected = make(None, network, precision)
    module.output_dtype = torch.float32
    with smalt.profile() as report:
        check_loss(module, expected, loss, rand(1500, 3), TOLERANCE[precision])
    assert place == "cpu" or "single layer" in {kernel.variant for kernel in report.kernels}


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "activation"),
    [(1, 16, 4, "None"), (1500, 32, 1, "Sigmoid"), (203, 19, 3, "None"), (77, 101, 2, "ReLU")],
)
def test_a_linear_probe_in_any_layout(rows, inputs, outputs, activation, place):
    network = mlp(16, 0, output_activation=activation, use_biases=outputs > 2)
    module, expected = make(None, network, inputs=inputs, outputs=outputs)
    with smalt.profile() as report:
        check_loss(module, expected, squares, rand(rows, inputs))
    assert place != "cpu" or "single layer" in {kernel.variant for kernel in report.kernels}

    x = rand(rows + 1, inputs + 3, device=place)[:, 2:-1]
    x[-1, -1] = torch.inf
    y = module(x).detach()
    assert y[-1].isnan().all()
    assert torch.equal(y[:-1], module(x.T.contiguous().T)[:-1])


@pytest.mark.parametrize(
    ("encoding", "network"),
    [
        (None, NETWORK),
        (None, mlp(16, 0, output_activation="Tanh", use_biases=True)),
        (
            {"otype": "Frequency", "n_frequencies": 2},
            mlp(8, 1, activation="Sine", sine_frequency=2),
        ),
    ],
    ids=["skip", "single", "siren"],
)
def test_an_ensemble(encoding, network, place):
    module, expected = make(encoding, network)
    members, rows = 5, 300
    leaves = [rand(members, len(module.params), seed=1) - 0.5, rand(members, rows, 3)]
    params, x = (each.to(place).clone().requires_grad_() for each in leaves)
    with smalt.profile() as report:
        y = func.vmap(lambda own, z: func.functional_call(module, {"params": own}, z))(params, x)
        actual = y, *torch.autograd.grad(y.square().sum(), (params, x))
    assert passes(report) == 2

    params, x = (each.double().requires_grad_() for each in leaves)
    y = torch.stack([expected(z, own) for own, z in zip(params, x, strict=True)])
    wanted = y, *torch.autograd.grad(y.square().sum(), (params, x))
    errors = [error(*pair) for pair in zip(actual, wanted, strict=True)]
    assert all(each < TOLERANCE["float32"] for each in errors), errors
