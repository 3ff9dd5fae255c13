"""Each tensor kernel, in each type that it computes in, at sizes that take its different paths."""

import pytest
import torch
import torch.nn.functional as F

import smalt.torch
from support import assert_matches, is_emulated, values

REAL = [torch.float32, torch.float64]
COMPUTED = [*REAL, torch.int64]
STORED = [
    *COMPUTED,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
]


def each(dtypes):
    return pytest.mark.parametrize(
        "dtype", dtypes, ids=lambda dtype: str(dtype).removeprefix("torch.")
    )


@each(STORED)
def test_conversions_and_broadcasting(dtype, device):
    x = (torch.rand(5, 303) * 100).to(dtype)
    wide = smalt.torch.get_device_properties(device).has_float64
    others = [other for other in STORED if wide or other != torch.float64]
    assert_matches(lambda x: [x.T.to(other) for other in others], device, x)
    assert_matches(
        lambda a, b: (a * b, a.flip(0, 1) == b, torch.cat([a, b[None]])), device, x, x[2]
    )


def test_more_dimensions_than_a_launch_takes(device):
    x = values(*[2] * 9).permute(8, 0, 7, 1, 6, 2, 5, 3, 4)
    assert_matches(lambda x: x.contiguous() + 1, device, x)


def test_exp_and_tanh_over_their_whole_range(device):
    x = torch.cat(
        [torch.linspace(-110, 95, 4001), torch.logspace(-20, 0, 200), torch.tensor([0, torch.nan])]
    )
    x = torch.cat([x, -x, torch.tensor([torch.inf, -torch.inf])])
    for function in (torch.exp, torch.tanh):
        expected = function(x.double()).float()
        torch.testing.assert_close(
            function(x.to(device)).cpu(), expected, rtol=1e-6, atol=2e-38, equal_nan=True
        )


@each(COMPUTED)
@pytest.mark.parametrize("dims", [(0,), (2,), (0, 2), (1,), (0, 1, 2)], ids=str)
def test_reductions(dims, dtype, device):
    x = values(*((300, 2, 9) if is_emulated(device) else (700, 5, 333)), dtype=dtype)
    assert_matches(
        lambda x: (x.sum(dims), x.amax(dims), x.min(dims[0]), (x > 2).any(dims)), device, x
    )


def test_a_long_float32_sum_is_accurate(device):
    x = torch.rand(20_000 if is_emulated(device) else 20_000_000)
    assert x.to(device).sum().item() == pytest.approx(x.double().sum().item(), rel=1e-6)


@each(COMPUTED)
def test_scans_and_sorts(dtype, device):
    x = values(2, 4200 if dtype == torch.float32 else 130, dtype=dtype)
    assert_matches(lambda x: (x.cumsum(1), x.cummax(1), x[:, :9].cumprod(0)), device, x)
    x = x.detach()[:, :130].clone()
    if dtype.is_floating_point:
        assert_matches(lambda x: x.logcumsumexp(1), device, x)
        x[0, 5::17] = torch.nan
    assert_matches(
        lambda x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)), device, x
    )


@each([*COMPUTED, torch.bfloat16, torch.uint8])
def test_gathers_and_scatters(dtype, device):
    def work(x, index, source, order):
        return (
            x.gather(1, index),
            x.index_select(0, index[0]),
            x.index_copy(0, order, x),
            x.scatter_add(1, index, source),
            x.index_put([index[0, :7], order], source[:, 0], accumulate=True),
            x.clone().T.index_put_([index[0, :7]], source[:, :7], accumulate=True),
            x.scatter_reduce(0, index, source, "amax"),
        )

    arguments = values(7, 40, dtype=dtype), torch.randint(7, [7, 33]), values(7, 33, dtype=dtype)
    assert_matches(work, device, *arguments, torch.randperm(7))


def test_deterministic_scatters_add_in_order(device):
    index, terms = torch.randint(3, [500]), torch.randn(500) * torch.logspace(0, 6, 500)
    torch.use_deterministic_algorithms(True)
    try:
        sums = torch.zeros(3, device=device).index_add_(0, index.to(device), terms.to(device))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(sums.cpu(), torch.zeros(3).index_add_(0, index, terms))


