"""What a CPU thread does in a way of its own: rows, folds, transposes, integers and series."""

import itertools
import math

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import smalt
from conftest import NAMES
from support import TOLERANCE, assert_matches, values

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


@pytest.mark.parametrize("shape", [(1500, 3), (5000, 40), (7, 300)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16], ids=str)
@pytest.mark.parametrize("turned", [False, True])
def test_stacks_of_rows_are_indexed_in_order(shape, dtype, turned):
    x = values(*shape[::-1], dtype=dtype).T if turned else values(*shape, dtype=dtype)
    for dim, size in enumerate(shape):
        line, each = torch.randint(size, (size,)), torch.randint(size, shape)

        def work(x, line, each, dim=dim, size=size):
            wrapped = (slice(None),) * dim + (line - size * (line % 2),)
            return (
                *(x.index_select(dim, line), x[wrapped], x.gather(dim, each)),
                *(x.index_add(dim, line, x), x.scatter_add(dim, each, x)),
                x.detach().scatter(dim, each, x.detach()),  # The last of equal indices wins.
                x.detach().scatter_reduce(dim, each, x.detach(), "amax"),
            )

        assert_matches(work, CPU, x, line, each)
        line[-2] = size
        with pytest.raises(IndexError, match=f"index {size} "):
            x.detach().to(CPU).index_select(dim, line.to(CPU))


@pytest.mark.parametrize("shape", [(500, 3), (2, 70, 131), (3, 1, 9, 5)], ids=str)
def test_the_first_extreme_is_found_along_any_dimension(shape):
    x = torch.randint(40, shape).float()
    x.view(-1)[[7, 19, 22]] = math.nan
    for given, dim in itertools.product([x, x.mT.contiguous().mT], range(len(shape))):
        assert_matches_by("FindFirst", lambda x, dim=dim: (*x.max(dim), x.argmin(dim)), given)


@pytest.mark.parametrize("plane", [(7, 7), (1, 30), (9, 2), (33, 31)], ids=str)
@pytest.mark.parametrize(
    ("taps", "dilation", "padding"), [((3, 3), 1, 1), ((2, 5), 3, (4, 6)), ((1, 3), 1, (0, 1))]
)
def test_the_patches_of_small_planes_are_shifted_copies(plane, taps, dilation, padding):
    x, weight = values(3, 4, *plane), values(5, 4, *taps)
    options = {"dilation": dilation, "padding": padding}
    patches = values(*F.unfold(x, taps, **options).shape)
    assert_matches_by("Patches", lambda x, weight: F.conv2d(x, weight, **options), x, weight)
    assert_matches_by("Patches", lambda y: F.fold(y, plane, taps, **options), patches)


@pytest.mark.parametrize("shape", [(700, 3), (2, 9, 11, 24)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_map_normalises_few_channels_that_come_last(shape, dtype):
    x = (values(*shape, dtype=dtype) + 5).movedim(-1, 1)
    running, parameters = torch.rand(2, shape[-1], dtype=dtype), values(2, shape[-1], dtype=dtype)

    def work(x, mean, variance, parameters):
        return F.batch_norm(x, mean, variance, *parameters, training=True)

    assert_matches(work, CPU, x, *running, parameters)
    with torch.no_grad():
        assert_matches_by("Map", lambda x: F.batch_norm(x, None, None, training=True), x.detach())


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


@pytest.mark.parametrize(
    ("kernel", "dtype", "shape"),
    [
        ("DoubleProduct", torch.float64, (2, 5, 4, 7)),
        ("DoubleProduct", torch.float64, (1, 200, 131, 197)),
        ("DoubleProduct", torch.float64, (3, 13, 300, 9)),
        ("ThinProduct", torch.float64, (2, 300, 531, 1)),
        ("ThinProduct", torch.float64, (3, 2, 531, 300)),
        ("ThinProduct", torch.float64, (2, 1, 135, 1)),
        ("ThinProduct", torch.float32, (2, 300, 37, 1)),
        ("TinyProducts", torch.float32, (700, 3, 4, 2)),
        ("TinyProducts", torch.float64, (2, 5, 3, 7)),
    ],
    ids=str,
)
def test_float64_and_thin_products_have_kernels_of_their_own(kernel, dtype, shape):
    batch, rows, depth, columns = shape
    sizes = [(batch, rows, depth), (batch, depth, columns), (columns,)]
    left, right, bias = (values(*size, dtype=dtype) for size in sizes)
    for function in (
        lambda left, right, bias: bias.baddbmm(left, right, alpha=-2, beta=0.5),
        lambda left, right, bias: (bias.detach() / 0).baddbmm(left, right, beta=0),
        lambda left, right, _: (left @ right).detach().baddbmm_(left, right.mT.contiguous().mT),
    ):
        assert_matches_by(kernel, function, left, right, bias)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(1, 9, 131, 1), (3, 5, 3, 600), (2, 4, 600, 530)], ids=str)
