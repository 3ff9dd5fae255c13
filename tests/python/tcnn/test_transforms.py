"""torch.func, forward mode and vectorised Jacobians, beside the same on a float64 copy."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx

import smalt
from networks import reference
from networks.support import error, grid, mlp
from tcnn.support import SMOOTH_MLP, make, rand
from tcnn.test_tracers import needs_export

pytestmark = pytest.mark.usefixtures("place")

TINY_GRID = grid(2, interpolation="Smoothstep", base_resolution=2, log2_hashmap_size=3)
KINDS = {
    "network": (None, mlp(4, 1, activation="Tanh")),
    "encoding": (TINY_GRID, None),
    "both": (TINY_GRID, mlp(4, 1, activation="Softplus")),
}


def loss_of(f):
    return lambda x, params: f(x, params).sin().sum()


def stack(values):
    return torch.stack([values, 0.5 * values, values.flip(0)])


def through_forward_mode(f, x, params):
    """Over a backward pass too."""
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.requires_grad_(), x.detach().cos())
        y = f(dual, params)
        (slope,) = torch.autograd.grad(y.square().sum(), dual)
        return [forward_ad.unpack_dual(each).tangent for each in (y, slope)]


def then_backward(transformed):
    def gradients(f, x, params):
        leaves = x.requires_grad_(), params.requires_grad_()
        return torch.autograd.grad(transformed(f, *leaves).square().sum(), leaves)

    return gradients


def per_row(transform):
    return lambda f, x, p: func.vmap(transform(f), (0, None))(x, p)


BOTH = (0, 1)
TRANSFORMS = {
    "vmap": lambda f, x, p: func.vmap(f, (1, None))(stack(x).transpose(0, 1), p),
    "ensemble": lambda f, x, p: func.vmap(f, (None, 0))(x, stack(p)),
    "nested": lambda f, x, p: func.vmap(func.vmap(f, (None, 0)), (0, None))(stack(x), stack(p)),
    "ensemble_of_rows": lambda f, x, p: func.vmap(func.vmap(f, (0, None)))(stack(x), stack(p)),
    "grad": lambda f, x, p: func.grad(loss_of(f), BOTH)(x, p),
    "per_sample_grad": per_row(lambda f: func.grad(loss_of(f), BOTH)),
    "ensemble_grad": lambda f, x, p: func.vmap(func.grad(loss_of(f), BOTH))(stack(x), stack(p)),
    "vjp": lambda f, x, p: func.vjp(f, x, p)[1](f(x, p)),
    "jvp": lambda f, x, p: func.jvp(f, (x, p), (x.cos(), p.sin())),
    "jacrev": lambda f, x, p: func.jacrev(f, BOTH)(x, p),
    "jacrev_without_grad": lambda f, x, p: torch.no_grad()(func.jacrev(f))(x, p),
    "jacfwd": lambda f, x, p: func.jacfwd(f, BOTH)(x, p),
    "hessian": per_row(func.hessian),
    "mixed_hessian": lambda f, x, p: func.jacfwd(func.grad(loss_of(f), BOTH))(x, p),
    "forward_twice": lambda f, x, p: func.jacfwd(func.jacfwd(lambda z: f(z * z, p)))(x),
    "reverse_of_forward": per_row(lambda f: func.jacrev(func.jacfwd(f))),
    "third": per_row(lambda f: func.jacfwd(func.hessian(loss_of(f)))),
    "forward_mode": through_forward_mode,
    "trained_ensemble": then_backward(lambda f, x, p: func.vmap(f, (None, 0))(x, stack(p))),
    "trained_hessian": then_backward(per_row(func.hessian)),
    "vectorised": lambda f, x, p: functional.jacobian(f, (x, p), vectorize=True),
    "vectorised_forward": lambda f, x, p: functional.jacobian(
        f, (x, p), vectorize=True, strategy="forward-mode"
    ),
    "vectorised_hessian": lambda f, x, p: functional.hessian(
        lambda z: loss_of(f)(z, p), x, vectorize=True
    ),
    "trained_vectorised": then_backward(
        lambda f, x, p: functional.jacobian(f, (x, p), create_graph=True, vectorize=True)[0]
    ),
}
ON_EVERY_CLASS = ["vmap", "ensemble_grad", "jvp", "jacrev", "jacfwd", "hessian", "vectorised"]


def as_function(module):
    return lambda x, params: func.functional_call(module, {"params": params}, (x,))


def plain_function(module, kind):
    """The same in float64 PyTorch. The grid is that of `to_torch()`, which has tests of its own."""
    encoding, network = KINDS[kind]
    features = encoding and make(encoding, None)[0].cpu().to_torch().double()

    def f(x, params):
        views, y = module.named_views(params), x.reshape(-1, 3)
        if encoding:
            table = torch.cat([views["levels.0"], views["levels.1"]])
            y = func.functional_call(features, {"table": table}, (y,))
        if network:
            y = torch.nn.functional.pad(y, (0, 16 - y.shape[1]), value=0 if encoding else 1)
            hidden = reference.ACTIVATIONS[network["activation"]](y @ views["layers.0.weight"].T)
            y = hidden @ views["layers.1.weight"][:2].T
        return y.reshape(*x.shape[:-1], -1)

    return f


@pytest.mark.parametrize(
    ("kind", "name"),
    [("both", name) for name in TRANSFORMS]
    + [(kind, name) for kind in ("network", "encoding") for name in ON_EVERY_CLASS],
)
def test_transforms(kind, name):
    module, _ = make(*KINDS[kind])
    x, params = rand(2, 3, device=module.params.device), module.params.detach()
    wanted = TRANSFORMS[name](plain_function(module, kind), x.cpu().double(), params.cpu().double())
    actual = TRANSFORMS[name](as_function(module), x, params)
    if isinstance(wanted, torch.Tensor):
        actual, wanted = [actual], [wanted]
    errors = [error(*pair) for pair in zip(actual, wanted, strict=True)]
    assert all(each < 2e-5 for each in errors), errors


def test_a_batch_of_inputs_is_one_call():
    module, _ = make()
    x = rand(5, 7, 3, device=module.params.device)
    launches = []
    for call in (lambda: module(x.flatten(0, 1)), lambda: func.vmap(module)(x)):
        with smalt.profile() as report:
            y = call()
        launches.append((sum(kernel.launches for kernel in report.kernels), y.flatten().tolist()))
    assert launches[0] == launches[1]


@pytest.mark.parametrize("param_dim", [None, 0, 1])
def test_batches_whose_rows_are_not_evenly_spaced(param_dim):
    """The inputs are a slice, and the mean makes one gradient stand for every call's."""
    module, _ = make(*KINDS["network"])
    x, params = rand(3, 7, 4, device=module.params.device), module.params.detach()
    params = params if param_dim is None else stack(params).movedim(0, param_dim).contiguous()
    train = then_backward(lambda f, x, p: func.vmap(f, (0, param_dim))(x[:, :5, 1:], p).sum(0))
    wanted = train(plain_function(module, "network"), x.cpu().double(), params.cpu().double())
    actual = train(as_function(module), x, params)
    assert all(error(*pair) < 2e-5 for pair in zip(actual, wanted, strict=True))


def test_stacked_modules_train_as_they_do_apart():
    modules = [make(None, SMOOTH_MLP)[0] for _ in range(3)]
    for scale, module in enumerate(modules, 1):
        module.params.data /= scale
    stacked, _ = func.stack_module_state(modules)
    x = rand(3, 9, 3, device=modules[0].params.device)
    y = func.vmap(lambda state, own: func.functional_call(modules[0], state, (own,)))(stacked, x)
    y.square().sum().backward()
    for module, own, gradient in zip(modules, x, stacked["params"].grad, strict=True):
        module(own).square().sum().backward()
        assert error(gradient, module.params.grad) < 1e-6


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, _: torch.compile(f, backend="aot_eager", fullgraph=True),
        lambda f, x: make_fx(f)(x / 2),
    ],
)
@needs_export
def test_a_transform_under_a_tracer(trace):
    module, _ = make()
    x = rand(4, 3, device=module.params.device)

    def jacobian(points):
        return func.jacfwd(func.jacrev(module))(points)

    assert error(trace(jacobian, x)(x), jacobian(x)) < 1e-6
