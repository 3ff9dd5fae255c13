"""Softmax and the normalisations, in each way that their lines are shared out, against float64."""

import pytest
import torch
import torch.nn.functional as F

import smalt
from support import TOLERANCE, assert_matches, gradients_of, is_emulated, moved, values

DTYPES = [torch.float32, torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.slow)]


def assert_accurate(function, device, *arguments):
    """PyTorch's own sums are not accurate enough to judge by in 16 bits."""

    def results(inputs):
        output = function(*inputs)
        return [output, *gradients_of(output, inputs), *inputs]

    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in arguments]
    tolerance = TOLERANCE[arguments[0].dtype]
    for ours, theirs in zip(
        results([moved(x, device) for x in arguments]), results(exact), strict=True
    ):
        allowed = tolerance * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=allowed)


def launches(function):
    with smalt.profile() as report:
        function()
    return sum(kernel.launches for kernel in report.kernels)


# Lines that are short, of odd lengths, a warp's, a group's, and so long that they are split.
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(70, 5), (37, 24), (9, 131), (5, 1000), (2, 70_001)], ids=str)
@pytest.mark.parametrize("turned", [False, True], ids=["along", "across"])
def test_rows(turned, shape, dtype, device):
    rows, length = (min(shape[0], 9), min(shape[1], 333)) if is_emulated(device) else shape
    x = values(length, rows, dtype=dtype).T if turned else values(rows, length, dtype=dtype)
    weight, bias = values(length, dtype=dtype), values(length, dtype=dtype)
    assert_accurate(lambda x: x.softmax(1), device, x)
    assert_accurate(lambda x: x.log_softmax(1), device, x)
    assert_accurate(lambda x, *rest: F.layer_norm(x, [length], *rest), device, x, weight, bias)
    assert_accurate(lambda x, weight: F.rms_norm(x, [length], weight, 1e-3), device, x, weight)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 24, 7, 7), (5, 6, 66, 70), (300, 40, 1, 1)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_channels(layout, shape, dtype, device):
    if is_emulated(device):
        shape = [min(size, most) for size, most in zip(shape, (40, 6, 7, 9), strict=True)]
    x = values(*shape, dtype=dtype).detach().contiguous(memory_format=layout).requires_grad_()
    weight, bias = (values(shape[1], dtype=dtype) for _ in range(2))
    mean, variance = torch.randn(shape[1]).to(dtype), torch.rand(shape[1]).add(1).to(dtype)
    for function in (
        lambda x, w, b, *running: F.batch_norm(x, *running, w, b, training=True),
        lambda x, w, b, *running: F.batch_norm(x, *running, w, b),
        lambda x, w, b, *_: F.group_norm(x, 2, w, b),
    ):
        assert_accurate(function, device, x, weight, bias, mean, variance)
        output = function(*(each.to(device) for each in (x, weight, bias, mean, variance)))
        assert output.is_contiguous(memory_format=layout)


def test_a_layer_of_rows_is_one_launch(device):
    x = torch.randn(32, 96, device=device)  # Fewer would be split, to fill a chip of small groups.
    assert launches(lambda: (F.layer_norm(x, [96]), F.rms_norm(x, [96]), x.softmax(1))) == 3


@pytest.mark.parametrize("dim", [0, 1])
def test_a_large_mean_and_an_outlier_leave_the_variance_accurate(dim, device):
    x = torch.randn(3, 400 if is_emulated(device) else 100_000) + 1000
    x[1, 0] = -5000
    x = x.T.contiguous() if dim == 0 else x[None]
    mean, variance = torch.zeros(3, device=device), torch.zeros(3, device=device)
    F.batch_norm(x.to(device), mean, variance, training=True, momentum=1)
    exact = torch.var_mean(x.double(), 0 if dim == 0 else (0, 2))
    torch.testing.assert_close(
        (variance.cpu().double(), mean.cpu().double()), exact, rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("length", [6, 300, 70_000])
def test_softmax_of_masked_and_infinite_rows(length, device):
    x = torch.randn(6, min(length, 300) if is_emulated(device) else length)
    x[0], x[1, :-2], x[2, 3], x[3, -1] = -torch.inf, -torch.inf, torch.inf, torch.nan
    x[4] = torch.finfo(torch.float32).min
    softmaxes = (torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax)
    assert_matches(lambda x: [softmax(x, 1) for softmax in softmaxes], device, x)


def test_a_lone_element_is_not_centred_by_its_root_mean_square(device):
    assert_accurate(lambda x, weight: F.rms_norm(x, [1], weight, 1.0), device, values(1), values(1))
