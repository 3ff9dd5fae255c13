"""Derivatives through PyTorch's autograd, against float64."""

import gc

import pytest
import torch

from networks.support import PRECISIONS, TOLERANCE, error, grid, mlp
from smalt import _core, tcnn
from smalt.tcnn._function import Function
from tcnn.support import SMOOTH_GRID, SMOOTH_MLP, check_loss, eikonal, make, rand, slope, squares

pytestmark = pytest.mark.usefixtures("place")

KINDS = {
    "network": (None, SMOOTH_MLP),
    "grid": (SMOOTH_GRID, None),
    "no_parameters": ({"otype": "Frequency", "n_frequencies": 2}, None),
    "both": (SMOOTH_GRID, SMOOTH_MLP),
}


@pytest.mark.quick
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_first_order(kind, precision):
    module, expected = make(*KINDS[kind], precision)
    check_loss(module, expected, squares, rand(67, 3), TOLERANCE[precision])


def laplacian(f, x):
    gradient = slope(f(x).tanh(), x)
    return sum(slope(gradient[:, d], x)[:, d] for d in range(3)).square().mean()


@pytest.mark.parametrize("loss", [eikonal, laplacian])
@pytest.mark.parametrize("kind", KINDS)
def test_losses_on_input_derivatives(kind, loss):
    check_loss(*make(*KINDS[kind]), loss, rand(33, 3), 1e-4)


def test_eikonal_loss_in_half_precision():
    check_loss(*make(precision="float16"), eikonal, rand(67, 3), TOLERANCE["float16"])


@pytest.mark.quick
def test_every_path_to_third_order(place):
    """Each cotangent depends on x and on the parameters, and is for both of their gradients."""
    module, expected = make()

    def third(f, x, params):
        total = f(x).sin().sum()
        for _ in range(3):
            gradients = torch.autograd.grad(total, (x, params), create_graph=True)
            total = sum(each.square().mean() for each in gradients)
        return gradients

    x = rand(19, 3, device=place).requires_grad_()
    exact_x, params = (t.detach().cpu().double().requires_grad_() for t in (x, module.params))
    exact = third(lambda points: expected(points, params), exact_x, params)
    for pair in zip(third(module, x, module.params), exact, strict=True):
        assert error(*pair) < 1e-4


def test_fourth_order_is_refused(place):
    x = rand(5, 3, device=place).requires_grad_()
    third = slope(slope(slope(make()[0](x), x), x), x)
    with pytest.raises(RuntimeError, match=r"order 4 .* limit is 3"):
        slope(third, x)


def test_two_calls_add():
    check_loss(*make(), lambda f, x: squares(f, x) + 3 * squares(f, x[:9] / 2), rand(40, 3))


def test_strided_inputs_and_broadcast_gradients():
    check_loss(*make(), lambda f, x: f(x.T[::2, 1:4]).sum(), rand(6, 50))
    check_loss(*make(None), lambda f, x: f(x.expand(9, 3)).sum(0)[1], rand(1, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_input_types(dtype, place):
    module, expected = make(None)
    x = (4 * rand(9, 3, device=place)).to(dtype).requires_grad_(dtype.is_floating_point)
    y = module(x)
    assert error(y, expected(x.cpu().double(), module.params.cpu().double())) < 2e-5
    y.sum().backward()
    assert x.grad.dtype == dtype if dtype.is_floating_point else x.grad is None


@pytest.mark.parametrize("rows", [0, 1, 255])
def test_batch_sizes(rows):
    module, expected = make(None, mlp(), "float16", inputs=27, outputs=64)
    check_loss(module, expected, squares, rand(rows, 27), TOLERANCE["float16"])


def test_an_empty_batch_through_a_grid_gives_zeros(place):
    module, _ = make()
    x = torch.empty(0, 3, device=place, requires_grad=True)
    slope(module(x), x).square().sum().backward()
    assert torch.equal(module.params.grad, torch.zeros_like(module.params))


@pytest.mark.huge
def test_thirteen_million_rows(place):
    module = tcnn.Network(27, 64, mlp(), dtype=torch.float16)
    block = rand(1000, 27, device=place)
    gradients = []
    for copies in (1, 13000):
        y = module(block.repeat(copies, 1))
        upstream = y.new_ones(()).expand(y.shape)
        gradients += torch.autograd.grad(y, module.params, upstream)
    assert error(y[-1000:], module(block)) < TOLERANCE["float16"]
    assert error(gradients[1] / 13000, gradients[0]) < TOLERANCE["float16"]


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_half_precision_needs_no_loss_scale(scale):
    module, expected = make(precision="float16")
    module.output_dtype = torch.float32
    check_loss(module, expected, lambda f, x: scale * squares(f, x), rand(67, 3), 2e-3)


def test_normals_do_not_compute_the_parameters_gradient(place, monkeypatch):
    asked, backward = [], Function.launch_backward
    monkeypatch.setattr(Function, "launch_backward", lambda *a: asked.append(a[5]) or backward(*a))
    module, x = make()[0], rand(5, 3, device=place).requires_grad_()
    slope(module(x), x)
    torch.autograd.grad(module(x).sum(), (x, module.params))
    assert asked == [(True, False), (True, True)]


def test_changing_the_parameters_before_backward_is_caught(place):
    module, _ = make()
    y = module(rand(5, 3, device=place))
    with torch.no_grad():
        module.params += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_deterministic_mode_repeats_its_bits(place):
    def train():
        module = tcnn.NetworkWithInputEncoding(3, 1, grid(), mlp(16, 1))
        optimizer = torch.optim.Adam(module.parameters(), 1e-2)
        for step in range(3):
            optimizer.zero_grad()
            squares(module, rand(20000, 3, seed=step, device=place)).backward()
            optimizer.step()
        return torch.cat([module.params, module.params.grad])

    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(train(), train())
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_long_gradient_on_a_cpu_reuses_its_memory():
    config = {"otype": "HashGrid", "n_levels": 1, "base_resolution": 128}
    module, x = tcnn.Encoding(3, config).cpu(), rand(9, 3)
    plain, cpu = module.to_torch(), _core.find_device("cpu")
    plain(x).sum().backward()
    gc.collect()
    before, addresses = _core.memory_stats(cpu).in_use, set()
    for _ in range(2):
        module.zero_grad()
        module(x).sum().backward()
        addresses.add(module.params.grad.data_ptr())
    assert len(addresses) == 1
    assert _core.memory_stats(cpu).in_use - before >= 4 * len(module.params)
    module(x).sum().backward()
    assert error(module.params.grad.share_memory_(), 2 * plain.table.grad.flatten()) < 2e-5
