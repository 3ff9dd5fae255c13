"""`module.derivatives`, beside float64 autograd."""

import pytest
import torch
from torch import func

from networks.support import TOLERANCE, error, mlp
from smalt.tcnn import dpcpp
from tcnn.support import SMOOTH_GRID, SMOOTH_MLP, check_loss, make, rand, slope

pytestmark = pytest.mark.usefixtures("place")

KINDS = {
    "network": (None, mlp(16, 2, activation="Tanh")),
    "encoding": (SMOOTH_GRID | {"n_levels": 1}, None),
    "both": (SMOOTH_GRID | {"n_levels": 1, "base_resolution": 9}, SMOOTH_MLP),
}


def by_autograd(f, x, order):
    y = f(x)
    rows = [slope(column, x) for column in y.T]
    results = [y, torch.stack(rows, 1)]
    if order == 2:
        diagonals = [[slope(each, x)[:, d] for d, each in enumerate(row.T)] for row in rows]
        results.append(torch.stack([torch.stack(each, 1) for each in diagonals], 1))
    return results


def results_of(f, x, order):
    return f.derivatives(x, order) if hasattr(f, "derivatives") else by_autograd(f, x, order)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(kind, order, precision, place):
    module, expected = make(*KINDS[kind], precision)
    module.output_dtype, x = torch.float32, rand(37, 3)
    params = module.params.detach().cpu().double()
    wanted = by_autograd(lambda z: expected(z, params), x.double().requires_grad_(), order)
    with torch.no_grad():
        actual = module.derivatives(x.to(place), order)
    errors = [error(*pair) for pair in zip(actual, wanted, strict=True)]
    assert all(each < TOLERANCE[precision] for each in errors), errors

    def loss(f, x):
        return sum(each.double().square().mean().log() for each in results_of(f, x, order))

    check_loss(module, expected, loss, x, 2 * TOLERANCE[precision])


def test_a_loss_on_one_result_alone():
    check_loss(
        *make(*KINDS["both"]), lambda f, x: results_of(f, x, 2)[2].sum(2).square().sum(), rand(9, 3)
    )


def test_the_jacobian_can_be_differentiated_twice():
    def loss(f, x):
        y, jacobian = results_of(f, x, 1)
        return slope(jacobian[:, 0] * y[:, :1], x).square().sum()

    check_loss(*make(*KINDS["both"]), loss, rand(9, 3))


def test_under_transforms_and_tracers(place):
    module, x = make()[0], rand(5, 3, device=place)
    module.max_level = 3
    wanted = module.derivatives(x, 2)
    assert error(wanted[1], func.vmap(func.jacrev(module))(x)) < 2e-5
    compiled = torch.compile(module.derivatives, backend="aot_eager", fullgraph=True)
    for actual in (func.vmap(lambda row: module.derivatives(row, 2))(x), compiled(x, 2)):
        assert all(error(*pair) < 2e-5 for pair in zip(actual, wanted, strict=True))
        gradients = [
            torch.autograd.grad(each[2].sum(), module.params, retain_graph=True)[0]
            for each in (actual, wanted)
        ]
        assert error(*gradients) < 2e-5
    hessians = torch.autograd.functional.jacobian(
        lambda z: module.derivatives(z)[1].sum(0), x, vectorize=True
    )
    assert error(hessians.diagonal(dim1=1, dim2=3).transpose(0, 1), wanted[2]) < 2e-5


def test_odd_inputs(place):
    module = make()[0]
    y, jacobian = module.derivatives(rand(0, 3, device=place))
    assert (y.shape, jacobian.shape) == ((0, 2), (0, 2, 3))
    jacobian.sum().backward()
    assert not module.params.grad.any()
    x = rand(3, 3, device=place).double()
    x[1, 2] = torch.inf
    for each in module.derivatives(x, 2):
        assert each.isnan().flatten(1).all(1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="order is 3"):
        module.derivatives(x, 3)
    with pytest.raises(RuntimeError, match=r"shape \(3, 2\); give \(batch, 3\)"):
        module.derivatives(x[:, :2])


def test_padded_modules(place):
    x = rand(5, 3, device=place).requires_grad_()
    for module in (
        dpcpp.Network(3, 2, SMOOTH_MLP, dtype=torch.float32, use_bias=False),
        dpcpp.Encoding(3, {"otype": "Frequency", "n_frequencies": 1}, 8),
    ):
        pairs = zip(module.derivatives(x), by_autograd(module.to_torch(), x, 1), strict=True)
        assert all(error(*pair) < 2e-5 for pair in pairs)
