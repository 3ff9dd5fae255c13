"""What a CPU thread does in a way of its own: short rows, folds, transposes and narrow integers."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import smalt
from conftest import NAMES
from support import assert_matches, values

CPU = f"smalt:{NAMES.index('cpu')}"


def assert_matches_by(kernel, function, *arguments):
    with smalt.profile() as report:
        assert_matches(function, CPU, *arguments)
    assert any(kernel in each.name for each in report.kernels), report


@pytest.mark.parametrize("shape", [(300, 3), (3, 50, 7), (2, 3, 9, 49), (5, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_short_rows_share_a_run(shape, dtype):
    x, row, column = (values(*s, dtype=dtype) for s in (shape, shape[-1:], (*shape[:-1], 1)))
    for function in (
        lambda x, row, column: (x * row, x - column, torch.cat([x, column], -1), x.flip(-1)),
        lambda x, *_: (x[..., 1:].sum(-2), x[..., 1:].sum((0, -1)), x.cumsum(0), x.tril()),
        lambda x, row, _: x.detach()[..., ::2].mul_(row.detach()[::2]),
        lambda x, row, _: torch.gt(x, row, out=(x > 9).repeat_interleave(2, -1)[..., : len(row)]),
    ):
        assert_matches(function, CPU, x, row, column)


@pytest.mark.parametrize("lines", [1, 2, 3, 8, 100])
@pytest.mark.parametrize(("rows", "length"), [(9, 37), (3, 768), (1, 20_011)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_rows_are_folded(lines, rows, length, dtype):
    x = values(rows, min(length, 100_000 // lines) + 1, lines, dtype=dtype).detach()[:, 1:]
    assert_matches_by("FoldRows", lambda x: (x.sum(1), x.amax(1), x.amin(1), x.any(1)), x)
    if dtype.is_floating_point:
        x[0, -1, 0] = x[-1, 0, -1] = math.nan
        assert_matches(lambda x: (x.mean(1), x.amax(1), x.amin(1), x.norm(dim=1)), CPU, x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("shape", [(1, 64, 64), (3, 301, 67)], ids=str)
def test_copies_transpose_in_tiles(shape, dtype):
    x = torch.randint(100, shape).to(dtype)
    assert_matches_by("Transposition", lambda x: x.mT.contiguous(), x)
    assert_matches_by("Transposition", lambda x: x[:, :, 1:].permute(2, 0, 1).contiguous(), x)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32])
def test_narrow_integers_wrap_and_compare(dtype):
    ends = (0, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    a, b = torch.randint(*ends, (2, 41, 50)).to(dtype)
    functions = [torch.add, torch.mul, torch.maximum, torch.lt, torch.eq, torch.logical_and]
    functions += [torch.bitwise_xor, lambda a, b: ~a, lambda a, b: a.where(a > b, b)]
    if dtype != torch.bool:
        functions += [torch.sub, lambda a, b: -a.abs(), lambda a, b: a.clamp(3, 99).sign()]
    for function in functions:
        assert_matches_by("Narrow", function, a, b[0])
    assert_matches(lambda a: (a > 70_000, a * 300, a + 0.5), CPU, a)


@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_grid_is_sampled_in_runs(mode, outside):
    image, grid = values(2, 3, 9, 7), torch.randn(2, 20, 30, 2)
    for aligned in (False, True):
        options = {"mode": mode, "padding_mode": outside, "align_corners": aligned}
        assert_matches(lambda x, grid, o=options: F.grid_sample(x, grid, **o), CPU, image, grid)


@pytest.mark.parametrize("shape", [(2, 5, 3, 7), (1, 200, 131, 197), (3, 13, 300, 9)], ids=str)
def test_float64_products_are_tiled(shape):
    batch, rows, depth, columns = shape
    sizes = [(batch, rows, depth), (batch, depth, columns), (columns,)]
    left, right, bias = (values(*size, dtype=torch.float64) for size in sizes)
    for function in (
        lambda left, right, bias: bias.baddbmm(left, right, alpha=-2, beta=0.5),
        lambda left, right, bias: (bias.detach() / 0).baddbmm(left, right, beta=0),
        lambda left, right, _: (left @ right).detach().baddbmm_(left, right.mT.contiguous().mT),
    ):
        assert_matches_by("DoubleProduct", function, left, right, bias)


def test_every_float16_converts_exactly():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    between = torch.cat(
        [(halves[1:].float() + halves[:-1].float()) / 2, spread_over(torch.float32)]
    )
    for x, dtype in ((halves, torch.float32), (between, torch.float16)):
        ours = x.to(CPU).to(dtype).cpu()
        torch.testing.assert_close(ours, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["fmod", "remainder", "floor_divide"])
def test_remainders_are_exact(name, dtype):
    b = torch.randn(4096, dtype=dtype).repeat(4)
    multiples = torch.randint(-1000, 1000, (4096,)) * b[:4096]
    a = torch.cat([multiples, *(multiples.nextafter(s * multiples) for s in (0, 2)), multiples / 7])
    a[-3:], b[-6:-3] = torch.tensor([1e15, math.inf, 0]), torch.tensor([0, math.inf, math.nan])
    ours = getattr(torch, name)(a.to(CPU), b.to(CPU)).cpu()
    exact = torch.from_numpy(getattr(np, name)(a.numpy(), b.numpy()))
    torch.testing.assert_close(ours[:-3], exact[:-3], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(ours[-3:], exact[-3:], equal_nan=True)


def spread_over(dtype):
    """Numbers of every size and both signs, and the special ones."""
    info = torch.finfo(dtype)
    octaves = torch.linspace(math.log2(info.tiny) - 20, math.log2(info.max) - 1, 4000).double()
    special = torch.tensor([0, 0.5, 1, info.max, math.inf, math.nan], dtype=torch.float64)
    sizes = [octaves.exp2(), special, 1 - 0.5 ** torch.arange(54).double()]
    sizes = torch.cat([*sizes, *(torch.rand(4000).double() * top for top in (1, 11, 750))])
    return torch.cat([sizes, -sizes]).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(torch.float32, name) for name in ("erfc", "erfinv", "ndtri", "atanh")]
    + [(torch.float32, name) for name in ("atan2", "hypot")]
    + [(torch.float64, name) for name in ("exp", "log", "tanh", "sin", "cos")],
)
def test_a_series_is_within_a_few_roundings(dtype, name):
    function = getattr(torch, name, None) or getattr(torch.special, name)
    inputs = [spread_over(dtype)]
    if name in ("atan2", "hypot"):
        x, special = inputs[0], torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, math.nan])
        pairs = torch.stack([x, x[torch.randperm(len(x))]], 1)
        inputs = torch.cat([pairs, torch.cartesian_prod(special, special)]).unbind(1)
    ours = function(*(x.to(CPU) for x in inputs)).cpu()
    exact = function(*(x.double() for x in inputs)).to(dtype)
    info, roundings = torch.finfo(dtype), 4
    allowed = {"rtol": roundings * info.eps, "atol": roundings * info.eps * info.tiny}
    torch.testing.assert_close(ours, exact, **allowed, equal_nan=True)
    if name != "ndtri":
        assert torch.equal(ours.nan_to_num().signbit(), exact.nan_to_num().signbit())
