"""Modules beside their float64 references."""

import pytest
import torch

from networks import reference
from networks.support import IDENTITY, error, grid, mlp, uniform
from smalt import tcnn

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SMOOTH_GRID = grid(interpolation="Smoothstep")
SMOOTH_MLP = mlp(16, 2, activation="Softplus")


def rand(*shape, seed=0, device="cpu"):
    return torch.from_numpy(uniform(*shape, seed=seed)).to(device)


def make(encoding=SMOOTH_GRID, network=SMOOTH_MLP, precision="float32", inputs=3, outputs=2):
    """A module whose parameters are all large enough to matter, and its reference."""
    dtype = getattr(torch, precision)
    if network is None:
        module, outputs = tcnn.Encoding(inputs, encoding, dtype=dtype), None
    elif encoding is None:
        module = tcnn.Network(inputs, outputs, network, dtype=dtype)
    else:
        module = tcnn.NetworkWithInputEncoding(inputs, outputs, encoding, network, dtype=dtype)
    module.params.data.copy_(rand(len(module.params), seed=5) - 0.5)
    return module, reference.Network(inputs, outputs, encoding or IDENTITY, network, precision)


def check_loss(module, expected, loss, x, tolerance=2e-5, call=None):
    """Compares `loss(f, x)`, and its gradients for x and the parameters, with the reference's."""
    x = x.detach().to(module.params.device).requires_grad_()
    module.zero_grad()
    actual = loss(module if call is None else call, x)
    actual.backward()
    exact_x, params = (t.detach().cpu().double().requires_grad_() for t in (x, module.params))
    exact = loss(lambda points: expected(points, params), exact_x)
    exact.backward()
    pairs = [(actual, exact), (x.grad, exact_x.grad)]
    pairs += [(module.params.grad, params.grad)] if len(params) else []
    errors = [error(*pair) for pair in pairs]
    assert all(each < tolerance for each in errors), errors


def squares(f, x):
    return (f(x).double() - 1).square().sum()


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def eikonal(f, x):
    y = f(x).double()
    return (slope(y[:, 0], x).norm(dim=1) - 1).square().mean() + y.square().mean()
