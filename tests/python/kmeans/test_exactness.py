"""The numerical contract: exact labels, exact sums and the same bits every time."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

from kmeans.support import (
    a_few_roundings,
    assert_exact,
    assert_means,
    assigned,
    blobs,
    sized,
    squared_distances,
    with_centres,
)
from smalt import Codebook
from smalt.sklearn import KMeans

pytestmark = pytest.mark.usefixtures("on_device")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])

HAZARDS = ("offset", "scales", "duplicates", "outliers", "near ties", "huge", "tiny", "grid")


def hazardous(rng, rows, columns, clusters, dtype, hazards):
    """Rows and centres that defeat a search by norms and dot products."""
    X = rng.standard_normal((rows + clusters, columns))
    if "grid" in hazards:
        X = np.round(2 * X)
    if "scales" in hazards:
        X *= 10.0 ** rng.uniform(-6, 6, columns)
    if "offset" in hazards:
        X += 10.0 ** rng.uniform(2, 6 if dtype == np.float32 else 13)
    if "outliers" in hazards:
        X[rng.integers(len(X), size=3)] *= 10.0 ** rng.uniform(2, 12, (3, 1))
    if "duplicates" in hazards:
        X = X[rng.integers(max(1, len(X) // 3), size=len(X))]
    X, centres = X[clusters:], X[:clusters]
    if "near ties" in hazards:
        first, second = centres[rng.integers(clusters, size=(2, rows))]
        nudge = rng.choice([-1, 1], (rows, 1)) * 10.0 ** rng.uniform(-15, -2, (rows, 1))
        X = first + (second - first) * (0.5 + nudge)
    scale = 1.0
    if "huge" in hazards:
        scale = float(np.finfo(dtype).max) / 1.01 / max(abs(X).max(), abs(centres).max(), 1)
    elif "tiny" in hazards:
        scale = float(np.finfo(dtype).tiny) * 1e4
    return (X * scale).astype(dtype), (centres * scale).astype(dtype)


@each_dtype
@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    seed=st.integers(0, 2**32 - 1),
    columns=st.sampled_from([1, 3, 14, 40, 150]),
    clusters=st.sampled_from([1, 2, 7, 65, 300]),
    hazards=st.sets(st.sampled_from(HAZARDS), max_size=3),
)
def test_labels_are_exact_and_centres_are_means(
    device, variant, dtype, seed, columns, clusters, hazards
):
    if device == "emu" or variant == "portable":
        columns, clusters = min(columns, 19), min(clusters, sized(device, 65, 5))
    rng = np.random.default_rng(seed)
    rows = clusters + int(rng.integers(sized(device, 400, 30)))
    X, centres = hazardous(rng, rows, columns, clusters, dtype, hazards)
    labels = assigned(device, centres, X)
    assert_exact(X, centres, labels)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = KMeans(clusters, init=centres, max_iter=1).fit(X)
    assert_exact(X, model.cluster_centers_, model.labels_)
    if len(np.unique(labels)) == clusters:
        assert_means(X, labels, model.cluster_centers_)


@each_dtype
@pytest.mark.parametrize("columns", [5, 40])
def test_exact_ties_go_to_the_lowest_index(device, variant, dtype, columns):
    """Permuted coordinates are equally far from a diagonal, but their rounded sums differ."""
    rng = np.random.default_rng(1)
    point = rng.standard_normal(columns).astype(dtype)
    tied = [rng.permutation(point) for _ in range(20)]
    centres = np.array([point + 50, *tied])
    X = np.repeat(rng.standard_normal((16, 1)), columns, axis=1).astype(dtype)
    assert (assigned(device, centres, X) == 1).all()


@each_dtype
def test_a_difference_of_one_last_bit_decides(device, variant, dtype):
    centres = np.ones((2, 40), dtype)
    centres[0, 7] = np.nextafter(dtype(1), dtype(2))
    X = np.array([np.zeros(40), np.full(40, 2)], dtype)
    assert assigned(device, centres, X).tolist() == [1, 0]


def exact_order(X, centres):
    """Each row's centres, nearest first and then by index, in Python's unbounded integers."""
    unit = max(Fraction(value).denominator for value in np.unique([*X, *centres]).tolist())
    whole = np.frompyfunc(lambda value: int(Fraction(value) * unit), 1, 1)
    squares = ((whole(X.astype(object))[:, None] - whole(centres.astype(object))) ** 2).sum(axis=2)
    return np.argsort(squares, axis=1, kind="stable")


def slight_leads(rng, kind, rows, clusters, dtype):
    """Distances that differ by less than twice the type's precision can show, or not at all."""
    bits = np.finfo(dtype).nmant
    if kind == "sparse":  # Most norms tie, and some are greater by a speck.
        points = np.zeros((rows + clusters, 48))
        for point in points:
            speck = rng.choice([0, 0, 2.0 ** -(bits + 2), 2.0 ** -(2 * bits)])
            point[rng.choice(48, 4, replace=False)] = 0.3, 0.3, -0.7, speck
        return points[:rows].astype(dtype), points[rows:].astype(dtype)
    columns = {"line": 1, "outliers": 19, "permuted": 19}[kind]
    X, centres = rng.standard_normal((rows, columns)), rng.standard_normal((clusters, columns))
    if kind == "permuted":
        centres[0, :3] *= 2.0 ** -np.array([bits, 2 * bits, 5 * bits])
        centres = np.array([rng.permutation(centres[0]) for _ in centres])
        X[:, 3:] = X[:, :1]
        X[::2] = X[::2, :1]
    else:
        X *= 2.0 ** rng.uniform(2 * bits - 16, 2 * bits + 4, (rows, 1))
        X[0] = np.finfo(dtype).max / 8
    return X.astype(dtype), centres.astype(dtype)


