"""Fill values, weights of widely different sizes, and rows of weight 0, however X is held."""

import numpy as np
import pytest
from sklearn.cluster import KMeans as StockKMeans
from sklearn.exceptions import ConvergenceWarning

import smalt
from kmeans.support import (
    a_few_roundings,
    assert_exact,
    assert_means,
    blobs,
    sized,
    squared_distances,
    with_centres,
)
from smalt.sklearn import KMeans, kmeans_plusplus

pytestmark = pytest.mark.usefixtures("on_device")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=["whole", "streamed", "dask"])
def held(request, device, monkeypatch):
    """Turns an array into what the estimator is given."""
    if request.param == "dask":
        da = pytest.importorskip("dask.array")
        with pytest.importorskip("dask").config.set(scheduler="synchronous"):
            yield lambda X: da.from_array(X, (len(X) // 3 + 1, -1))
        return
    if request.param == "streamed":
        monkeypatch.setenv("SMALT_KMEANS_MEMORY", "100K" if device in ("cpu", "emu") else "160K")
    yield lambda X: X


def rows_for(device):
    return sized(device, 4000, 90)


def scatter(X, extra, places):
    """X with the extra rows put in before those places, and which rows are its own."""
    own = np.insert(np.ones(len(X), bool), places, False)
    return np.insert(X, places, extra, axis=0), own


def fill_rows(dtype):
    """Two rows that are all fill, and one that lacks a single value."""
    most = np.finfo(dtype).max
    return np.array([[-most] * 3, [-most] * 3, [0.5, most, 0.25]], dtype)


@each_dtype
@pytest.mark.parametrize("tol", [0, 1e-4])
def test_fill_values_leave_the_other_clusters_as_they_were(device, held, dtype, tol):
    X, fills = blobs(rows_for(device), 3, dtype), fill_rows(dtype)
    Z, own = scatter(X, fills, [0, len(X) // 2, len(X)])
    alone = KMeans(3, init=X[:3], tol=tol, max_iter=25).fit(X)
    model = KMeans(5, init=np.r_[X[:3], fills[1:]], tol=tol, max_iter=25).fit(held(Z))
    np.testing.assert_array_equal(model.cluster_centers_, np.r_[alone.cluster_centers_, fills[1:]])
    np.testing.assert_array_equal(np.asarray(model.labels_)[own], alone.labels_)
    assert model.n_iter_ == alone.n_iter_ > 1
    assert model._tol == pytest.approx(tol * X.var(axis=0, dtype=np.float64).mean(), rel=1e-5)
    inertia = float(assert_exact(X, alone.cluster_centers_, alone.labels_).sum())
    for found in (model.inertia_, -model.score(held(Z)), -model.score(held(X))):
        assert found == pytest.approx(inertia, rel=a_few_roundings(dtype))


@each_dtype
def test_distances_of_every_size_are_accurate(device, held, variant, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    X = blobs(sized(device, 2000, 40), 3, dtype)
    X[::2] *= np.exp2(rng.uniform(limits.minexp + 30, limits.maxexp - 6, (len(X[::2]), 1)))
    X[5], X[7] = 0, -limits.max / 4
    model = with_centres(X[:9])
    expected = np.sqrt(squared_distances(X, X[:9]))
    found = np.asarray(model.transform(held(X)))
    np.testing.assert_allclose(found, expected, rtol=a_few_roundings(dtype))
    assert_exact(X, X[:9], np.asarray(model.predict(held(X))))


@each_dtype
def test_distances_from_the_very_largest_value(dtype):
    """Half-way roundings are the ones at which an exact difference overflows."""
    most = np.finfo(dtype).max
    step = most - np.nextafter(most, dtype(0))
    X = np.r_[blobs(40, 1, dtype), step * np.arange(0.5, 4, dtype=dtype)[:, None]]
    centres = np.array([[most], [0]], dtype)
    expected = np.sqrt(squared_distances(X, centres))
    np.testing.assert_allclose(with_centres(centres).transform(X), expected, a_few_roundings(dtype))


def greedy_seeds(X, clusters, weights, seed):
    """k-means++ in numbers of a far wider range."""
    X, weights = X.astype(np.longdouble), weights.astype(np.longdouble)
    random = np.random.RandomState(seed)
    seeds, closest = [], np.full(len(X), np.inf, np.longdouble)
    for index in range(clusters):
        ends = np.cumsum(weights * closest if index else weights)
        numbers = random.random_sample(2 + int(np.log(clusters)) if index else 1)
        rows = np.searchsorted(ends, numbers * ends[-1], "right")
        tried = np.minimum(closest, ((X - X[rows, None]) ** 2).sum(axis=2))
        best = (tried @ weights).argmin()
        seeds.append(rows[best])
        closest = tried[best]
    return seeds


@each_dtype
@pytest.mark.parametrize("hazard", ["fill", "weights"])
def test_seeding_goes_on_after_the_rows_that_dwarf_the_rest(device, held, dtype, hazard):
    X, limits = blobs(rows_for(device), 3, dtype), np.finfo(dtype)
    weights = np.ones(len(X), dtype)
    if hazard == "fill":
        X[[3, 40, 80]] = fill_rows(dtype)
    else:
        weights[:], weights[50] = limits.tiny, limits.max / 2
    _, rows = kmeans_plusplus(held(X), 6, sample_weight=weights, random_state=1)
    assert rows.tolist() == greedy_seeds(X, 6, weights, 1)


@each_dtype
def test_random_seeding_can_draw_the_lightest_rows(held, dtype):
    X, limits = blobs(12, 2, dtype), np.finfo(dtype)
    weights = np.array([limits.max / 2, 0, *[limits.tiny] * 10], dtype)
    model = KMeans(11, init="random", n_init=1, random_state=0).fit(held(X), sample_weight=weights)
    assert sorted(model.cluster_centers_.tolist()) == sorted(np.delete(X, 1, axis=0).tolist())


@pytest.mark.parametrize(
    ("dtype", "weight_type"),
    [(np.float32, np.float32), (np.float32, np.float64), (np.float64, np.float64)],
)
def test_light_clusters_have_their_means(device, held, dtype, weight_type):
    rng, limits = np.random.default_rng(0), np.finfo(weight_type)
    groups = np.arange(rows_for(device)) % 3
    X = (rng.standard_normal((len(groups), 2)) + 30 * groups[:, None]).astype(dtype)
    sizes = np.array([limits.max / 1e6, 1, limits.tiny], weight_type)
    weights = sizes[groups] * rng.uniform(1, 2, len(X)).astype(weight_type)
    model = KMeans(3, init=X[:3]).fit(held(X), sample_weight=weights)
    assert model.cluster_centers_.dtype == dtype
    np.testing.assert_array_equal(model.labels_, groups)
    assert_means(X, groups, model.cluster_centers_, weights)
    squares = assert_exact(X, model.cluster_centers_, np.asarray(model.labels_))
    assert model.inertia_ == pytest.approx(float(squares @ weights), rel=a_few_roundings(dtype))

    # A heavy row that lies on its centre costs nothing, and the light ones are all that is left.
    Z = np.r_[model.cluster_centers_[:1], X[2::3]]
    score = model.score(held(Z), sample_weight=np.r_[weights[:1], weights[2::3]])
    expected = float(squares[2::3] @ weights[2::3])
    assert -score == pytest.approx(expected, rel=a_few_roundings(dtype), abs=0)


@each_dtype
def test_an_empty_cluster_takes_the_farthest_row_despite_a_fill_value(device, held, dtype):
    X = blobs(rows_for(device), 3, dtype)
    Z = np.r_[X, fill_rows(dtype)[:1]]
    model = KMeans(4, init=np.r_[X[:2], X[:1] + 1000, Z[-1:]], max_iter=1).fit(held(Z))
    farthest = squared_distances(X, X[:2]).min(axis=1).argmax()
    np.testing.assert_array_equal(model.cluster_centers_[2], X[farthest])


def from_the_mean(X, clusters, random_state):
    return random_state.standard_normal((clusters, X.shape[1]))


STARTS = {
    "k-means++": lambda X: {"n_init": 3},
    "random": lambda X: {"init": "random", "n_init": 3},
    "relocation": lambda X: {"init": np.r_[X[:3], X[:1] + 500], "tol": 0},
    "callable": lambda X: {"init": from_the_mean, "n_init": 1},
}


@each_dtype
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("ghosts", ["near", "far", "fill"])
def test_rows_without_weight_change_nothing(device, held, dtype, start, ghosts):
    X, rng = blobs(sized(device, 900, 30), 3, dtype), np.random.default_rng(1)
    size = {"near": 5, "far": 1e3, "fill": np.finfo(dtype).max}[ghosts]
    extra = (size * rng.uniform(-1, 1, (2 * len(X), 3))).astype(dtype)
    Z, own = scatter(X, extra, np.r_[0, rng.integers(len(X), size=len(extra) - 1)])
    options = {"max_iter": sized(device, 12, 3), "random_state": 0, **STARTS[start](X)}
    alone = KMeans(4, **options).fit(X)
    model = KMeans(4, **options).fit(held(Z), sample_weight=own)
    np.testing.assert_array_equal(model.cluster_centers_, alone.cluster_centers_)
    np.testing.assert_array_equal(np.asarray(model.labels_)[own], alone.labels_)
    assert model.n_iter_ == alone.n_iter_
    assert model._tol == pytest.approx(alone._tol, rel=1e-5)
    assert model.inertia_ == pytest.approx(alone.inertia_, rel=a_few_roundings(dtype))
    assert_exact(Z, model.cluster_centers_, np.asarray(model.labels_))


def test_a_row_without_weight_is_never_a_seed_nor_a_cluster(held):
    X, weights = np.float32([[9], [1], [2], [1], [2]]), [0, 1, 1, 1, 1]
    _, rows = kmeans_plusplus(held(X), 4, sample_weight=weights, random_state=0)
    assert rows[2:].tolist() == [1, 1]
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        model = KMeans(3, init=X[:3]).fit(held(X), sample_weight=weights)
    assert set(model.cluster_centers_.ravel()) == {1, 2}


@pytest.mark.float64
@pytest.mark.parametrize("shape", ["heavy tails", "mostly zero", "a few tiny rows", "constant"])
def test_other_skewed_rows_keep_the_tolerance_of_scikit_learn(device, shape):
    X = blobs(sized(device, 2000, 90), 3)
    if shape == "heavy tails":
        X = np.exp(3 * X)
    elif shape == "mostly zero":
        X[np.arange(len(X)) % 50 != 7] = 0
    elif shape == "a few tiny rows":
        X[::5] *= 1e-30
    expected = StockKMeans(2, init=X[6:8], max_iter=1).fit(X[:, :3] * [1, 1, 0])._tol
    X[:, 2] = 1e300 if shape == "constant" else 0
    assert KMeans(2, init=X[6:8], max_iter=1).fit(X)._tol == pytest.approx(expected, rel=1e-9)


def test_ordinary_rows_never_pay_for_the_range(device):
    X = blobs(sized(device, 5000, 100), 5, np.float32)
    with smalt.profile() as report:
        model = KMeans(4, random_state=0, max_iter=3).fit(X, sample_weight=np.exp(X[:, 0]))
        model.transform(X)
    names = " ".join(kernel.name for kernel in report.kernels)
    assert "TrySeeds" in names
    assert not any(word in names for word in ("Unbounded", "MendDistances", "CountRows"))
