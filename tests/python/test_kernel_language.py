"""The kernel language means the same on every device."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import smalt

KERNELS = Path(__file__).with_name("kernels")


@pytest.fixture(autouse=True)
def _selected(device):
    with smalt.use_device(device):
        yield


def kernel(name):
    return smalt.load_kernel(KERNELS / "language.hpp", name)


def same_bits(actual, expected):
    """NaNs may have any payload; the two zeros differ."""
    nan = np.isnan(expected)
    assert_array_equal(np.isnan(actual), nan)
    assert actual[~nan].tobytes() == expected[~nan].tobytes()


@pytest.mark.parametrize("shape", [{}, {"groups": 1}, {"groups": 7, "group_size": 96}])
@pytest.mark.parametrize("size", [0, 1, 1003])
def test_loops_visit_each_item_once(size, shape):
    by_items, by_tasks = np.zeros(size, np.int32), np.zeros((size % 10, 301), np.int32)
    kernel("Loops")(by_items, by_tasks, 301, **shape)
    assert (by_items == 1).all()
    assert (by_tasks == 1).all()


@pytest.mark.parametrize(("count", "dtype"), [(36, "float32"), (13, "float32"), (8, "float16")])
def test_whole_rows(count, dtype, device):
    """Aligned, at odd addresses, and with gaps; what lies around the rows stays as it was."""
    random = np.random.default_rng(0)
    values = random.integers(-999, 999, (50, 2 * count + 4)).astype(dtype)
    picks = random.integers(-1, 50, 77).astype(np.int32)
    for columns in slice(count), slice(1, count + 1), slice(0, 2 * count, 2):
        expected = np.full((78, values.shape[1]), 7, dtype)
        source, found = smalt.array(values, device=device), smalt.array(expected, device=device)
        kernel("ReversePicked")(picks, source[:, columns], found[:77, columns], Count=count)
        expected[:77, columns] = np.where(picks[:, None] < 0, 0, values[picks, columns][:, ::-1])
        expected[:77, columns.start or 0] += 1
        assert_array_equal(found.numpy(), expected)


def test_members_share_a_scratchpad():
    rows = np.arange(7 * 333, dtype=np.float32).reshape(7, 333)
    expected = rows[:, ::-1].copy()
    kernel("ReverseRows")(rows, 333, groups=3)
    assert_array_equal(rows, expected)


@pytest.mark.parametrize("group_size", [32, 160, 1024])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_collectives(dtype, group_size):
    rows = np.random.default_rng(0).integers(-300, 300, (5, 1100)).astype(dtype)
    summary, running = np.zeros((5, 4), dtype), np.zeros_like(rows)
    kernel("Collectives")(rows, summary, running, 1100, groups=2, group_size=group_size)
    assert_array_equal(summary.T, [rows.sum(1), rows.min(1), rows.max(1), rows.argmax(1)])
    assert_array_equal(running, rows.cumsum(1) - rows)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_atomics(dtype):
    random = np.random.default_rng(1)
    if "int" in dtype:
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 500, dtype)
    else:
        values = random.integers(-1000, 1000, 500).astype(dtype)  # Any order sums them exactly.
    cells, tickets = np.zeros(6, dtype), np.zeros_like(values)
    cells[3:5] = values[0]
    kernel("Atomics")(values, cells, tickets, groups=4)
    assert cells[0] == cells[1] == values.sum(dtype=dtype)
    assert cells[2] == 500
    assert_array_equal(np.sort(tickets), np.arange(500))
    if "int" in dtype:
        assert_array_equal(cells[3:], [values.max(), values.min(), np.bitwise_xor.reduce(values)])


def floats_around(exact):
    """The finite float32s in `exact`, the ties between them, and each one's neighbours."""
    ordered = np.unique(exact[np.isfinite(exact)]).astype(np.float64)
    ordered = np.append(ordered, 2 * ordered[-1] - ordered[-2])  # Past the greatest: infinity.
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    nearby = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([exact, ties, *nearby, np.float32([1e-45, -3.4e38])])


def test_half_converts_as_numpy_does():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    widened = np.empty(2**16, np.float32)
    kernel("Convert")(every, widened)
    same_bits(widened, every.astype(np.float32))
    hard = floats_around(widened)
    narrowed = np.empty(hard.size, np.float16)
    kernel("Convert")(hard, narrowed)
    with np.errstate(over="ignore", invalid="ignore"):
        same_bits(narrowed, hard.astype(np.float16))


def test_bfloat16_converts_as_pytorch_does():
    torch = pytest.importorskip("torch")
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    widened = np.empty(2**16, np.float32)
    kernel("Convert")(every, widened)
    same_bits(widened, every.float().numpy())
    hard = torch.from_numpy(floats_around(widened))
    narrowed = torch.empty(len(hard), dtype=torch.bfloat16)
    kernel("Convert")(hard, narrowed)
    same_bits(narrowed.float().numpy(), hard.bfloat16().float().numpy())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math(dtype):
    x = np.random.default_rng(2).uniform(0.01, 4, 300).astype(dtype)
    out = np.empty((17, 300), dtype)
    kernel("Math")(x, out)
    # Exactly, so no device has fused the product with the difference.
    assert_array_equal(
        out[:7], [x * x - 1, np.sqrt(x), 1 / x, np.floor(x), np.ceil(x), np.rint(x), x]
    )
    wide = x.astype(np.longdouble)
    functions = np.exp, np.exp2, np.expm1, np.log, np.log2, np.log1p, np.sin, np.cos, np.tanh
    expected = [*(function(wide) for function in functions), wide**1.5]
    assert_allclose(out[7:], expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.float64
def test_scalars_of_every_width_arrive():
    out = np.zeros(8)
    kernel("Scalars")(np.True_, 0.1, -128, 0.1, out, 0.1, 2**32 - 1, np.int64(-(2**40)), 0.1)
    assert_array_equal(
        out,
        [
            1,
            0.1,
            -128,
            float(np.float16(0.1)),
            205 / 2048,
            2**32 - 1,
            -(2**40),
            float(np.float32(0.1)),
        ],
    )


def test_an_element_behaves_as_a_reference():
    path = KERNELS / "references.hpp"
    commented = [
        line.partition("// ")[2] for line in path.read_text().splitlines() if "emit(" in line
    ]
    expected = [float(number) for numbers in commented for number in numbers.split(",")]
    out = np.zeros(len(expected), np.float32)
    smalt.load_kernel(path)(out)
    assert_array_equal(out, expected)