@each_dtype
@pytest.mark.parametrize("kind", ["line", "outliers", "permuted", "sparse"])
def test_every_search_gives_the_order_of_exact_arithmetic(device, variant, dtype, kind):
    rng = np.random.default_rng(0)
    X, centres = slight_leads(rng, kind, sized(device, 40, 3), sized(device, 65, 9), dtype)
    order = exact_order(X, centres)
    np.testing.assert_array_equal(assigned(device, centres, X), order[:, 0])
    codebook = Codebook(centres)
    for k in (1, 3, len(centres)):
        np.testing.assert_array_equal(codebook.search(X, k)[1], order[:, :k])
    np.testing.assert_array_equal(codebook.search(X[:1], 2)[1], order[:1, :2])


@pytest.mark.parametrize("columns", [3, 14])
def test_a_row_can_move_to_a_centre_that_shares_a_filters_name_for_its_own(device, columns):
    """A GPU's shortlists name centres modulo 8192 at most."""
    rival = sized(device, 8192, 4)
    init = np.random.default_rng(0).standard_normal((rival + 1, columns), np.float32)
    init[:, 1] += 50
    init[[0, rival]] = 0
    init[rival, 0] = 10
    X = np.vstack([init, init[:1]])
    X[[0, rival, -1], 0] = -20, 6, 4  # The last row's centre then leaves it, and the rival nears.
    labels = KMeans(len(init), init=init, max_iter=1).fit(X).labels_
    assert labels.tolist() == [*range(len(init)), rival]


