"""Keywords, templates' integers, strided views, outputs and random numbers."""

from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import smalt

CONVOLVE = Path(__file__).parents[2] / "examples" / "convolve.hpp"
convolve = smalt.load_kernel(CONVOLVE, "Convolve")
FILTER = np.float32([1, -2, 4])


def kernel(members, body, template=""):
    return smalt.Kernel.from_source(
        f"using namespace smalt;\n{template} struct K {{ {members}\n"
        f"void operator()(Group& group) const {{ {body} }} }};"
    )


def convolved(x):
    return np.lib.stride_tricks.sliding_window_view(x, 3, axis=1) @ FILTER


def test_strided_arrays_are_used_as_they_lie(device):
    x = np.arange(7 * 12, dtype=np.float32).reshape(7, 12) ** 2
    whole = np.full((4, 12), -1, np.float32)
    expected = whole.copy()
    expected[:, 1:11:2] = convolved(x.T[::3])
    with smalt.use_device(device):
        resident = smalt.array(whole)
        for y in whole, resident:
            convolve(y=y[:, 1:11:2], filter=FILTER, Taps=3, x=x.T[::3])
            assert_array_equal(np.asarray(y), expected)


def test_a_template_s_later_numbers_keep_their_defaults():
    fill = kernel(
        "Output<int, 2> y;",
        "for (auto i : group.items(1)) y[i][0] = Negate ? -A * B : A * B;",
        "template <int A, i64 B = 5, bool Negate = false>",
    )
    y = np.zeros((1, 1), np.int32)
    with smalt.use_device("cpu"):
        for numbers, expected in ({"A": -2}, -10), ({"Negate": True, "B": 3, "A": 2}, -6):
            fill(y, **numbers)
            assert y.item() == expected
    with pytest.raises(TypeError, match="needs its template's B="):
        fill(y, A=1, Negate=True)


def test_a_kernel_s_own_names_come_before_the_launch_s():
    body = "y[0] = groups; y[1] = group_size; y[2] = group.count();"
    body = f"if (group.index() == 0) {{ {body} }}"
    report = kernel("View<int> y; int groups;", body, "template <int group_size = 32>")
    y = smalt.zeros(3, "int32", "cpu")
    report(y, groups=5, group_size=7)
    assert y.numpy().tolist() == [5, 7, 1]
    report(y, 5, groups=2, group_size=7)
    assert y.numpy().tolist() == [5, 7, 2]


