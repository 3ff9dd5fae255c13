"""The private names of `tinycudann.modules`, used as its users' programs use them."""

import copy
from types import SimpleNamespace

import pytest
import torch

import smalt
from networks import reference
from networks.support import IDENTITY, TOLERANCE, error, grid
from smalt.tcnn.modules import (
    _C,
    Encoding,
    Module,
    _module_function,
    _module_function_backward,
    _torch_precision,
)
from tcnn.support import SMOOTH_GRID, SMOOTH_MLP, check_loss, eikonal, make, rand, squares

pytestmark = pytest.mark.usefixtures("place")

HANDLES = {
    "network": (lambda: _C.create_network(3, 2, SMOOTH_MLP), (16, IDENTITY, SMOOTH_MLP)),
    "encoding": (
        lambda: _C.create_encoding(3, SMOOTH_GRID, _C.preferred_precision()),
        (None, SMOOTH_GRID, None),
    ),
    "both": (
        lambda: _C.create_network_with_input_encoding(3, 2, SMOOTH_GRID, SMOOTH_MLP),
        (16, SMOOTH_GRID, SMOOTH_MLP),
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize("kind", HANDLES)
def test_a_hypernetwork_supplies_the_parameters(kind, float16, place):
    create, description = HANDLES[kind]
    with smalt.settings.override(tcnn_float16=float16):
        handle = copy.deepcopy(create())
    dtype, expected = _torch_precision(handle.param_precision()), reference.Network(3, *description)
    assert dtype == (torch.float16 if float16 else torch.float32)
    assert handle.initial_params(1).device == torch.device(place)
    basis, x = rand(handle.n_params(), 4) - 0.5, rand(_C.batch_size_granularity(), 3)
    code, exact_code = (rand(4, seed=1).to(to).requires_grad_() for to in (place, torch.float64))
    y = _module_function.apply(handle, x.to(place), (basis.to(place) @ code).to(dtype), 128.0)
    exact = expected(x.double(), basis.double() @ exact_code)
    for each in (y, exact):
        each.double().square().mean().backward()
    assert y.dtype == dtype
    assert max(error(y, exact), error(code.grad, exact_code.grad)) < 2 * TOLERANCE["float16"]


def test_the_function_is_twice_differentiable():
    module, expected = make(network=None)

    def call(x):
        return _module_function.apply(module.native_tcnn_module, x, module.params, 128.0)

    check_loss(module, expected, eikonal, rand(9, 3), 1e-4, call=call)


@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
def test_the_backward_function_passes_gradcheck(place):
    encoding = Encoding(3, grid(2, interpolation="Smoothstep", log2_hashmap_size=4))
    handle, x = encoding.native_tcnn_module, rand(1, 3, device=place).requires_grad_()
    upstream = rand(1, 4, device=place).to(_torch_precision(_C.preferred_precision()))

    def backward(upstream, params):
        context, y = handle.fwd(x, params)
        forward = SimpleNamespace(native_tcnn_module=handle, loss_scale=1.0, native_ctx=context)
        return _module_function_backward.apply(forward, upstream, x, params, y)

    params, options = encoding.params, {"eps": 1e-3, "nondet_tol": 1e-6}
    assert torch.autograd.gradcheck(lambda given: backward(upstream, given), params, **options)
    assert backward(upstream, params.detach())[1].shape == ()
    upstream.requires_grad_()
    assert torch.autograd.gradcheck(lambda w: backward(w, params), upstream, atol=1e-4, **options)


class Own(Module):
    def __init__(self):
        self.config = SMOOTH_GRID
        super().__init__(seed=7)

    def _native_tcnn_module(self):
        return _C.create_encoding(3, self.config, _C.Precision.Fp32)


def test_a_subclass_of_the_base_class_makes_its_own_handle():
    module = copy.deepcopy(Own())
    assert torch.equal(module.params, Encoding(3, SMOOTH_GRID, 7).params)
    check_loss(module, reference.Network(3, None, SMOOTH_GRID, None), squares, rand(9, 3))
