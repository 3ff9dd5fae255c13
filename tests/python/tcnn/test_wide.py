"""Autograd through wide networks, whose calls leave their sweeps on a tape for later ones."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import smalt
from networks.support import PRECISIONS, TOLERANCE, error, mlp
from smalt import tcnn
from tcnn.support import SMOOTH_GRID, check_loss, eikonal, make, rand, slope, squares
from tcnn.test_axis_derivatives import results_of

ROWS = 300
NETWORKS = {
    "chained": (None, mlp(150, 3, activation="Tanh", use_biases=True)),
    "tiled": (None, mlp(300, 2, activation="SiLU", skip_connections=[1], output_activation="Tanh")),
    "grid": (SMOOTH_GRID, mlp(192, 2, activation="Softplus")),
    "siren": (None, mlp(256, 2, activation="Sine", sine_frequency=3)),
}


@pytest.fixture(autouse=True)
def _on_tensor_cores(place, monkeypatch):
    monkeypatch.setattr("smalt.settings.portable", False)
    if place == "cpu" or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip(f"{place} has no kernels for wide layers")


def make_wide(encoding, network, precision):
    """With weights that keep the activations from saturating."""
    module, expected = make(encoding, network, precision)
    for name, view in module.named_views(module.params.data).items():
        if name.endswith("weight"):
            view *= 3 / view.shape[1] ** 0.5
    module.output_dtype = torch.float32
    return module, expected


def laplacian(f, x):
    gradient = slope(f(x)[:, 0].double(), x)
    return (sum(slope(gradient[:, d], x)[:, d] for d in range(2)) - 1).square().mean()


def along_axes(f, x):
    return sum(each.double().square().mean().log() for each in results_of(f, x, 2))


def launches(report, name):
    return sum(kernel.launches for kernel in report.kernels if kernel.name == name)


# How many sweeps start from the inputs, and how many from tangents or deltas.
@pytest.mark.parametrize(
    ("loss", "of_values", "of_others"),
    [(squares, 1, 1), (eikonal, 1, 3), (laplacian, 3, 13), (along_axes, 2, 19)],
)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", NETWORKS)
def test_losses_repeat_no_sweep(name, precision, loss, of_values, of_others):
    module, expected = make_wide(*NETWORKS[name], precision)
    with smalt.profile() as report:
        check_loss(module, expected, loss, rand(ROWS, 3), 2 * TOLERANCE[precision])
    assert not [kernel.name for kernel in report.kernels if "Jets" in kernel.name[:8]]
    if launches(report, "nn::RedoStrays") or precision != "float16":
        assert launches(report, "nn::PackInputs") == of_values
        assert launches(report, "nn::PackSeeds") == of_others


def test_a_deep_model_of_128_neurons_is_streamed_only_with_a_tape():
    module, expected = make_wide(SMOOTH_GRID, mlp(128, 7, activation="Tanh"), "float16")
    with smalt.profile() as report:
        check_loss(module, expected, eikonal, rand(ROWS, 3), 2 * TOLERANCE["float16"])
    assert (launches(report, "nn::PackInputs"), launches(report, "nn::MlpForward")) == (1, 0)
    with smalt.profile() as report, torch.no_grad():
        module(rand(ROWS, 3, device=module.params.device))
    assert launches(report, "nn::WideChain") == 0


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_relu(precision):
    module, expected = make_wide(None, mlp(160, 2, output_activation="Sigmoid"), precision)
    for loss in (eikonal, laplacian):
        check_loss(module, expected, loss, rand(40, 3), 2 * TOLERANCE[precision])


@pytest.mark.parametrize("size", [1e-25, 1e20])
def test_directions_and_gradients_of_any_magnitude(size):
    def loss(f, x):
        rows = torch.logspace(-6, 0, len(x), dtype=torch.float64, device=x.device)[:, None]
        gradient = slope(f(x).double() * rows * size, x)
        return slope(gradient / rows / size**0.5, x).sum() / size**0.5

    module, expected = make_wide(*NETWORKS["chained"], "float16")
    check_loss(module, expected, loss, rand(ROWS, 3), 2 * TOLERANCE["float16"])


@pytest.mark.parametrize("width", [160, 1100])
def test_rows_beyond_float16_reach_every_later_call(width, place):
    """The wider one has no tile in the kernel over jets, and is done again in float32."""
    network = mlp(width, 2, activation="Softplus")
    modules = [tcnn.Network(3, 2, network, dtype=dtype) for dtype in (torch.float16, torch.float32)]
    x = rand(2000, 3, device=place)
    x[7] *= 1e7
    results = []
    for module in modules:
        module.output_dtype, own = torch.float32, x.clone().requires_grad_()
        loss = eikonal(module, own) + laplacian(module, own)
        results.append([loss, *torch.autograd.grad(loss, (own, module.params))])
    errors = [error(*pair) for pair in zip(*results, strict=True)]
    assert all(each < 2 * TOLERANCE["float16"] for each in errors), errors


def test_a_tape_serves_again_and_goes_with_the_graph(place):
    module, _ = make_wide(*NETWORKS["chained"], "float16")
    x = rand(20_000, 3, device=place).requires_grad_()
    before = torch.cuda.memory_allocated()
    loss = eikonal(module, x)
    taped = torch.cuda.memory_allocated() - before
    first = torch.autograd.grad(loss, module.params, retain_graph=True)[0]
    assert torch.equal(torch.autograd.grad(loss, module.params)[0], first)
    assert torch.cuda.memory_allocated() - before < taped / 20

    def recomputed(points):
        return checkpoint(module, points, use_reentrant=False)

    assert error(torch.autograd.grad(eikonal(recomputed, x), module.params)[0], first) < 1e-3
