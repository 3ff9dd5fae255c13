"""Rows on which a filter rules out little take a second search, and keep their exact labels."""

import numpy as np
import pytest

import smalt
from kmeans.support import (
    assert_exact,
    assert_means,
    assigned,
    blobs,
    squared_distances,
    with_centres,
)
from smalt import _core, _interop
from smalt.sklearn import KMeans, MiniBatchKMeans

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture
def tuned(on_device, monkeypatch):
    """The name of a device that has the second search."""
    has_tensor_cores = on_device.startswith("cuda") and (
        int(_core.find_device(on_device).architecture[3:]) >= 80
    )
    if on_device != "cpu" and not has_tensor_cores:
        pytest.skip(f"{on_device} has no second search")
    monkeypatch.setattr("smalt.settings.portable", False)
    return on_device


@pytest.fixture
def gpu(tuned):
    if tuned == "cpu":
        pytest.skip("these kernels are CUDA's")


@pytest.fixture
def cpu(tuned):
    if tuned != "cpu":
        pytest.skip("these kernels are the CPU's")


def one_hot(rng, rows, columns):
    return np.eye(columns)[rng.integers(columns, size=rows)]


def standardised(rng, rows, columns):
    X = one_hot(rng, rows, columns)
    return (X - X.mean(axis=0)) / (X.std(axis=0) + 0.1)


def words(rng, rows, columns):
    """Unit rows that share no column are equally far apart but for their rounding."""
    X = sum(one_hot(rng, rows, columns) * rng.uniform(1, 2, (rows, 1)) for _ in range(2))
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def mostly_words(rng, rows, columns):
    """The first row is dense, so a CPU does not expect the others to be sparse."""
    X = words(rng, rows, columns)
    X[0] = 1 + rng.random(columns)
    return X