@each([*COMPUTED, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("turned", ["", "left", "right", "left right"])
def test_products(turned, dtype, device):
    rows, depth, columns = (33, 35, 37) if is_emulated(device) else (333, 141, 403)
    left = (
        values(depth, rows, dtype=dtype).T if "left" in turned else values(rows, depth, dtype=dtype)
    )
    right = (
        values(columns, depth, dtype=dtype).T
        if "right" in turned
        else values(depth, columns, dtype=dtype)
    )

    def work(left, right, bias):
        return torch.addmm(bias, left, right), left[:6].view(2, 3, -1) @ right[:, ::9].expand(
            2, -1, -1
        )

    assert_matches(work, device, left, right, values(columns, dtype=dtype))


@each([torch.bfloat16, torch.float16])
def test_large_products_with_odd_sides(dtype, device):
    size = 9 if is_emulated(device) else 257
    x, weight = values(size + 2, size + 4, dtype=dtype), values(size, size + 4, dtype=dtype)
    assert_matches(F.linear, device, x, weight, values(size, dtype=dtype))
    assert_matches(torch.addmm, device, values(size + 2, size, dtype=dtype), x, weight.T)


@each([*COMPUTED, torch.bfloat16])
def test_convolutions(dtype, device):
    x, weight, bias = (values(*shape, dtype=dtype) for shape in [(2, 4, 7, 9), (6, 2, 3, 2), (6,)])
    assert_matches(lambda *inputs: F.conv2d(*inputs, (2, 1), (1, 2), 1, 2), device, x, weight, bias)
    assert_matches(F.conv2d, device, x, values(3, 4, 1, 1, dtype=dtype))
    assert_matches(
        lambda *inputs: F.conv_transpose2d(*inputs, None, 2, 1, 1),
        device,
        x[:, :2],
        weight[:2, :, :2],
    )
    if dtype.is_floating_point:
        volume, kernel = values(1, 2, 5, 4, 6, dtype=dtype), values(2, 2, 2, 3, 2, dtype=dtype)
        assert_matches(
            lambda *inputs: F.conv3d(*inputs, padding=1, dilation=(2, 1, 2)), device, volume, kernel
        )


@pytest.mark.parametrize("taps", [1, 3])
def test_a_16_bit_convolution_sums_its_images_before_it_rounds(taps, device):
    side = 4 if is_emulated(device) else 32  # A CPU then takes one image at a time.
    x = torch.ones(3, 8, side, side).bfloat16()
    x[0], x[2] = 2**20, -(2**20)
    x[..., 1:, :] = x[..., 1:] = 0
    weight = torch.ones(8, 8, taps, taps).bfloat16().to(device).requires_grad_()
    F.conv2d(x.to(device), weight).sum().backward()
    assert weight.grad[:, :, 0, 0].eq(1).all()


@each(COMPUTED)
def test_pooling(dtype, device):
    def work(x):
        return (
            F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, (2, 3), 2, 1, ceil_mode=True, count_include_pad=False),
            x.is_floating_point() and F.adaptive_avg_pool3d(x, (2, 4, 5)),
        )

    assert_matches(work, device, values(2, 3, 9, 8, dtype=dtype))


@each([*REAL, torch.bfloat16])
def test_normalisation_and_softmax(dtype, device):
    def work(x, weight, bias):
        return (
            F.batch_norm(x, None, None, weight, bias, training=True),
            F.group_norm(x, 2, weight, bias),
            F.layer_norm(x.mT, [6], weight, bias),
            x.softmax(2) + x.log_softmax(1),
        )

    assert_matches(
        work, device, values(3, 6, 40, dtype=dtype), *(values(6, dtype=dtype) for _ in range(2))
    )


@each(REAL)
def test_factoring_and_solving(dtype, device):
    def work(a, b):
        definite = a @ a.mT
        return (
            torch.linalg.solve(a, b),
            torch.linalg.cholesky(definite),
            torch.linalg.lu_factor(b.detach()),
        )

    a = values(2, 9, 9, dtype=dtype) + 6 * torch.eye(9, dtype=dtype).flip(0)
    assert_matches(work, device, a, values(2, 9, 4, dtype=dtype))
    with pytest.raises(torch.linalg.LinAlgError, match="minor of order 2"):
        torch.linalg.cholesky(torch.tensor([[1, 2], [2, 1]], dtype=dtype, device=device))


OPTIMIZERS = {
    "SGD": {"weight_decay": 0.1},
    "SGD nesterov": {"momentum": 0.9, "nesterov": True, "maximize": True},
    "SGD damped": {"momentum": 0.9, "dampening": 0.3},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
    "Adam": {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.5)},
    "AdamW": {"weight_decay": 0.1},
}


