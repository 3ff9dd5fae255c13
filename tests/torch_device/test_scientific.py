"""Complex numbers, Fourier transforms and factorisations, beyond the sizes of OpInfo's samples."""

import itertools
import math

import numpy as np
import pytest
import torch

import smalt
from support import is_emulated

NUMBERS = [torch.float32, torch.complex64, torch.float64, torch.complex128]
PRECISIONS = [
    pytest.param(each, marks=[pytest.mark.float64] * (each.to_real() == torch.float64))
    for each in NUMBERS
]


def widened(x):
    return x.cpu().to(torch.complex128 if x.is_complex() else torch.float64)


def assert_near(ours, exact, errors=8):
    """Within a few rounding errors of the largest value."""
    allowed = errors * torch.finfo(ours.dtype).eps * float(exact.abs().max())
    torch.testing.assert_close(widened(ours), exact, rtol=0, atol=allowed)


def variants_of(name, profile):
    return {row.variant for row in profile.kernels if name in row.name}


def is_cuda(device):
    return torch.smalt.get_device_properties(device).name.startswith("cuda")


@pytest.mark.quick
@pytest.mark.parametrize("length", [1, 2, 6, 12, 35, 64, 13, 26, 97, 400])
def test_transforms_of_any_length_match_float64(device, length):
    x = torch.randn(3, length, 2, dtype=torch.complex64)
    with smalt.profile() as profile:
        for name, given in [("fft", x), ("ifft", x), ("rfft", x.real), ("hfft", x)]:
            transform = getattr(torch.fft, name)
            exact = transform(widened(given), length, 1, "ortho")
            assert_near(transform(given.to(device), length, 1, "ortho"), exact)
    assert variants_of("Fourier", profile) == {
        "cuFFT" if is_cuda(device) and length > 1 else "portable"
    }


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [PRECISIONS[0], PRECISIONS[2]])
def test_long_and_many_dimensional_transforms_match_float64(device, dtype, portable):
    long = [243, 257] if is_emulated(device) else [1 << 16, 65537, 44100]
    with smalt.settings.override(portable=portable):
        for shape in [*((n,) for n in long), (5, 6, 11), (2, 3, 4, 5), (70, 8)]:
            x = torch.randn(shape, dtype=dtype)
            spectrum = torch.fft.rfftn(x.to(device))
            kept = spectrum.cpu()
            assert_near(spectrum, torch.fft.rfftn(widened(x)))
            assert_near(torch.fft.irfftn(spectrum, shape), widened(x))
            assert torch.equal(spectrum.cpu(), kept)


def hard_matrices(rows, columns, dtype):
    """Ordinary, of rank 2, zero, with equal singular values, graded, huge and tiny."""
    a = torch.randn(rows, columns, dtype=dtype)
    graded = a * torch.logspace(0, -20, columns)
    extreme = torch.finfo(dtype).max ** 0.9
    low_rank = a[:, :2] @ a[:2, :]
    return [
        a,
        low_rank,
        0 * a,
        torch.eye(rows, columns, dtype=dtype),
        graded,
        a * extreme,
        a / extreme,
    ]


def assert_orthonormal(q):
    assert_near(
        (widened(q).mH @ widened(q)).to(q.dtype), widened(torch.eye(q.size(-1), dtype=q.dtype)), 300
    )


def assert_factors(product, a):
    assert_near(product.to(a.dtype), widened(a), 400)


@pytest.mark.parametrize(
    "dtype", [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.float64)]
)
def test_complex_elements_are_moved_and_summed(dtype, device):
    def work(z, order):
        return (
            *(torch.cat([z, z.conj(), z.real]), torch.cat([z, z], 1), z[order], z.mT.roll(2, 1)),
            torch.where(z.real > 0, z, 2j),
            z.detach().clone().index_copy_(0, order, z),
            torch.index_select(z, 1, order, out=z.new_empty(0)),
            *(z.sum(), z.conj().sum(1), z.mean((0, 2), keepdim=True), z[:, :0].sum(1)),
            *(z.repeat(1, 1, 16).mean(dim) for dim in (2, (0, 2), None)),
        )

    z, order = torch.randn(3, 40, 5, dtype=dtype), torch.tensor([2, 0, 1])
    for ours, theirs in zip(work(z.to(device), order.to(device)), work(z, order), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs)