def repeats(rng, rows, columns):
    X = rng.standard_normal((rows, columns))
    X[rng.random(rows) < 0.6] = X[0]
    return X + (np.arange(rows) > rows // 2)[:, None] * rng.normal(0, 0.1, X.shape)


def far_groups(rng, rows, columns, groups=3):
    places = 3000 * rng.standard_normal((groups, columns))
    return places[rng.integers(groups, size=rows)] + rng.standard_normal((rows, columns))


def few_far_rows(rng, rows, columns):
    X = rng.standard_normal((rows, columns))
    X[-9:] *= 10.0 ** np.arange(4, 13)[:, None]
    return X


def corners(rng, rows, columns):
    """Dense rows that are equally far from all of the first ones."""
    X = rng.choice([-1.0, 1.0], (rows, columns))
    X[:100, :50] = 1
    X[100::4, 50:] = 0
    return X


def fit_both_ways(X, clusters, iterations=3, weights=None):
    """Holds a fit to the portable kernels' bits and to float64. Returns the kernels that it ran."""
    model = KMeans(clusters, init=X[:clusters], max_iter=iterations, tol=0)
    with smalt.profile() as report:
        labels, centres = model.fit(X, sample_weight=weights).labels_, model.cluster_centers_
    assert_exact(X[-200:], centres, labels[-200:])
    with smalt.settings.override(portable=True):
        np.testing.assert_array_equal(model.fit(X, sample_weight=weights).labels_, labels)
    np.testing.assert_array_equal(model.cluster_centers_, centres)
    return " ".join(f"{kernel.name} {kernel.variant}" for kernel in report.kernels)


@each_dtype
@pytest.mark.parametrize(
    "make", [one_hot, standardised, words, mostly_words, repeats, far_groups, few_far_rows, corners]
)
def test_a_second_search_keeps_labels_exact(tuned, dtype, make):
    X = make(np.random.default_rng(0), 700 if tuned == "cpu" else 9000, 131).astype(dtype)
    if make in (one_hot, corners):
        X *= dtype(0.7)  # A CPU breaks the ties of whole numbers in its first search.
    if dtype == np.float64 and make in (far_groups, few_far_rows):
        X += 1e6 * np.round(X, -3)  # It takes more to defeat a filter in float64.
    kernels = fit_both_ways(X, 70)
    if tuned != "cpu":
        assert "SettleCrowd" in kernels
    elif make in (one_hot, words):
        assert "DescribeCentres" in kernels
    elif make is repeats:
        assert "DescribeCentres" not in kernels  # The copies among the centres get no scores.
    elif make is not standardised:
        assert "vector direct" in kernels


def searches_of_predict(centres, X):
    """The labels, and the variants of the CPU's search that found them."""
    with smalt.profile() as report:
        labels = with_centres(centres).predict(X)
    return labels, [kernel.variant for kernel in report.kernels if "FilterAndAssign" in kernel.name]


@pytest.mark.usefixtures("cpu")
@each_dtype
@pytest.mark.parametrize(("make", "rows"), [(one_hot, 8), (one_hot, 1500), (corners, 1500)])
def test_whole_numbers_that_tie_need_one_search(dtype, make, rows):
    X = make(np.random.default_rng(0), 1600, 131 if make is one_hot else 55).astype(dtype)
    centres, X = X[:100], X[-rows:]
    labels, searches = searches_of_predict(centres, X)
    np.testing.assert_array_equal(labels, squared_distances(X, centres).argmin(axis=1))
    assert len(searches) == 1


@each_dtype
@pytest.mark.parametrize("clusters", [12, 200])
@pytest.mark.parametrize("height", [0, 3, 40, 700, 5000])
def test_whole_numbers_whose_squares_differ_by_one(tuned, dtype, clusters, height):
    """The last column adds the same to all of a row's squares, until rounding hides the rest."""
    X = np.random.default_rng(0).integers(2, size=(600 + clusters, 33)).astype(dtype)
    centres, X = X[:clusters], X[clusters:]
    centres[:, -1] = 0
    expected = squared_distances(X, centres).argmin(axis=1)
    X[:, -1] = height
    np.testing.assert_array_equal(assigned(tuned, centres, X), expected)


@each_dtype
def test_whole_numbers_that_tie_beyond_the_filters_reach(tuned, dtype):
    """The last column makes every square too large for a filter to tell it from the next."""
    X = np.random.default_rng(0).integers(2, size=(304, 150)).astype(dtype)
    centres, X = X[:4], X[4:]
    centres[:, -1], X[:, -1] = 0, 2000
    expected = squared_distances(X, centres).argmin(axis=1)
    np.testing.assert_array_equal(assigned(tuned, centres, X), expected)


@pytest.mark.usefixtures("cpu")
@each_dtype
@pytest.mark.parametrize(("columns", "clusters"), [(7, 90), (70, 301)])
def test_known_copies_of_centres_need_no_second_search(dtype, columns, clusters):
    X = blobs(1500, columns, dtype)
    centres = X[np.random.default_rng(0).integers(3, size=clusters)]
    labels, searches = searches_of_predict(centres, X)
    np.testing.assert_array_equal(labels, squared_distances(X, centres).argmin(axis=1))
    assert len(searches) == 1


@pytest.mark.usefixtures("cpu")
@each_dtype
@pytest.mark.parametrize(("columns", "clusters"), [(70, 90), (1100, 10)])
def test_copies_of_centres_in_a_fit_need_no_second_search(dtype, columns, clusters):
    X = blobs(500, columns, dtype)
    centres = X[np.random.default_rng(0).integers(3, size=clusters)]
    model = MiniBatchKMeans(clusters, init=centres, reassignment_ratio=0, compute_labels=False)
    with smalt.profile() as report:
        model.partial_fit(X)
    assert sum(k.launches for k in report.kernels if "FilterAndAssign" in k.name) == 1
    labels = squared_distances(X, centres).argmin(axis=1)
    np.testing.assert_array_equal(model._counts, np.bincount(labels, minlength=clusters))


@pytest.mark.usefixtures("cpu")
@each_dtype
@pytest.mark.parametrize(("columns", "groups"), [(70, 9), (1100, 3)])
def test_a_copy_takes_rows_once_its_original_has_moved(dtype, columns, groups):
    """Each group's rows are its centre or lie to one side, and the groups are far apart."""
    rng = np.random.default_rng(0)
    places = 100 * rng.standard_normal((groups, columns))
    X = places[np.arange(600) % groups]
    X[300:] += 1
    X = X.astype(dtype)
    centres = np.vstack([X[:groups]] * 2)
    model = MiniBatchKMeans(len(centres), init=centres, reassignment_ratio=0).partial_fit(X)
    assert_exact(X, model.cluster_centers_, model.labels_)
    assert (model.labels_[:300] >= groups).all()


def exact_labels(X, centres):
    """In Python's integers, for values that are multiples of 2^-80."""
    X, centres = (np.frompyfunc(int, 1, 1)(points * np.float64(2**80)) for points in (X, centres))
    origin = sorted(centres[0])[centres.shape[1] // 2]
    X, centres = X - origin, centres - origin
    norms = (centres**2).sum(axis=1)
    return [(norms - 2 * centres[:, row != 0] @ row[row != 0]).argmin() for row in X]


@each_dtype
@pytest.mark.parametrize(("columns", "origin"), [(37, 0), (37, 0.5), (301, 0), (301, -0.25)])
@pytest.mark.parametrize("sizes", [[0.3], [0.3, 0.7], [1.1, 1.1 * 2**-20], [0.75, 2**-60]])
def test_ties_of_sparse_rows_with_few_values(cpu, dtype, columns, origin, sizes):
    """Integers hold the scores of the first two kinds. The others may have too many bits."""
    rng = np.random.default_rng(0)
    points = np.zeros((1040, columns), dtype)
    for _ in range(4):
        points[np.arange(1040), rng.integers(columns, size=1040)] = rng.choice(sizes, 1040)
    points[45::50] *= 100  # Too long for the centres' unit.
    X, centres = points[40:] + dtype(origin), points[:40] + dtype(origin)
    labels = with_centres(centres).predict(X)
    np.testing.assert_array_equal(labels[:300], exact_labels(X[:300], centres))
    if min(sizes) > 0.1:
        assert len(searches_of_predict(centres, np.tile(X[:5], (200, 1)))[1]) == 1


@each_dtype
def test_a_sparse_row_takes_the_first_of_its_nearest_centres(tuned, dtype):
    """Centres 40 and 41 are nearer than the rest by one last bit, and centre 3 repeats."""
    centres = np.eye(100, 200, dtype=dtype)
    centres[[40, 41], [40, 41]] = np.nextafter(dtype(1), dtype(0))
    centres[50:80] = centres[3]
    columns = np.arange(4000) % 200
    expected = np.where((columns < 50) | ((columns >= 80) & (columns < 100)), columns, 40)
    labels = assigned(tuned, centres, np.eye(200, dtype=dtype)[columns])
    np.testing.assert_array_equal(labels, expected)


@each_dtype
@pytest.mark.parametrize(("columns", "clusters"), [(11, 7), (61, 40)])
def test_repeated_rows_that_tie_keep_their_own_labels(tuned, dtype, columns, clusters):
    """There are more distinct rows than a CPU remembers, and each ties with some of the centres."""
    X = (np.random.default_rng(0).random((9000, columns)) < 4 / columns).astype(dtype)
    centres = np.eye(clusters, columns, dtype=dtype)
    expected = X[:, :clusters].argmax(axis=1)
    np.testing.assert_array_equal(assigned(tuned, centres, X), expected)


def test_a_long_fit_of_far_groups_skips_the_first_search(tuned):
    """They have too few rows for an origin each. The second search keeps the Hamerly bounds."""
    rows = 650 if tuned == "cpu" else 1900
    X = far_groups(np.random.default_rng(0), rows, 9).astype(np.float32) * np.float32(1e-6)
    fit_both_ways(X, 150, iterations=30)
    if tuned == "cpu":
        with smalt.profile() as report:
            KMeans(150, init=X[:150], max_iter=5, tol=0).fit(X)
        searches = {k.variant: k.launches for k in report.kernels if "FilterAndAssign" in k.name}
        assert searches.pop("vector direct") == 6
        assert list(searches.values()) == [1]


@pytest.mark.usefixtures("cpu")
@each_dtype
def test_a_cpu_gives_far_groups_an_origin_each(dtype):
    rng = np.random.default_rng(0)
    X = far_groups(rng, 3000, 33).astype(dtype)
    X[-20:] += 10.0 ** rng.uniform(0, 4, (20, 1))  # Some stray towards other regions.
    assert "FindRegions" in fit_both_ways(X, 120, iterations=6)
    assert "FindRegions" in fit_both_ways(X[:900], 120)


@pytest.mark.usefixtures("cpu")
@each_dtype
@pytest.mark.parametrize("spread", [0.0, 1e-30, 1.0])
def test_a_cpu_renews_gaps_by_the_centres_that_moved(dtype, spread):
    """With a spread of zero the rows have no clusters, so many are near a tie."""
    X = blobs(6000, 31, centres=300 if spread else 1) * (spread or 1)
    weights = np.random.default_rng(0).uniform(0, 2, len(X)).astype(dtype) if spread == 1 else None
    assert "RenewGaps" in fit_both_ways(X.astype(dtype), 202, iterations=12, weights=weights)


@pytest.mark.usefixtures("cpu")
@each_dtype
@pytest.mark.parametrize(
    ("rows", "columns", "clusters"), [(23, 97, 22), (200, 515, 7), (70, 1031, 2), (99, 2100, 12)]
)
def test_few_rows_or_centres_are_measured_where_they_lie(dtype, rows, columns, clusters):
    X = blobs(rows, columns, dtype, centres=2)
    X[:, 1] *= 1e6  # The last columns then count for less than a rounding.
    for stored in (X, X[:, ::-1], np.asfortranarray(X)):
        assert "PackCentres" not in (kernels := fit_both_ways(stored, clusters, iterations=5))
        assert "vector direct" in kernels


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("columns", "clusters", "groups", "dtype"),
    [(14, 3000, 150, np.float32), (130, 1100, 50, np.float32), (700, 333, 4, np.float64)],
)
def test_rows_with_more_survivors_than_a_shortlist_names(columns, clusters, groups, dtype):
    X = far_groups(np.random.default_rng(0), 9001, columns, groups).astype(dtype)
    assert "RescoreRows" in fit_both_ways(X, clusters)


@pytest.mark.parametrize(("columns", "clusters"), [(3300, 9), (4001, 140), (140_000, 3)])
def test_very_wide_rows(tuned, columns, clusters):
    X = blobs(clusters + (17 if tuned == "cpu" else 150), columns, np.float32, centres=1)
    assert ("FilterAndAssign" if tuned == "cpu" else "TensorSearch") in fit_both_ways(
        X, clusters, iterations=1
    )


@pytest.mark.parametrize("spread", [1, 1e-6])
def test_wide_float64_rows_are_scored_in_float32(cpu, spread):
    X = blobs(130, 4100, centres=2)
    X = X[np.arange(len(X)) % 3] + spread * X
    assert "FilterAndAssign<double, float>" in fit_both_ways(X, 24, iterations=3)


@each_dtype
@pytest.mark.parametrize("smallest", [1, 2**-12, 2**-30])
def test_small_clusters_have_the_means_that_single_columns_get(tuned, dtype, smallest):
    """A CPU adds the words of wide rows in vectors, with a shortcut where that is exact."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(8), [1, 2, 3, 4, 5, 6, 7, 90])
    X = rng.standard_normal((len(labels), 140)) + 3
    X[::5] *= smallest
    X[:, 0] = 1000 * labels
    X = X.astype(dtype)

    def means(columns):
        init = np.zeros((8, len(columns)), dtype)
        init[:, 0] = 1000 * np.arange(8)
        return KMeans(8, init=init, max_iter=1).fit(X[:, columns]).cluster_centers_

    together = means(np.arange(140))
    assert_means(X, labels, together)
    for first in range(1, 135, 6):
        columns = [0, *range(first, first + 6)]
        np.testing.assert_array_equal(together[:, columns], means(columns))


@pytest.mark.parametrize("columns", [9, 1030])
@pytest.mark.parametrize("scale", [1, 2.0**-400])
def test_float64_rows_with_weights_move_in_vectors(cpu, columns, scale):
    X, rng = blobs(301, columns, centres=3) * scale, np.random.default_rng(0)
    weights = rng.random(len(X)) * rng.choice([0, 1, 1e-9], len(X))
    assert "MoveRows" in fit_both_ways(X, 7, iterations=4, weights=weights)


@each_dtype
@pytest.mark.parametrize("rows", [1, 300])
def test_sparse_rows_need_no_scores_from_sparse_centres(cpu, dtype, rows):
    points = words(np.random.default_rng(0), rows + 40, 900).astype(dtype)
    X, centres = points[:rows], points[rows:]
    model = with_centres(centres)
    with smalt.profile() as report:
        labels = model.predict(X)
    assert_exact(X, centres, labels)
    launches = {
        kernel.name.split("<")[0].split("::")[-1]: kernel.launches for kernel in report.kernels
    }
    assert launches["DescribeCentres"] == launches["FilterAndAssign"]


@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
@pytest.mark.parametrize("columns", [3, 45, 300])
def test_narrow_rows_give_the_bits_of_their_widened_copy(on_device, dtype, columns):
    device = _core.find_device(on_device)
    rows, clusters = {"cpu": (600, 70), "gpu": (20_000, 300)}.get(device.kind, (12, 2))
    X = np.random.default_rng(0).uniform(0, 255, (rows, columns + 1)).astype(dtype)
    for stored in (X[:, 1:], np.asfortranarray(X[:, 1:])):
        fits = []
        for values in (stored, np.ascontiguousarray(stored, np.float32)):
            model, labels = (
                _core.KMeans(device, clusters=clusters, max_iterations=2),
                np.empty(rows, np.int32),
            )
            fit = model.fit(_interop.borrow(values, "X"), None, _interop.borrow(labels, "labels"))
            fits.append((fit.inertia, fit.shift_threshold, labels.tobytes()))
        assert fits[0] == fits[1]


@pytest.mark.huge
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("columns", "clusters", "dtype", "weighted"),
    [
        (33, 5, np.float32, False),
        (256, 16, np.float32, True),
        (130, 700, np.float32, False),
        (200, 1300, np.float32, True),
        (384, 300, np.float64, False),
        (1000, 20, np.float64, False),
    ],
)
def test_sorted_moves_give_the_same_sums(columns, clusters, dtype, weighted):
    X = blobs(2**24 // columns + 1, columns, dtype, centres=200)
    weights = np.random.default_rng(0).uniform(0, 2, len(X)).astype(dtype) if weighted else None
    assert "SumMoves" in fit_both_ways(X, clusters, weights=weights)
    centres = KMeans(clusters, init=X[:clusters], max_iter=1).fit(X, sample_weight=weights)
    labels = with_centres(X[:clusters]).predict(X)
    assert_means(X[:, :3], labels, centres.cluster_centers_[:, :3], weights)


@pytest.mark.huge
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("columns", "clusters", "groups", "dtype"),
    [(128, 64, 2, np.float32), (99, 300, 40, np.float32), (500, 6, 9, np.float64)],
)
def test_far_groups_get_an_origin_each(columns, clusters, groups, dtype):
    rng = np.random.default_rng(0)
    X = far_groups(rng, 2**26 // columns + 1, columns, groups).astype(dtype)
    X[-100:] += 10.0 ** rng.uniform(0, 4, (100, 1))  # Some stray towards other regions.
    assert "FindRegions" in fit_both_ways(X, clusters, iterations=2)