def test_integer_products_wrap(shape, dtype):
    batch, rows, depth, columns = shape
    sizes = [(batch, rows, depth), (batch, depth, columns), (columns,)]
    left, right, bias = (torch.randint(2**40, size).to(dtype) for size in sizes)
    for function in (
        lambda left, right, _: left.bmm(right),
        lambda left, right, bias: bias.baddbmm(left, right.mT.contiguous().mT, alpha=3, beta=2),
    ):
        assert_matches_by("IntegerProduct", function, left, right, bias)


def assert_normalizes(kernels, function, *arguments):
    """Outputs and gradients, against float64."""

    def results(place, dtype):
        inputs = [x.detach().to(place, dtype).requires_grad_(x.requires_grad) for x in arguments]
        y = function(*inputs)
        weights = torch.rand(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], weights.to(y))

    dtype = arguments[0].dtype
    with smalt.profile() as report:
        found = results(CPU, dtype)
    for kernel in kernels:
        assert any(kernel in each.name for each in report.kernels), report
    for ours, exact in zip(found, results("cpu", torch.float64), strict=True):
        allowed = TOLERANCE[dtype] * float(exact.detach().abs().max())
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=0, atol=allowed)


ROW_KERNELS = ("NormalizeRows", "DifferentiateRows")


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 300), (7, 19, 21), (2, 1, 2500)], ids=str)
def test_layers_are_normalized_in_place(shape, dtype):
    x, weight, bias = (values(*size, dtype=dtype) for size in (shape, shape[2:], shape[2:]))
    for function, *arguments in (
        (lambda x, w, b: F.layer_norm(x, shape[2:], w, b), x, weight, bias),
        (lambda x, w: F.layer_norm(x, shape[2:], w), x.detach(), weight),
        (lambda x, b: F.layer_norm(x, shape[2:], None, b), x, bias),
        (lambda x: F.layer_norm(x, shape[1:]), x),
        (lambda x, w: F.rms_norm(x, shape[2:], w, 1e-3), x, weight),
    ):
        assert_normalizes(ROW_KERNELS, function, *arguments)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("shape", [(40, 60), (19, 12, 3, 3), (1, 6, 9, 9), (4, 6, 40, 37)], ids=str)
def test_groups_are_normalized_in_place(shape, groups, dtype):
    x, weight, bias = (values(*size, dtype=dtype) for size in (shape, shape[1:2], shape[1:2]))
    assert_normalizes(ROW_KERNELS, lambda x, w, b: F.group_norm(x, groups, w, b), x, weight, bias)
    assert_normalizes(ROW_KERNELS, lambda x: F.group_norm(x, groups), x)
    if shape[-1] == 37:
        assert_normalizes(ROW_KERNELS, lambda x, w: F.instance_norm(x, weight=w), x, weight)


def test_normalized_rows_keep_their_digits_and_their_nans():
    x = torch.randn(6, 100_000)
    x[0] += 1000
    x[1], x[2, 0], x[3, 0], x[4, 7] = 1e37, 1e4, math.inf, math.nan
    ours = F.layer_norm(x.to(CPU), x.shape[1:]).cpu()
    centred = x.double() - x.double().mean(1, keepdim=True)
    exact = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(ours, exact.float(), rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("how", ["sum", "mean", "max", "min", "prod"])
@pytest.mark.parametrize("shape", [(2, 1500), (2, 1500, 3), (2, 9, 1100)], ids=str)
def test_segments_are_walked(shape, how, dtype):
    x = (1 + torch.randn(shape, dtype=dtype) / 100).requires_grad_()
    offsets = torch.tensor([[0, 2, 2, shape[1]], [1, 2, 5, 7]])

    def reduced(x, offsets):
        return torch.segment_reduce(x, how, offsets=offsets, axis=1, initial=1.0)

    assert_matches_by("WalkSegments", reduced, x, offsets)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64], ids=str)
def test_wide_rows_are_sorted_by_comparison(dtype):
    x = values(40, 30, dtype=dtype).detach()
    x[:, :20] = x[torch.randint(3, (40,)), :20]
    x = x[torch.randint(40, (100,))]
    assert_matches_by("SortRows", lambda x: x.unique(dim=0, return_inverse=True), x)
    assert_matches_by("SortRows", lambda x: x.T.unique(dim=1, return_counts=True), x)