X, Y = np.ones((2, 5), np.float32), np.ones((2, 3), np.float32)
BROADCAST = np.lib.stride_tricks.as_strided(Y, strides=(0, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: convolve(X, FILTER, Y), TypeError, "needs its template's Taps="),
        (lambda: convolve(X, FILTER, Y, Taps="3>"), TypeError, "'Taps' is a str"),
        (lambda: convolve(X, FILTER, Y, Taps=2**31), ValueError, "does not fit in int32"),
        (lambda: convolve(X, FILTER, Y, taps=3), TypeError, "no 'taps'; it takes x, filter, y, T"),
        (lambda: convolve(X, FILTER, Y, x=X, Taps=3), TypeError, "got 'x' twice"),
        (lambda: convolve(X, Taps=3), TypeError, "also needs filter, y"),
        (lambda: convolve(X[0], FILTER, Y, Taps=3), ValueError, r"shape \(5,\); .* 2 axes"),
        (lambda: convolve(X, FILTER, BROADCAST, Taps=3), ValueError, "'y' is broadcast along"),
        (lambda: kernel("RandomSource r;", "")(0), TypeError, "give a smalt.RandomSource"),
        (lambda: kernel("", "", "template <float F>"), ValueError, "<source>:2: .*`float F`"),
        (lambda: smalt.Kernel.from_source(CONVOLVE), TypeError, "use load_kernel"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_emulator_names_the_row_and_column():
    with smalt.use_emulator("1x1"):
        # In memory, that element would be the next row's first.
        with pytest.raises(RuntimeError, match=r"(?s)index \(0, 4\) of 'x'.*shape \(2, 4\)"):
            convolve(X[:, :4], FILTER, Y, Taps=3)
        unset = smalt.empty((2, 5))
        unset[0], unset[1, :3] = 1, 1
        with pytest.raises(RuntimeError, match=r"reads index \(1, 3\) of 'x'"):
            convolve(unset, FILTER, Y, Taps=3)


def test_the_emulator_reports_what_was_never_written():
    forgetful = kernel(
        "Output<float> y; View<float> other; int count;",
        "for (auto i : group.items(count)) y[i] = 1;",
    )
    y, other = smalt.zeros((2, 3), device="cpu"), np.zeros(2, np.float32)
    with smalt.use_emulator():  # It takes over from the array's own device.
        with pytest.raises(RuntimeError, match=r"wrote index \(1, 1\) of 'y', and 2 of its 6"):
            forgetful(y, other, 4)
        assert not y.numpy().any()
        with pytest.warns(RuntimeWarning, match="K wrote nothing to 'other'"):
            forgetful(y, other, 6)
    assert y.numpy().all()


draw = kernel(
    "RandomSource source; Output<float, 2> y;",
    """for (auto i : group.items(y.size(1))) {
         auto random = source.generator(i);
         y(0, i) = random.uniform();
         y(1, i) = random.below(7);
         y(2, i) = random.normal();
         y(3, i) = random.uniform();  // From the second block.
       }""",
)


def test_random_numbers_have_their_distributions_and_are_independent():
    y = np.empty((3, 4, 50_000), np.float32)
    with smalt.use_device("cpu"):
        source = smalt.RandomSource(1)
        draw(source, y[0]), draw(source, y[1]), draw(smalt.RandomSource(2), y[2])
    for row, law in (0, "uniform"), (2, "norm"), (3, "uniform"):
        assert scipy.stats.kstest(y[:, row].ravel(), law).pvalue > 1e-3
    assert scipy.stats.chisquare(np.bincount(np.int64(y[:, 1].ravel()), minlength=7)).pvalue > 1e-3
    rows = y.reshape(12, -1)
    correlations = np.corrcoef([*rows, *np.roll(rows, 1, axis=1)]) - np.eye(24)
    assert np.abs(correlations).max() < 5 / np.sqrt(50_000)


def test_a_random_source_draws_on_across_replays_and_devices(device):
    expected = np.empty((4, 70), np.float32)
    draw(smalt.RandomSource(5, "cpu", launches=3), expected)
    source, y = smalt.RandomSource(5, device), smalt.empty((4, 70), device=device)
    graph = smalt.record(lambda: draw(source, y))
    graph(), graph()
    assert source.launches == 4
    assert_array_equal(y.numpy()[[0, 1, 3]], expected[[0, 1, 3]])
    assert_allclose(y.numpy()[2], expected[2], atol=1e-5)


def test_functions_match_numpy_s(device):
    references = {
        "rsqrt(x)": lambda x: x**-0.5,
        "acos(x)": np.arccos,
        "acosh(1 + x)": lambda x: np.arccosh(1 + x),
        "asin(x)": np.arcsin,
        "asinh(x)": np.arcsinh,
        "atan(x)": np.arctan,
        "atanh(x)": np.arctanh,
        "atan2(x, -x - 1)": lambda x: np.arctan2(x, -x - 1),
        "cbrt(-x)": lambda x: np.cbrt(-x),
        "cosh(x)": np.cosh,
        "sinh(x)": np.sinh,
        "tan(x)": np.tan,
        "erfc(x)": scipy.special.erfc,
        "log10(x)": np.log10,
        "hypot(x, 2.F)": lambda x: np.hypot(x, 2),
        "fmod(-x, 0.25F)": lambda x: np.fmod(-x, 0.25),
        "round(-4 * x)": lambda x: -np.floor(4 * x + 0.5),
        "trunc(-4 * x)": lambda x: np.trunc(-4 * x),
        "lerp(2.F, 6.F, x)": lambda x: 2 + 4 * x,
        "float(is_nan(sqrt(x - 0.5F)))": lambda x: x < 0.5,
    }
    lines = "".join(f"y({row}, i) = {text};" for row, text in enumerate(references))
    evaluate = kernel(
        "View<const float> xs; Output<float, 2> y;",
        f"for (auto i : group.items(xs.size())) {{ const float x = xs[i]; {lines} }}",
    )
    x, y = np.arange(1, 16) / 16, np.empty((len(references), 15), np.float32)
    with smalt.use_device(device):
        evaluate(np.float32(x), y)
    for row, (text, reference) in zip(y, references.items(), strict=True):
        assert_allclose(row, reference(x), rtol=2e-6, err_msg=text)