@pytest.mark.parametrize("dtype", PRECISIONS[1::2])
@pytest.mark.parametrize(
    "sizes", [*itertools.permutations((1, 5, 18)), (5, 9, 5), (2, 9, 7)], ids=str
)
def test_complex_products_in_any_layout_match_float64(device, dtype, sizes):
    rows, depth, columns = sizes
    factors = torch.randn(2, rows, depth, dtype=dtype), torch.randn(2, depth, columns, dtype=dtype)
    exact = torch.matmul(*map(widened, factors))
    layouts = [(x.to(device), x.mH.contiguous().to(device).mH) for x in factors]
    for left, right in itertools.product(*layouts):
        assert_near(left @ right, exact)


def sizes_on(device):
    """One for the portable kernels, and one past the blocks of a solve and for cuSOLVER."""
    return [(5, 3), (3, 5)] + [(45, 38), (38, 45)] * (not is_emulated(device))


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_singular_values_and_vectors_of_hard_matrices(device, dtype):
    for rows, columns in sizes_on(device):
        for a in hard_matrices(rows, columns, dtype):
            u, s, vh = torch.linalg.svd(a.to(device))
            assert_near(s, torch.linalg.svdvals(widened(a)), 100)
            assert_near(torch.linalg.svdvals(a.to(device)), widened(s), 100)
            assert_orthonormal(u)
            assert_orthonormal(vh)
            assert_factors(widened(u)[:, : len(s)] * widened(s) @ widened(vh)[: len(s)], a)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_eigenvalues_and_qr_of_hard_matrices(device, dtype):
    for rows, columns in sizes_on(device):
        for a in hard_matrices(rows, columns, dtype):
            q, r = torch.linalg.qr(a.to(device), "complete")
            assert_orthonormal(q)
            assert_factors(widened(q) @ widened(r).triu(), a)
        for a in hard_matrices(rows, rows, dtype):
            hermitian = a + a.mH
            unread = torch.full_like(a, math.nan).tril(-1)
            values, v = torch.linalg.eigh((hermitian.triu() + unread).to(device), "U")
            assert_near(values, torch.linalg.eigvalsh(widened(hermitian)), 100)
            assert_orthonormal(v)
            assert_factors(widened(v) * widened(values) @ widened(v).mH, hermitian)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_solvers_past_one_block_match_float64(device, dtype):
    size = 35 if is_emulated(device) else 150
    a = torch.randn(2, size, size, dtype=dtype) / size**0.5 + 3 * torch.eye(size)
    b, definite = torch.randn(size, 2, dtype=dtype), a @ a.mH
    for solve in [
        lambda a, b, _: torch.linalg.solve(a.flip(1), b.expand(2, -1, -1)),
        lambda a, b, _: torch.linalg.solve(a.mH, b.mT.expand(2, -1, -1), left=False),
        lambda a, b, _: torch.linalg.solve_triangular(a.conj(), b, upper=True),
        lambda _, b, c: torch.cholesky_solve(b, torch.linalg.cholesky(c, upper=True), upper=True),
    ]:
        exact = solve(widened(a), widened(b), widened(definite))
        assert_near(solve(a.to(device), b.to(device), definite.to(device)), exact, 40)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_one_of_many_small_matrices_converges(device, size):
    a = torch.randn(3 if is_emulated(device) else 5000, size, size)
    a = torch.cat([a, a @ a.mT + size * torch.eye(size), a.round()])
    assert_near(torch.linalg.svdvals(a.to(device)), torch.linalg.svdvals(a.double()))
    assert_near(torch.linalg.eigvalsh(a.to(device)), torch.linalg.eigvalsh(a.double()))


@pytest.mark.parametrize("factor", [torch.linalg.svd, torch.linalg.eigh, torch.linalg.cholesky])
def test_a_matrix_that_is_not_finite_is_named(device, factor):
    for size in [3] + [70] * (not is_emulated(device)):
        a = torch.eye(size).repeat(2, 1, 1)
        a[1, 1, 1] = math.nan
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1"):
            factor(a.to(device))