@each(REAL)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_optimizers_follow_the_plain_ones(name, dtype, device):
    def work(start, gradients):
        parameter = start.clone().requires_grad_()
        fused = {} if start.is_cpu else {"fused": True}
        optimizer = getattr(torch.optim, name.split()[0])(
            [parameter], lr=0.1, **fused, **OPTIMIZERS[name]
        )
        for gradient in gradients:
            parameter.grad = gradient.T
            optimizer.step()
        return parameter.detach()

    assert_matches(
        work, device, torch.randn(9, 33, dtype=dtype), torch.randn(5, 33, 9, dtype=dtype)
    )


@each([*REAL, torch.bfloat16])
def test_foreach_operators(dtype, device):
    """More tensors than a launch takes, some of them long, empty, unaligned or transposed."""
    sizes = [8, 24, 5000, 0, 7, *([] if is_emulated(device) else [70_000, *[16] * 70])]
    lists = [[torch.rand(size).add(1).to(dtype) for size in sizes] for _ in range(3)]
    for tensors in lists:
        tensors += [tensors[1].clone()[1:17], tensors[1].clone().view(4, 6).T]
    factors = [1 + index / 8 for index in range(len(lists[0]))]

    def work(a, b, c):
        version = a[0]._version
        torch._foreach_addcdiv_(a, b, c, factors)
        torch._foreach_lerp_(a, b, 0.25)
        assert a[0]._version == version + 2
        torch._foreach_mul_(b, 3)
        return (
            torch._foreach_add(a, b, alpha=-2),
            torch._foreach_sub(a, factors),
            torch._foreach_div(torch._foreach_sqrt(b), c),
            torch._foreach_addcmul(torch._foreach_neg(a), b, c, value=8),
            torch._foreach_maximum(a, c),
            torch._foreach_mul([b[0].long(), b[1].view(4, 6)], [c[0], c[1][:6]]),
        )

    assert_matches(work, device, *lists)


def test_random_numbers_are_philox(device):
    """The first block of Philox-4x32-10 for a zero key, as its authors publish it."""
    generator = torch.Generator(device).manual_seed(0)
    words = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert torch.rand(4, device=device, generator=generator).tolist() == [
        (w >> 8) / 2**24 for w in words
    ]


DISTRIBUTIONS = {  # How to draw, then the mean and the variance.
    "uniform": (lambda x: x.uniform_(-1, 5), 2, 3),
    "normal": (lambda x: x.normal_(3, 2), 3, 4),
    "integers": (lambda x: x.random_(-2, 3), 0, 2),
    "bernoulli": (lambda x: x.bernoulli_(0.2), 0.2, 0.16),
    "bernoulli tensor": (lambda x: x.fill_(0.7).bernoulli(), 0.7, 0.21),
    "exponential": (lambda x: x.exponential_(2), 0.5, 0.25),
    "geometric": (lambda x: x.geometric_(0.5), 2, 2),
    "log normal": (lambda x: x.log_normal_(1, 2).log(), 1, 4),
    "cauchy": (lambda x: x.cauchy_(1, 2).sub(1).div(2).atan(), 0, torch.pi**2 / 12),
    "normal tensor": (lambda x: torch.normal(x.fill_(1), 3), 1, 9),
    "dropout": (lambda x: F.dropout(x.fill_(1), 0.2), 1, 0.25),
    "multinomial": (lambda x: x.new_tensor([1, 0, 3]).multinomial(len(x), True).to(x), 1.5, 0.75),
}


@each(REAL)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(name, dtype, device):
    draw, mean, variance = DISTRIBUTIONS[name]
    count = 4001 if is_emulated(device) else 100_001
    drawn = draw(torch.empty(count, dtype=dtype, device=device)).cpu().double()
    assert abs(drawn.mean() - mean) < 4.5 * (variance / count) ** 0.5
    assert abs(drawn.var() / variance - 1) < 4.5 * (9 / count) ** 0.5
    assert abs(torch.corrcoef(torch.stack([drawn[1:], drawn[:-1]]))[0, 1]) < 4.5 / count**0.5


def test_permutations_and_draws_without_replacement(device):
    order = torch.randperm(100, device=device).cpu()
    assert order.sort().values.tolist() == list(range(100)) != order.tolist()
    picks = torch.tensor([1.0, 0, 2, 5], device=device).multinomial(3)
    assert sorted(picks.tolist()) == [0, 2, 3]


def test_the_portable_kernels_stand_in_for_the_tuned_ones(device, monkeypatch):
    monkeypatch.setattr("smalt.settings.portable", True)
    with smalt.profile() as report:
        assert_matches(lambda a, b: (a @ b).tanh().sum(0), device, values(33, 35), values(35, 37))
    assert {kernel.variant for kernel in report.kernels} == {"portable"}