@each_dtype
@pytest.mark.parametrize(
    ("columns", "clusters"),
    [(1, 9), (3, 64), (7, 700), (14, 127), (30, 5), (60, 1000), (128, 300), (200, 300), (500, 70)],
)
def test_tuned_and_portable_kernels_give_the_same_bits(
    device, monkeypatch, dtype, columns, clusters
):
    if device == "emu":
        columns, clusters = min(columns, 9), min(clusters, 4)
    X = blobs(sized(device, 400_000 // (columns + 30) + 1, 70), columns, dtype, centres=20)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X)).astype(dtype)
    fits = []
    for portable in "01":
        monkeypatch.setattr("smalt.settings.portable", portable == "1")
        fits.append(KMeans(clusters, init=X[:clusters], max_iter=4).fit(X, sample_weight=weights))
    tuned, portable = fits
    np.testing.assert_array_equal(tuned.labels_, portable.labels_)
    np.testing.assert_array_equal(tuned.cluster_centers_, portable.cluster_centers_)
    squares = assert_exact(X[:500], tuned.cluster_centers_, tuned.labels_[:500])
    score = tuned.score(X[:500], sample_weight=weights[:500])
    assert -score == pytest.approx(float(squares @ weights[:500]), rel=a_few_roundings(dtype))
    assert tuned.inertia_ == pytest.approx(portable.inertia_, rel=a_few_roundings(dtype))


@pytest.mark.parametrize(("columns", "clusters"), [(14, 60), (40, 200), (150, 20)])
def test_more_rows_than_a_gpu_takes_at_once(device, monkeypatch, columns, clusters):
    X = blobs(sized(device, 100_003, 30), columns, np.float32, centres=20)
    init = X[: sized(device, clusters, 3)]
    model = KMeans(len(init), init=init, max_iter=2)
    labels = model.fit(X).labels_
    assert_exact(X[-500:], model.cluster_centers_, labels[-500:])
    monkeypatch.setattr("smalt.settings.portable", True)
    np.testing.assert_array_equal(model.fit(X).labels_, labels)


@each_dtype
@pytest.mark.parametrize("hazard", [None, *HAZARDS])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_rows_skipped_in_a_long_fit_keep_exact_labels(device, monkeypatch, dtype, hazard):
    X, init = hazardous(np.random.default_rng(0), sized(device, 6000, 40), 3, 20, dtype, {hazard})
    model = KMeans(20, init=init, max_iter=sized(device, 60, 3), tol=0)
    labels, centres = model.fit(X).labels_, model.cluster_centers_
    assert_exact(X, centres, labels)
    monkeypatch.setattr("smalt.settings.portable", True)
    np.testing.assert_array_equal(model.fit(X).cluster_centers_, centres)


@each_dtype
def test_centres_do_not_depend_on_the_order_of_the_rows(device, dtype):
    X = blobs(sized(device, 20_000, 100), 5, dtype) * np.logspace(-8, 8, 5).astype(dtype)
    order = np.random.default_rng(0).permutation(len(X))
    first, second = (KMeans(6, init=X[:6], max_iter=5).fit(rows) for rows in (X, X[order]))
    np.testing.assert_array_equal(first.cluster_centers_, second.cluster_centers_)
    np.testing.assert_array_equal(first.labels_[order], second.labels_)


@each_dtype
def test_transform_is_accurate_despite_an_offset(device, variant, dtype):
    X = blobs(sized(device, 700, 30), 37, dtype) + dtype(1e4)
    distances = with_centres(X[:29]).transform(X)
    assert distances.dtype == dtype
    expected = np.sqrt(squared_distances(X, X[:29]))
    np.testing.assert_allclose(distances, expected, rtol=a_few_roundings(dtype))


@pytest.mark.parametrize("hazard", [None, *HAZARDS])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_filter_of_rounded_copies_keeps_a_long_fit_exact(device, monkeypatch, hazard):
    """With this many columns and clusters, a CPU scores 16-bit integers."""
    rows, clusters = sized(device, 2500, 40), sized(device, 101, 5)
    X, init = hazardous(np.random.default_rng(0), rows, 11, clusters, np.float32, {hazard})
    model = KMeans(clusters, init=init, max_iter=sized(device, 25, 3), tol=0)
    labels, centres = model.fit(X).labels_, model.cluster_centers_
    assert_exact(X, centres, labels)
    monkeypatch.setattr("smalt.settings.portable", True)
    np.testing.assert_array_equal(model.fit(X).cluster_centers_, centres)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-18, 1e-9, 1e9, 1e18, 1e30])
def test_points_far_from_the_usual_scale_get_exact_labels(device, scale):
    """The rows that place the filter's frame are centred on zero, so small ones stay small."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((sized(device, 620, 62), 16)).astype(np.float32)
    X[:: len(X) // 31] = np.linspace(-1, 1, 31)[:, None].round(3)
    X[1::2] *= np.float32(scale)
    centres = X[: sized(device, 90, 6)]
    assert_exact(X, centres, assigned(device, centres, X))
