"""The CPU's values at the edges: ties, non-finite values, narrow and unsigned types."""

import itertools
from math import inf, nan

import pytest
import scipy.special
import torch
import torch.nn.functional as F

from support import assert_matches, values


def tensor(*rows):
    return torch.tensor(rows, dtype=torch.float32, requires_grad=True)


def assert_same_outcome(function, device, *arguments):
    """The CPU's values, or its type of error."""
    try:
        function(*arguments)
    except RuntimeError as error:
        with pytest.raises(type(error)):
            function(*(x.to(device) for x in arguments))
    else:
        assert_matches(function, device, *arguments)


WITH_A_NUMBER = {
    "compare": lambda x, n: (x == n, x < n, x >= n, torch.isin(x, n), torch.isin(n, x)),
    "tensor on the host": lambda x, n: x > torch.tensor(n),
    "divide": lambda x, n: (x // n, x % n, x.fmod(n), x.div(n, rounding_mode="trunc")),
    "shift": lambda x, n: (x << n, x >> n),
    "search": lambda x, n: torch.searchsorted(x.sort().values, n),
    "least": lambda x, n: x.clamp(min=n),
    "most": lambda x, n: x.clamp(max=n),
    "hardtanh": lambda x, n: F.hardtanh(x, min(n, 0), max(n, 0)),
    "threshold": lambda x, n: F.threshold(x, n, 1),
    "factor": lambda x, n: x.add(x, alpha=n),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_numbers_outside_an_integer_type(name, device):
    for dtype, number in [
        *itertools.product([torch.uint8, torch.int8], [-1, 128, 256, 263, -300]),
        (torch.int32, 2**32 + 7),
    ]:
        x = torch.tensor([-1, 7, -128, 0]).to(dtype)
        assert_same_outcome(lambda x, n=number: WITH_A_NUMBER[name](x, n), device, x)


def test_operands_are_rounded_to_a_16_bit_type(device):
    x = torch.tensor([2048, 60000, 0.1], dtype=torch.float16)
    assert_matches(lambda x, n: (x == n, x % 2049, x.fmod(2049)), device, x, torch.full([3], 2049))
    assert_matches(lambda x, n: (x / n, x * 1e-9), device, x, torch.tensor(70_000))


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_unsigned_64_bits(device, monkeypatch):
    large = 2**63 + 5
    x = torch.tensor([large, 7, 2**64 - 1, 0, 7], dtype=torch.uint64)

    def native(x):
        doubled = (x[:2].float() * 1.5).to(torch.uint64)
        return x == large, x * large, x & large, x.sum(), x[[2, 0]], doubled

    assert_matches(native, device, x)
    assert torch.isin(x.to(device), x[1:3].to(device)).tolist() == [0, 1, 1, 0, 1]
    monkeypatch.delenv("SMALT_STRICT")
    assert_matches(lambda x: (x.sort(stable=True), x.unique()), device, x)
    assert_same_outcome(lambda x: torch.maximum(x, x.flip(0)), device, x)


@pytest.mark.parametrize(
    ("mode", "antialias"),
    [
        ("nearest", False),
        ("nearest-exact", False),
        *itertools.product(["bilinear", "bicubic"], [False, True]),
    ],
)
def test_interpolation_by_a_scale_factor(mode, antialias, device):
    """The CPU has another kernel for small images, and shortcuts for sizes that stay or double."""
    for width, scale in itertools.product([10, 141], [1.003, 1.05, 2.05, 0.7]):
        assert_matches(
            lambda x, scale=scale: F.interpolate(
                x, scale_factor=(1.2, scale), mode=mode, antialias=antialias
            ),
            device,
            torch.randn(1, 1, 3, width),
            tolerance=1e-4,
        )


@pytest.mark.parametrize("antialias", [False, True])
def test_interpolation_keeps_an_infinity_to_its_taps(antialias, device):
    x = torch.randn(1, 1, 3, 10)
    x[..., -1] = inf
    for size in ((5, 23), (2, 7)):
        assert_matches(
            lambda x, size=size: F.interpolate(x, size, mode="bilinear", antialias=antialias),
            device,
            x,
        )


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sampling_keeps_an_infinity_to_its_taps(mode, device):
    def sample(x, grid):
        return F.grid_sample(x, grid, mode, align_corners=False)

    image, grid = values(1, 2, 6, 6), tensor([5, 5], [0.9, 0.9], [-1.1, 0.8]).view(1, 1, 3, 2)
    image.data[0, :, 0, 0] = torch.tensor([inf, nan])
    assert_matches(sample, device, image, grid)
    assert_matches(sample, device, torch.randn(1, 1, 3, 3), torch.tensor([[[[nan, 0], [0, inf]]]]))


@pytest.mark.parametrize("mode", ["max", "sum"])
@pytest.mark.parametrize("padding", [None, 1])
def test_bags_with_ties_and_non_finite_rows(mode, padding, device):
    def work(table, indices, offsets, weights):
        weights = weights if mode == "sum" else None
        return F.embedding_bag(
            indices, table, offsets, mode=mode, padding_idx=padding, per_sample_weights=weights
        )

    table = tensor([0, nan, 1], [-1, 2, nan], [0, 2, -inf], [inf, 2, -inf])
    indices, offsets = torch.tensor([0, 1, 2, 3, 2, 1, 0]), torch.tensor([0, 2, 2, 5])
    assert_matches(work, device, table, indices, offsets, values(7))


def test_offsets_must_not_decrease(device):
    table, indices = torch.ones(3, 2, device=device), torch.arange(3, device=device)
    with pytest.raises(RuntimeError, match="never decrease"):
        F.embedding_bag(indices, table, indices.new_tensor([0, 2, 1])).cpu()


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
def test_distances_with_ties(p, device):
    x = tensor([0, 0, 1], [1, 1, 1], [0, 0, 1], [2, -2, 0])
    assert_matches(lambda x: (torch.cdist(x, x[1:], p), F.pdist(x, p)), device, x)


def test_losses_with_non_finite_scores(device):
    x, target = tensor([0, -inf, 1], [2, 1, inf]), torch.tensor([1, 2])
    weight = torch.tensor([inf, 0, 1])
    assert_matches(
        lambda *a: F.nll_loss(*a, ignore_index=2, reduction="none"), device, x, target, weight
    )
    assert_matches(F.multi_margin_loss, device, x, torch.tensor([2, 2]))
    assert_matches(F.multilabel_margin_loss, device, x, torch.tensor([[0, -1, 0], [2, -1, 0]]))
    assert_matches(F.smooth_l1_loss, device, tensor(nan), torch.zeros(1))


def test_ctc_ignores_padding_and_keeps_a_nan(device):
    scores = torch.randn(4, 2, 3).log_softmax(2)
    scores[3, 0] = scores[1, 1] = nan
    assert_matches(
        lambda x, y: F.ctc_loss(x, y, [3, 4], [1, 2], reduction="none", zero_infinity=True),
        device,
        scores,
        torch.tensor([[1, 1], [1, 2]]),
    )


def test_products_spread_no_infinity_that_they_do_not_use(device):
    x = torch.tensor([[1, inf], [2, 3]])
    assert_matches(lambda x: torch.addmm(x, x, x, beta=2, alpha=0), device, x)
    a = torch.tensor([[0.0, 1], [1, 1]])
    assert_matches(lambda a, b: torch.linalg.solve(a, b)[1], device, a, torch.tensor([inf, 1]))


def test_empty_results_need_no_index_in_range(device):
    assert_matches(lambda x, index: x[index], device, torch.ones(3, 0), torch.tensor([5]))


def test_ldexp_with_integer_exponents(device):
    x, exponent = torch.tensor([1e-30, 1e30, 0, 3]), torch.tensor([160, -160, 500, 2])
    ours = x.to(device).ldexp_(exponent.to(device)).cpu()
    assert torch.equal(ours, torch.ldexp(x.double(), exponent.double()).float())


def test_an_integer_range_with_fractional_arguments(device):
    arguments = {"start": 0.1, "end": -7.9, "step": -4.0, "dtype": torch.int16}
    assert torch.arange(**arguments, device=device).tolist() == torch.arange(**arguments).tolist()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)])
def test_the_incomplete_gamma_function_of_large_arguments(dtype, tolerance, device):
    a = torch.tensor([19, 21, 500, 1020, 1030, 1e5, 1e6, 2e6, 1e9, 1e20], dtype=dtype)[:, None]
    x = (a + a.sqrt() * torch.linspace(-4, 4, 9)).to(dtype)
    expected = torch.from_numpy(scipy.special.gammainc(a.double().numpy(), x.double().numpy()))
    for function, wanted in ((torch.igamma, expected), (torch.igammac, 1 - expected)):
        ours = function(a.to(device), x.to(device)).cpu().double()
        torch.testing.assert_close(ours, wanted, rtol=0, atol=tolerance)
