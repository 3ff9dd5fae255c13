"""Depthwise and channels-last convolutions, and recurrent layers, against PyTorch's CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

import smalt
from support import assert_matches, gradients_of, is_emulated, values

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)


def laid(layout, *shape, dtype=torch.float32):
    return values(*shape, dtype=dtype).detach().contiguous(memory_format=layout).requires_grad_()


def kernels_of(function):
    with smalt.profile() as report:
        function()
    return report.kernels


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilation"),
    [(3, 1, 1, 1), (5, 2, 2, 1), (7, 1, 3, 1), (3, 2, 1, 2), (2, 4, 3, 1), (3, 3, 0, 1)],
)
def test_depthwise_convolutions(taps, stride, padding, dilation, dtype, layout, device):
    channels, height, width = (2, 6, 7) if is_emulated(device) else (35, 18, 21)
    x = laid(layout, 2, channels, height, width, dtype=dtype)
    weight, bias = values(channels, 1, taps, taps, dtype=dtype), values(channels, dtype=dtype)

    def work(x, weight, bias):
        tensors = [each.float() if x.is_cpu else each for each in (x, weight, bias)]
        return F.conv2d(*tensors, stride, padding, dilation, channels).to(dtype)

    assert_matches(work, device, x, weight, bias)


@LAYOUTS
def test_depthwise_convolutions_have_kernels_of_their_own(layout, device):
    if smalt.torch.get_device_properties(device).name.partition(":")[0] not in ("cpu", "cuda"):
        pytest.skip("only the cpu and cuda back ends have such kernels")

    def work(x, weight, bias):
        return (
            F.conv2d(x, weight, bias, (2, 1), (0, 2), groups=4),
            F.conv_transpose2d(x, weight, bias, (1, 2), 1, (0, 1), groups=4),
        )

    arguments = laid(layout, 2, 4, 150, 90), values(4, 1, 3, 5), values(4)
    kernels = kernels_of(lambda: assert_matches(work, device, *arguments))
    assert sum(kernel.launches for kernel in kernels if "Depthwise" in kernel.name) == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("taps", "stride", "groups"), [(1, 1, 1), (1, 2, 1), (3, 1, 2), (2, 2, 1)])
def test_convolutions_keep_channels_last(taps, stride, groups, dtype, device):
    x = laid(torch.channels_last, 2, 8, 5, 6, dtype=dtype)
    arguments = x, values(16, 8 // groups, taps, taps, dtype=dtype), values(16, dtype=dtype)

    def work(x, weight, bias):
        y = F.conv2d(x, weight, bias, stride, groups=groups)
        (gradient,) = torch.autograd.grad(y, x, y.detach(), retain_graph=True)
        assert y.is_contiguous(memory_format=torch.channels_last)
        assert gradient.is_contiguous(memory_format=torch.channels_last)
        return y

    assert_matches(work, device, *arguments)


CELLS = {
    "lstm": lambda **settings: torch.nn.LSTM(5, 7, **settings),
    "gru": lambda **settings: torch.nn.GRU(5, 7, **settings),
    "tanh": lambda **settings: torch.nn.RNN(5, 7, **settings),
    "relu": lambda **settings: torch.nn.RNN(5, 7, nonlinearity="relu", **settings),
}


def assert_module_matches(module, run, device, *arguments, tolerance=None):
    """`run` takes the module and the arguments. Its parameters' gradients are compared too."""
    names, parameters = zip(*module.named_parameters(), strict=True)

    def work(inputs, parameters):
        placed = copy.deepcopy(module).to(inputs[0].device)
        given = dict(zip(names, parameters, strict=True))
        return run(lambda *values: torch.func.functional_call(placed, given, values), *inputs)

    assert_matches(work, device, arguments, parameters, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("cell", CELLS)
def test_recurrent_layers(cell, dtype, device):
    module = CELLS[cell](num_layers=2, bidirectional=True, batch_first=True).to(dtype)

    def run(layers, x, hidden, memory):
        state = (hidden, memory) if cell == "lstm" else hidden
        packed = rnn.pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
        output, last = layers(packed, state)
        return layers(x), output.data, last

    shapes = (3, 4, 5), (4, 3, 7), (4, 3, 7)
    assert_module_matches(module, run, device, *(values(*each, dtype=dtype) for each in shapes))


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_recurrent_layers_can_be_differentiated_twice(cell, device):
    def run(layers, x):
        (slope,) = torch.autograd.grad(layers(x)[0].square().sum(), x, create_graph=True)
        return slope

    with torch.backends.mkldnn.flags(enabled=False):
        module = CELLS[cell](bias=cell == "gru", bidirectional=True)
        assert_module_matches(module, run, device, values(3, 2, 5))


def test_recurrent_cells_and_projections(device):
    for module in (torch.nn.LSTMCell(5, 300), torch.nn.GRUCell(5, 7)):
        assert_module_matches(module, lambda cell, x: cell(x, cell(x)), device, values(2, 5))
    with torch.backends.mkldnn.flags(enabled=False):
        projecting = CELLS["lstm"](proj_size=3)
        assert_module_matches(projecting, lambda layers, x: layers(x), device, values(3, 2, 5))


def test_a_recurrent_step_is_a_product_and_a_cell(device):
    module, x = CELLS["lstm"]().to(device), torch.randn(9, 2, 5, device=device)
    kernels = kernels_of(lambda: gradients_of(module(x)[0], list(module.parameters())))
    assert sum(kernel.launches for kernel in kernels if "Cell" in kernel.name) == 2 * 9
    assert sum(kernel.launches for kernel in kernels) < 4 * 9 + 30


def test_recurrent_layers_under_autocast_and_with_dropout(device):
    module, x = CELLS["lstm"](num_layers=2, dropout=0.5).eval(), torch.randn(6, 3, 5)
    expected = module(x)[0]
    module.to(device)
    with torch.autocast("smalt", torch.bfloat16), torch.inference_mode():
        output = module(x.to(device))[0]
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(output.float().cpu(), expected, rtol=0, atol=1e-2)
    (_, (kept, _)), (_, (dropped, _)) = module(x.to(device)), module.train()(x.to(device))
    assert torch.equal(kept[0], dropped[0])
    assert not torch.allclose(kept[1], dropped[1])
