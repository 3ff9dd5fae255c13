"""The type of a module's result and of its products."""

import pytest
import torch

import smalt
from networks import reference
from networks.support import IDENTITY, TOLERANCE, error, grid, mlp
from smalt import tcnn
from tcnn.support import rand, slope

HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


def three_kinds(**options):
    return [
        tcnn.Network(3, 2, mlp(16, 1), **options),
        tcnn.Encoding(3, grid(), **options),
        tcnn.NetworkWithInputEncoding(3, 2, grid(), mlp(16, 1), **options),
    ]


def autocast(place, dtype):
    if (place, dtype) == ("cpu", HALF) and torch.__version__ < "2.2":
        pytest.skip("float16 autocast came to the CPU with PyTorch 2.2")
    return torch.autocast(torch.device(place).type, dtype or BRAIN, enabled=dtype is not None)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "cast", "setting", "expected"),
    [
        ({}, None, False, FULL),
        ({}, HALF, False, HALF),
        ({}, BRAIN, False, FULL),
        ({}, None, True, HALF),
        ({"dtype": HALF}, None, False, HALF),
        ({"dtype": BRAIN}, HALF, True, BRAIN),
        ({"dtype": FULL}, HALF, True, FULL),
        ({"output_dtype": HALF}, None, False, HALF),
        ({"dtype": HALF, "output_dtype": FULL}, HALF, True, FULL),
    ],
)
def test_result_type(options, cast, setting, expected, place):
    with smalt.settings.override(tcnn_float16=setting):
        modules = three_kinds(**options)
    with autocast(place, cast):
        for module in modules:
            assert module(rand(5, 3, device=place)).dtype == module.output_dtype == expected


def test_the_setting_is_tinycudanns_float16(place):
    with smalt.settings.override(tcnn_float16=True):
        modules = three_kinds()
    x = rand(67, 3, device=place)
    for module, asked in zip(modules, three_kinds(dtype=HALF), strict=True):
        assert (module.dtype, module.loss_scale) == (HALF, 128)
        assert torch.equal(module(x), asked(x))


def test_a_compiled_module_follows_autocast(place):
    torch._dynamo.reset()
    compiled = torch.compile(tcnn.Network(3, 2, mlp(16, 1)), fullgraph=True, backend="aot_eager")
    for cast in (None, HALF):
        with autocast(place, cast):
            assert compiled(rand(5, 3, device=place)).dtype == (cast or FULL)


def test_a_mean_over_a_large_batch_keeps_its_gradient(place):
    """The weight is that of a mean over 2^26 values."""
    config, network, x = grid(), mlp(16, 1, activation="Softplus"), rand(200, 3)
    model = torch.nn.Sequential(tcnn.Encoding(3, config), tcnn.Network(8, 3, network))
    (2.0**-26 * model(x.to(place)).square().sum()).backward()
    table, weights = (p.detach().cpu().double().requires_grad_() for p in model.parameters())
    features = reference.Network(3, None, config, None)(x.double(), table)
    y = reference.Network(8, 3, IDENTITY, network)(features, weights)
    (2.0**-26 * y.square().sum()).backward()
    for found, exact in zip(model.parameters(), (table, weights), strict=True):
        assert error(found.grad, exact.grad) < 5 * TOLERANCE["float16"]


def test_higher_derivatives_pass_float16s_range(place):
    encoding = tcnn.Encoding(1, {"otype": "Frequency", "n_frequencies": 9})
    x = rand(50, 1, device=place).requires_grad_()
    y = encoding(x)[:, -2:-1]  # sin(256 pi x)
    (found,) = torch.autograd.grad(slope(y.square(), x).square().sum(), x)
    rate = 256 * torch.pi
    assert error(found, 2 * rate**3 * torch.sin(4 * rate * x.cpu().double())) < 1e-3


@pytest.mark.parametrize("scale", [1, 1e6, 1e30])
def test_default_products_are_as_accurate_as_float16_for_any_input(scale, place):
    module, x = tcnn.Network(3, 2, mlp(16, 2)), scale * rand(67, 3)
    expected = reference.Network(3, 2, IDENTITY, mlp(16, 2))
    exact = expected(x.double(), module.params.cpu().double())
    assert error(module(x.to(place)), exact) < TOLERANCE["float16"]