@pytest.mark.parametrize("size", [20, 80])
def test_large_matrices_go_to_a_library_unless_that_is_forbidden(device, size):
    size = 6 if is_emulated(device) else size
    a = torch.randn(size, size)
    hardware = torch.smalt.get_device_properties(device).name.partition(":")[0]
    for strict in [True] + [False] * (hardware in ("cpu", "cuda")):
        with smalt.settings.override(strict=strict), smalt.profile() as profile:
            assert_near(torch.linalg.svdvals(a.to(device)), torch.linalg.svdvals(a.double()), 100)
        variants = variants_of("", profile)
        assert ("cuSOLVER" in variants) == (hardware == "cuda" and size > 32)
        assert ("fallback" in variants) == (hardware == "cpu" and not strict)


@pytest.mark.parametrize("columns", [1, 7])
def test_solving_with_given_factors_stays_on_the_device(device, columns):
    size = 36 if is_emulated(device) else 150
    a, b = torch.randn(size, size) / size + torch.eye(size), torch.randn(size, columns)
    lu, pivots, right = (each.to(device) for each in (*torch.linalg.lu_factor(a), b))
    with smalt.profile() as profile:
        whole = torch.linalg.lu_solve(lu, pivots, right)
        half = torch.linalg.solve_triangular(lu, right, upper=True)
    assert "fallback" not in variants_of("", profile)
    assert_near(whole, torch.linalg.solve(a.double(), b.double()), 20)
    assert_near(half, torch.linalg.solve(widened(lu).triu(), b.double()), 20)


@pytest.mark.quick
def test_a_fourier_layer_with_rotary_embeddings_has_the_cpus_gradients(device):
    def gradients_on(place):
        torch.manual_seed(0)
        x = torch.randn(2, 3, 8, 6).to(place).requires_grad_()
        weight = torch.randn(3, 4, 3, 2, dtype=torch.complex64).to(place).requires_grad_()
        turns = torch.polar(
            torch.ones(8, 3, device=place), torch.arange(24.0, device=place).view(8, 3)
        )
        turned = torch.view_as_real(torch.view_as_complex(x.view(2, 3, 8, 3, 2)) * turns).flatten(3)
        spectrum = torch.zeros(2, 4, 8, 4, dtype=torch.complex64, device=place)
        spectrum[..., :3, :2] = torch.einsum(
            "bixy,ioxy->boxy", torch.fft.rfft2(turned)[..., :3, :2], weight
        )
        signal = torch.fft.irfft2(spectrum).flatten()
        window = torch.hann_window(16, device=place)
        loss = torch.stft(signal, 16, window=window, return_complex=True).abs().log1p().mean()
        return torch.autograd.grad(loss, (x, weight))

    for ours, theirs in zip(gradients_on(device), gradients_on("cpu"), strict=True):
        assert_near(ours, widened(theirs), 100)


@pytest.mark.parametrize("name", ["sqrt", "log", "asin", "acos", "atan", "asinh", "acosh", "atanh"])
def test_a_zeros_sign_chooses_the_side_of_a_branch_cut(device, name):
    parts = torch.tensor([-1e15, -2.0, -0.5, -0.0, 0.0, 0.5, 2.0, 1e15])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    exact = torch.from_numpy(
        getattr(np, name.replace("a", "arc", name[0] == "a"))(widened(z).numpy())
    )
    ours = widened(getattr(z.to(device), name)())
    torch.testing.assert_close(
        torch.view_as_real(ours), torch.view_as_real(exact), rtol=1e-6, atol=0
    )


def test_a_singular_factor_is_named_when_it_is_inverted(device):
    factors = torch.eye(4).repeat(3, 1, 1)
    assert torch.equal(factors.to(device).cholesky_inverse().cpu(), factors)
    factors[1, 2, 2] = factors[1, 3, 3] = 0
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*element 3 is zero"):
        factors.to(device).cholesky_inverse()
