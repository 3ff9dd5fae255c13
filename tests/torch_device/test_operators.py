"""The kernels that index, order and resample, at sizes and in layouts that take each path."""

import itertools
import math
from functools import partial

import pytest
import scipy.special
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import smalt.torch
from support import assert_matches, assert_same_layout, is_emulated, moved, values

FLOATS = [torch.float32, torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.slow)]


def assert_matches_in_float32(function, device, *arguments):
    """PyTorch's CPU sums some gradients in 16 bits, and lacks some kernels for them."""

    def exactly(*inputs):
        if not inputs[0].is_cpu or inputs[0].dtype != torch.bfloat16:
            return function(*inputs)
        results = function(*(x.float() if x.is_floating_point() else x for x in inputs))
        return [x.bfloat16() if x.is_floating_point() else x for x in results]

    assert_matches(exactly, device, *arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_subscripts(dtype, device):
    def work(x, rows, columns, mask):
        assigned = x.clone()
        assigned[:, mask[0]] = 2
        return (
            x[rows],
            x[:, rows, columns[:, None]],
            x[rows, :, rows],
            x[mask],
            x[mask[:, :, 0]],
            x.permute(2, 0, 1)[columns],
            assigned,
            x.index_put([mask[:, :, 0]], x[0, 0].flip(0)),
            x.masked_scatter(mask, x.flip(1)),
            mask.nonzero(),
            mask.nonzero_static(size=9),
        )

    x = values(4, 5, 72 if is_emulated(device) else 4008, dtype=dtype)
    assert_matches(
        work, device, x, torch.tensor([3, -1, 0]), torch.tensor([-9, 5]), torch.rand(x.shape) < 0.3
    )


def test_more_subscripts_than_a_launch_takes(device):
    x, index = values(*[2] * 8), torch.randint(-2, 2, [8, 5])
    assert_matches(lambda x, index: x[index.unbind()], device, x, index)


BAD_VALUES = {
    "subscript": (lambda x, i: x[i], IndexError, "index 7 is out of bounds .* size 3"),
    "assignment": (lambda x, i: x.clone().index_put_([i], x[0]), IndexError, "index 7 is out"),
    "embedding": (lambda x, i: F.embedding(i, x), IndexError, "index 7 is out"),
    "gather": (lambda x, i: x.gather(1, i[None]), RuntimeError, "index 7 .* dimension 1"),
    "target": (lambda x, i: F.cross_entropy(x[:2], i), IndexError, "Target 7 is out"),
    "bag": (lambda x, i: F.embedding_bag(i[None], x), RuntimeError, "index 7 .* 3 rows"),
    "source": (lambda x, _: x.masked_scatter(x > 0, x[0]), RuntimeError, "12 ones.* only 4"),
    "weights": (lambda x, _: (-x).multinomial(1), RuntimeError, "probability tensor"),
    "assertion": (lambda x, _: torch._assert_async(x[0, 0] < 0, "no"), RuntimeError, "no"),
}
WAITS = [lambda x: x.cpu(), lambda x: x.sum().item(), lambda x: torch.smalt.synchronize(x.device)]


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_raised_once_by_the_next_wait(name, device):
    call, error, message = BAD_VALUES[name]
    x, index = torch.ones(3, 4, device=device), torch.tensor([0, 7], device=device)
    is_late = smalt.torch.get_device_properties(device).name.startswith("cuda")
    for wait in WAITS:
        if is_late:
            call(x, index)
        with pytest.raises(error, match=message):
            wait(x) if is_late else call(x, index)
        assert x[index[:1]].sum().item() == 4


def test_sparse_gradients_are_refused_in_the_forward_pass(device):
    index = torch.tensor([[1]], device=device)
    for kind in (torch.nn.Embedding, torch.nn.EmbeddingBag):
        table = kind(5, 3, sparse=True, device=device)
        with pytest.raises(NotImplementedError, match="sparse=False"):
            table(index)
        with torch.no_grad():
            assert torch.equal(table(index).view(3), table.weight[1])
    with pytest.raises(NotImplementedError, match="sparse_grad=False"):
        table.weight.gather(0, index, sparse_grad=True)
    with pytest.raises(NotImplementedError, match="to_dense"):
        torch.eye(2).to_sparse().to(device)


@pytest.mark.parametrize("dtype", FLOATS)
def test_embeddings_and_bags(dtype, device):
    def work(table, index, offsets, weights):
        bags = [
            F.embedding_bag(index, table, offsets, mode=mode, padding_idx=2)
            for mode in ("mean", "max")
        ]
        weighed = F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=weights)
        return *bags, weighed, F.embedding(index, table, 1, scale_grad_by_freq=True)

    count, width = (20, 5) if is_emulated(device) else (700, 300)
    table, index = values(9, width, dtype=dtype), torch.randint(9, [count])
    assert_matches_in_float32(
        work, device, table, index, torch.tensor([0, 3, 3, 11]), values(count, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [3, 3000])
def test_class_losses(width, dtype, device):
    def work(x, target, weight):
        ways = itertools.product(["none", "mean", "sum"], [None, weight.detach()])
        return [F.nll_loss(x, target, w, ignore_index=1, reduction=how) for how, w in ways]

    if width > 3 and is_emulated(device) and dtype != torch.float32:
        width = 40
    x, weight = (values(3, 4, width, dtype=dtype) - 3), torch.rand(4).to(dtype)
    assert_matches_in_float32(work, device, x, torch.randint(4, [3, width]), weight)


def test_ctc(device):
    def work(scores, targets):
        return F.ctc_loss(scores.log_softmax(2), targets, [9, 7, 2], [3, 0, 3], 1, "none", True)

    assert_matches(work, device, values(9, 3, 4), torch.tensor([0, 0, 2, 3, 2, 3]))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.int8, torch.bool]
)
def test_sorting_and_selection_are_stable(dtype, device):
    shapes = [(9, 5), (2, 300)] if is_emulated(device) else [(300, 7), (3, 1000), (1, 40_000)]
    if is_emulated(device) and dtype == torch.float32:
        shapes.append((1, 8300))
    for shape, descending in zip(shapes, itertools.cycle([False, True])):
        x = values(*shape, dtype=dtype).detach()
        if dtype.is_floating_point:
            x[:, :5] = torch.tensor([0.0, math.nan, -0.0, -math.inf, -math.nan])
        expected = x.sort(stable=True, descending=descending)
        found = x.to(device).sort(stable=True, descending=descending)
        torch.testing.assert_close(
            [each.cpu() for each in found], list(expected), rtol=0, atol=0, equal_nan=True
        )
        if dtype == torch.bool:
            continue
        k, order = min(shape[1] // 2, 50), x.argsort(stable=True)
        assert torch.equal(
            x.to(device).topk(k, largest=descending).indices.cpu(), expected.indices[:, :k]
        )
        assert torch.equal(x.to(device).kthvalue(2 * k).indices.cpu(), order[:, 2 * k - 1])


@pytest.mark.parametrize(
    ("dtype", "least", "span"),
    [
        (torch.int64, 0, 900),
        (torch.int64, -(2**40), 40),
        (torch.int8, -128, 256),
        (torch.bool, 0, 2),
        (torch.int32, 5, 2**20),
        (torch.int64, 2**60, 40),
    ],
)
def test_integers_of_a_short_range_are_made_unique_without_sorting(dtype, least, span, device):
    x = torch.randint(least, least + span, [40, 30]).to(dtype).T
    with smalt.profile() as report:
        for inverse, counts in itertools.product([False, True], repeat=2):
            assert_matches(
                partial(torch.unique, return_inverse=inverse, return_counts=counts), device, x
            )
    sorts = any("Sort" in kernel.name for kernel in report.kernels)
    assert sorts == (span > x.numel() or least > 2**53)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_the_place_of_an_extreme_is_its_first(dtype, device):
    x = torch.randint(-60, 60, [3, 2, 257]).to(dtype)
    x[0, 0, -1], x[0, 1, 64] = 99, -99
    if dtype.is_floating_point:
        x[1, 0, 130::50] = math.nan
    assert_matches(
        lambda x: (x.argmax(), x.argmin(2), x.max(2), x.mT.argmax(1), x.mT.min(2), x[:0].argmax(2)),
        device,
        x,
    )


@pytest.mark.parametrize("length", [700, 70_000])
def test_long_keys_that_differ_only_in_their_last_digits(length, device):
    length = 200 if is_emulated(device) else length
    leading = torch.randint(-(2**62), 2**62, [length // 4])
    leading[: length // 16] = 0  # One long run of ties, beside many short ones.
    x = leading.repeat(4) ^ torch.randint(2**30, [length // 2]).repeat(2)
    assert_matches(lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)), device, x)


def test_searching_and_counting(device):
    def work(x, members):
        return (
            torch.isin(x, members),
            torch.isin(x, members[:3], invert=True),
            torch.searchsorted(members.sort().values, x, right=True),
            x.unique(return_inverse=True, return_counts=True),
            x.view(-1, 2).remainder(3).unique(dim=0, return_inverse=True, return_counts=True),
            x.bincount(),
            x.float().histc(7),
            x.view(4, -1).mode().values,
        )

    assert_matches(work, device, torch.randint(90, [200]), torch.randint(90, [70]))


IMAGE_OPERATORS = {
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 0.7)),
    "bilinear": lambda x: F.interpolate(x, (5, 17), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.3, mode="bicubic"),
    "antialias": lambda x: F.interpolate(x, (2, 3), mode="bicubic", antialias=True),
    "maximum": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average": lambda x: F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 11)),
    "reflect": lambda x: F.pad(x, (2, -1, 0, 3), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 2, 3, 0), "replicate"),
    "shuffle": lambda x: F.pixel_shuffle(F.pixel_unshuffle(x[..., 1:, 1:] * 2, 2), 2),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", IMAGE_OPERATORS)
def test_images_keep_their_layout(name, dtype, device):
    function = IMAGE_OPERATORS[name]
    shapes = [(1, 6, 7, 9)] if is_emulated(device) else [(2, 3, 9, 301), (1, 261, 7, 9)]
    for shape, layout in itertools.product(shapes, [torch.contiguous_format, torch.channels_last]):
        x = values(*shape, dtype=dtype).detach().contiguous(memory_format=layout).requires_grad_()
        tolerance = 1e-4 if dtype == torch.float32 else None  # Of positions far along a row.
        assert_matches(
            lambda x: function(x.float() if x.is_cpu and dtype == torch.bfloat16 else x).to(dtype),
            device,
            x,
            tolerance=tolerance,
        )
        assert_same_layout(function(moved(x, device)), function(x.float()).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_grid_sampling(dtype, device):
    def work(x, grid):
        ways = zip(
            ["bilinear", "nearest", "bicubic"] * 2,
            ["zeros", "border", "reflection", "reflection", "zeros", "border"],
            strict=True,
        )
        images = [F.grid_sample(x[:, :, 0], grid[:, 0, :, :, :2], *way, False) for way in ways]
        return *images, F.grid_sample(x, grid, padding_mode="reflection", align_corners=True)

    assert_matches_in_float32(
        work, device, values(2, 5, 3, 4, 6, dtype=dtype), values(2, 2, 3, 5, 3, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unscaling_finds_any_value_that_is_not_finite(dtype, device):
    sizes = [5000, 0, *[3] * 70]
    for bad in (None, 0, 71):
        gradients = [torch.full([size], 8, dtype=dtype, device=device) for size in sizes]
        gradients.append(torch.full([4, 4], 8, dtype=dtype, device=device)[:, ::2])
        if bad is not None:
            gradients[bad][-1] = math.inf
        found = torch.zeros(1, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, found + 0.25)
        assert found.item() == (bad is not None)
        assert (torch.cat([each.flatten() for each in gradients]) != 2).sum().item() == found.item()


PROPORTIONATE = {
    "cdist": lambda x: torch.cdist(x, x, 3),
    "pdist": lambda x: F.pdist(x),
    "bags": lambda x: F.embedding_bag(x.new_zeros(64, 512, dtype=torch.int64), x),
    "average": lambda x: F.avg_pool1d(x.view(1, 1, -1), 256, 1),
}


@pytest.mark.parametrize("name", PROPORTIONATE)
def test_memory_is_in_proportion_to_the_operands(name):
    """An element for each term of their sums would take 32 MB or more."""
    x = torch.randn(256, 256, device="smalt", requires_grad=True)
    torch.smalt.reset_peak_memory_stats()
    before = torch.smalt.memory_allocated()
    PROPORTIONATE[name](x).sum().backward()
    assert torch.smalt.max_memory_allocated() - before < 20e6


@pytest.mark.parametrize(
    "name",
    [
        "acos",
        "asin",
        "atan",
        "cos",
        "cosh",
        "erf",
        "exp2",
        "expm1",
        "log",
        "log10",
        "log1p",
        "log2",
        "sin",
        "sinh",
        "tan",
    ],
)
def test_elementary_functions_over_their_whole_range(name, device):
    count = 300 if is_emulated(device) else 30_000
    x = torch.cat(
        [
            torch.logspace(-44, 38.5, count),
            torch.linspace(0, 5, count),
            torch.linspace(5, 160, count),
            torch.tensor([0, 1, math.inf, math.nan, math.pi, math.pi / 2]),
        ]
    )
    x = torch.cat([x, -x])
    function = getattr(torch, name)
    found, expected = function(x.to(device)).cpu(), function(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=6e-7, atol=3e-45, equal_nan=True)
    assert torch.equal(found[x == 0].signbit(), expected[x == 0].signbit())


def test_whole_logarithms_are_exact_on_a_cpu():
    names = [torch.smalt.get_device_properties(k).name for k in range(torch.smalt.device_count())]
    device = f"smalt:{names.index('cpu')}"
    n = torch.arange(-20.0, 21)
    assert torch.equal(n.to(device).exp2().log2().cpu(), n)
    assert torch.equal((10 ** n[20:31]).to(device).log10().cpu(), n[20:31])


SPECIAL = {
    **{f"bessel_{name}": getattr(scipy.special, name) for name in ("j0", "j1", "y0", "y1")},
    "modified_bessel_k0": scipy.special.k0,
    "scaled_modified_bessel_k1": scipy.special.k1e,
    "airy_ai": lambda x: scipy.special.airy(x)[0],
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.float64, 1e-10)])
def test_bessel_functions(dtype, tolerance, device):
    x = torch.cat([torch.logspace(-30, 0, 40), torch.linspace(1, 40, 160)]).to(dtype)
    x = torch.cat([x, -x])
    for name, reference in SPECIAL.items():
        found = getattr(torch.special, name)(x.to(device)).cpu().double()
        expected = torch.from_numpy(reference(x.double().numpy()))
        torch.testing.assert_close(
            found,
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def test_symbolic_sizes_stay_symbolic():
    def work(x, index):
        image = F.interpolate(F.pad(x, (1, 1, 1, 1), "reflect"), scale_factor=2, mode="bilinear")
        image = F.grid_sample(F.hardswish(image), x[:, :2].permute(0, 2, 3, 1), align_corners=False)
        bags = F.embedding_bag(index, x[0, 0])
        return (
            F.cross_entropy(image[:, :, 0, 0] + bags[:, :3], index[:, 0])
            + x[index].topk(2).values.std()
        )

    def inputs(batch):
        return torch.randn(batch, 3, 4, 5).to("smalt"), torch.randint(3, [batch, 2]).to("smalt")

    graph = make_fx(work, tracing_mode="symbolic")(*inputs(6))
    example = next(iter(graph.graph.nodes)).meta["val"]
    assert example.size(0).node.expr.is_symbol
    other = inputs(9)
    torch.testing.assert_close(graph(*other), work(*other))
    with FakeTensorMode() as mode:
        assert work(*map(mode.from_tensor, other)).shape == ()