def test_equal_stops_early_and_misses_nothing():
    x = torch.randn(1, 3, 70, 500).transpose(1, 3).to(CPU)

    def launches(other, expected):
        with smalt.profile() as report:
            assert torch.equal(x, other) == expected
        return sum(each.launches for each in report.kernels)

    assert launches(x + 1, False) < launches(x.contiguous(), True)
    for place in itertools.product([0], [0, 499], [0, 4, 5, 17, 18, 69], range(3)):
        other = x.clone()
        other[place] += 1
        assert not torch.equal(x, other)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_nextafter_steps_exactly(dtype):
    x = torch.cat([spread_over(torch.float32)[::50], torch.tensor([0, -0.0, math.inf, math.nan])])
    x, toward = torch.cartesian_prod(x, torch.cat([x[::40], x[-4:], -x[-2:]])).to(dtype).unbind(1)
    with smalt.profile() as report:
        ours, exact = x.to(CPU).nextafter(toward.to(CPU)).cpu(), x.nextafter(toward)
    assert any("NextAfterWord" in each.name for each in report.kernels), report
    torch.testing.assert_close(ours, exact, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ours.nan_to_num().signbit(), exact.nan_to_num().signbit())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_signs_of_16_bit_floats_are_set_in_their_bits(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[~x.isnan()].view(2, -1)
    for function in (torch.neg, torch.abs, lambda x: x.copysign(x[0].roll(9) * x[1] + 1)):
        assert_matches_by("Word", lambda x, f=function: f(x).view(torch.int16), x)


def test_floats_are_truncated_to_int32():
    x = spread_over(torch.float32)
    x = torch.cat([x[x.abs() < 2**62], torch.tensor([2.0**31, -(2.0**31), 3 * 2.0**31])])
    with smalt.profile() as report:
        assert torch.equal(x.to(CPU).int().cpu(), x.long().int())
    assert any("TruncateWord" in each.name for each in report.kernels), report


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("length", [1, 2, 7, 64, 1000])
@pytest.mark.parametrize("side", ["left", "right"])
def test_values_are_searched_for_abreast(side, length, dtype):
    edges = torch.randint(-50, 50, (3, length)).to(dtype).sort().values
    x = torch.randint(-60, 60, (3, 101)).to(dtype)
    if dtype.is_floating_point:
        x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    for each in (edges, edges[0]):
        assert_matches_by("SearchAbreast", lambda *a: torch.searchsorted(*a, side=side), each, x)


@pytest.mark.parametrize("shape", [(1,), (700,), (3, 40, 300), (50, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool], ids=str)
def test_running_extremes_take_one_pass(shape, dtype):
    x = torch.randint(-9, 9, shape).to(dtype)
    if dtype.is_floating_point:
        x.view(-1)[70::97] = math.nan
    for dim, function in itertools.product(range(x.ndim), (torch.cummax, torch.cummin)):
        with smalt.profile() as report:
            found = [each.cpu() for each in function(x.to(CPU), dim)]
        assert any("RunningExtreme" in each.name for each in report.kernels), report
        torch.testing.assert_close(found, list(function(x, dim)), rtol=0, atol=0, equal_nan=True)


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


@pytest.mark.parametrize(
    ("dtype", "name", "floor"),
    [(torch.float32, name, 0) for name in ("i0", "i1", "i0e", "i1e", "gammaln")]
    + [(torch.float32, name, 0.1) for name in ("j0", "j1")]
    + [(dtype, "polygamma", 0) for dtype in (torch.float32, torch.float64)],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fixed_series_is_within_a_few_roundings(dtype, name, floor):
    x = spread_over(dtype)
    x = x[~(x.abs() > 88)] if name in ("i0", "i1") else x
    wide = x.double().numpy()
    if name == "polygamma":
        reflected = (np.pi / np.sin(np.pi * (wide - wide.round()))) ** 2 - scipy.special.zeta(
            2, 1 + abs(wide)
        )
        exact = np.where(wide < 0, reflected, scipy.special.zeta(2, abs(wide)))
        exact[wide == -math.inf] = math.inf
    else:
        exact = getattr(scipy.special, name)(wide)
        exact[np.isinf(wide) & np.isinf(exact)] = math.inf
    arguments = (1, x.to(CPU)) if name == "polygamma" else (x.to(CPU),)
    with smalt.profile() as report:
        ours = getattr(torch.special, f"bessel_{name}" if floor else name)(*arguments).cpu()
    assert any("FixedSeries" in each.name for each in report.kernels), report
    info, roundings = torch.finfo(dtype), 8
    allowed = {"rtol": roundings * info.eps, "atol": roundings * info.eps * (floor or info.tiny)}
    torch.testing.assert_close(ours, torch.from_numpy(exact).to(dtype), **allowed, equal_nan=True)
