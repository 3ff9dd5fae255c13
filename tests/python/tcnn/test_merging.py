"""A loss on the outputs and on their gradient takes one backward pass, whenever that is right."""

import pytest
import torch

from networks.support import error, mlp
from smalt.tcnn._function import Function
from tcnn.support import SMOOTH_GRID, SMOOTH_MLP, check_loss, eikonal, make, rand, slope

pytestmark = pytest.mark.usefixtures("place")

KINDS = {
    "network": (None, mlp(16, 2, activation="Tanh", output_activation="Sigmoid", use_biases=True)),
    "grid": (SMOOTH_GRID, None),
    "both": (SMOOTH_GRID, SMOOTH_MLP),
}


@pytest.fixture
def passes(monkeypatch):
    """How many directions each backward call has had."""
    counts, launch = [], Function.launch_backward

    def counted(self, x, params, upstream, directions, *rest):
        counts.append(len(directions))
        return launch(self, x, params, upstream, directions, *rest)

    monkeypatch.setattr(Function, "launch_backward", counted)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_an_eikonal_step(kind, passes, variant):
    check_loss(*make(*KINDS[kind]), eikonal, rand(33, 3))
    assert passes == [0, 1]


def test_only_one_of_two_gradients_is_merged(passes):
    def loss(f, x):
        y = f(x).double()
        return (slope(y[:, 0], x) * slope(y[:, 1].sin(), x)).square().sum() + y.sum()

    check_loss(*make(*KINDS["network"]), loss, rand(33, 3))
    assert passes == [0, 0, 1, 1]


def test_passes_through_one_graph_stay_apart(place):
    """Some leave out one of the two nodes, and one fails between them."""
    module, expected = make(*KINDS["network"])

    def fail(_):
        raise KeyError

    def results(f, x, params):
        y = f(x)
        of_values, of_slopes = y.square().sum(), slope(y, x).square().sum()
        hook = y.register_hook(fail)
        with pytest.raises(KeyError):
            torch.autograd.grad(of_values + of_slopes, params, retain_graph=True)
        hook.remove()
        cases = [(of_values, params), (of_values + of_slopes, y), (of_values + of_slopes, x)]
        cases += [(of_slopes, params), (of_values, x), (of_values + of_slopes, params)]
        return [torch.autograd.grad(*case, retain_graph=True)[0] for case in cases]

    x = rand(19, 3, device=place).requires_grad_()
    exact_x, params = (t.detach().cpu().double().requires_grad_() for t in (x, module.params))
    exact = results(lambda points: expected(points, params), exact_x, params)
    actual = results(module, x, module.params)
    errors = [error(*pair) for pair in zip(actual, exact, strict=True)]
    assert all(each < 2e-5 for each in errors), errors
