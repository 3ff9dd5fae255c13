"""Inputs that scikit-learn or another library has got wrong."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

from kmeans.support import a_few_roundings, assert_exact, assert_means, blobs, sized, with_centres
from smalt import _core
from smalt.sklearn import KMeans

pytestmark = pytest.mark.usefixtures("on_device")


def column(*values, dtype=np.float64):
    return np.array(values, dtype)[:, None]


@pytest.mark.float64
def test_weights_are_not_normalised():
    X = np.repeat(column(0, 1, 2, 10, 11, 12), 2, axis=1)
    model = KMeans(2, init=[[1, 1], [11, 11]]).fit(X, sample_weight=[1, 1, 1, 2, 2, 2])
    assert model.inertia_ == 12
    np.testing.assert_allclose(model.transform([[0, 0]]), [[1.41421, 15.55635]], atol=1e-5)


def test_too_few_rows():
    with pytest.raises(ValueError, match="n_samples=2 should be >= n_clusters=8"):
        KMeans().fit([[0.0], [1.0]])


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("position", [0, 0.37, 1])
def test_one_bad_value_among_many(device, bad, word, position):
    X = np.ones((sized(device, 1_000_000, 1500), 3), np.float32)
    X[round(position * (len(X) - 1)), 2] = bad
    model = with_centres(np.eye(3, dtype=np.float32))
    for call in (KMeans().fit, model.predict, model.transform, model.score):
        with pytest.raises(ValueError, match=f"Input X contains {word}.*column 2"):
            call(X)


def test_inertia_of_tight_clusters():
    X = column(-1.0001, -0.9999, 0.9999, 1.0001, dtype=np.float32)
    assert KMeans(2, random_state=0).fit(X).inertia_ == pytest.approx(4.0013e-8, rel=1e-4, abs=0)


@pytest.mark.float64
def test_two_empty_clusters_take_the_farthest_rows():
    model = KMeans(5, init=column(1, 3, 5, 7, 9)).fit(column(0, 0.5, 2, 3, 9, 10))
    assert model.cluster_centers_.ravel().tolist() == [0.25, 3, 10, 2, 9]
    assert (model.inertia_, model.n_iter_) == (0.125, 2)


@pytest.mark.float64
def test_labels_are_fresh_after_a_last_relocation():
    X = column(1, 2, 4, 4)
    model = KMeans(3, init=column(1, 5, 6), tol=0).fit(X)
    assert model.labels_.tolist() == model.predict(X).tolist() == [0, 2, 1, 1]
    assert model.inertia_ == 0


@pytest.mark.float64
def test_a_weightless_cluster_copies_a_mean_and_not_a_sum():
    with pytest.warns(ConvergenceWarning):
        model = KMeans(3, init=column(0, 0, 10), max_iter=1).fit(column(0, 10, 10, 10))
    assert model.cluster_centers_.ravel().tolist() == [0, 10, 10]


def test_predict_agrees_with_fit_far_from_the_origin(device):
    X = np.random.default_rng(0).standard_normal((sized(device, 1000, 200), 2), np.float32) + 1e4
    model = KMeans(5, random_state=0).fit(X)
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    assert_exact(X, model.cluster_centers_, model.labels_)


def test_inertia_of_a_long_column(device):
    X = np.random.default_rng(0).standard_normal((sized(device, 20_000_000, 2000), 1), np.float32)
    expected = X.var(dtype=np.float64) * len(X)
    assert KMeans(1, random_state=0).fit(X).inertia_ == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("scale", [2.0**66, 2.0**-90])
def test_squares_beyond_the_range_of_float32(scale):
    X = blobs(200, 3, np.float32)
    plain, scaled = (KMeans(4, random_state=0).fit(X * np.float32(s)) for s in (1, scale))
    np.testing.assert_array_equal(scaled.labels_, plain.labels_)
    assert (scaled.inertia_, scaled.n_iter_) == (plain.inertia_ * scale**2, plain.n_iter_)


@pytest.mark.float64
def test_a_callable_init_may_return_a_view():
    X = blobs(100, 3)
    by_view = KMeans(4, init=lambda rows, k, random_state: rows[:k], n_init=2).fit(X)
    assert by_view.inertia_ == pytest.approx(KMeans(4, init=X[:4]).fit(X).inertia_, rel=1e-12)


def test_many_clusters_twice_give_the_same_bits(device):
    rows, clusters = sized(device, (131_072, 4096), (150, 20))
    if device.startswith("sycl") and _core.find_device(device).kind == "cpu":
        rows, clusters = 4096, 2100  # It seeds slowly. These still outnumber a shortlist's names.
    X = np.random.default_rng(0).random((rows, 8), np.float32)
    first, second = (KMeans(clusters, max_iter=3, random_state=5).fit(X) for _ in range(2))
    np.testing.assert_array_equal(first.cluster_centers_, second.cluster_centers_)
    np.testing.assert_array_equal(first.labels_, second.labels_)
    assert first.inertia_ == second.inertia_


@pytest.mark.float64
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_fewer_distinct_rows_than_clusters(init):
    X = blobs(9, 2)[np.arange(17) % 9]
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(9\).*n_clusters \(10\)"):
        model = KMeans(10, init=init, n_init=1, random_state=0).fit(X)
    assert model.inertia_ == 0


def memory_mapped(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


LAYOUTS = {
    "transposed": lambda X, _: np.asfortranarray(X),
    "sliced": lambda X, _: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "padded with NaN": lambda X, _: np.pad(X, ((0, 0), (1, 9)), constant_values=np.nan)[:, 1:-9],
    "reversed": lambda X, _: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda X, _: np.broadcast_to(X, X.shape),
    "memory-mapped": memory_mapped,
    "data frame": lambda X, _: pd.DataFrame(X),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_equals_a_plain_copy(tmp_path, layout):
    X = blobs(130, 19, np.float32)
    other = LAYOUTS[layout](X.copy(), tmp_path)
    for init in ("k-means++", pd.DataFrame(X[:3])):
        model = KMeans(3, init=init, max_iter=3, copy_x=False, random_state=0)
        expected = model.fit(X).cluster_centers_
        np.testing.assert_array_equal(model.fit(other).cluster_centers_, expected)
    np.testing.assert_array_equal(model.transform(other), model.transform(X))
    np.testing.assert_array_equal(model.predict(other), model.labels_)
    assert model.score(other) == pytest.approx(-model.inertia_, rel=a_few_roundings(np.float32))
    np.testing.assert_array_equal(other, X)


@pytest.mark.parametrize(("fit", "use"), [(np.float64, np.float32), (np.float32, np.float64)])
def test_fit_and_predict_in_different_types(fit, use):
    model = KMeans(4, random_state=0).fit(blobs(100, 10, fit))
    X = blobs(100, 10, use, seed=1)
    wide = model.cluster_centers_.astype(np.float64)
    squares = assert_exact(X.astype(np.float64), wide, model.predict(X))
    assert model.score(X) == pytest.approx(-float(squares.sum()), rel=1e-14)
    assert model.transform(X).dtype == np.float64


@pytest.mark.parametrize("columns", [2, 33])
def test_padding_never_wins(variant, columns):
    X = blobs(70, columns, np.float32)
    for distance in (30, 1e5, 1e30):
        centres = X[:3] + np.float32(distance) * np.float32([[1], [-1.5], [2]])
        assert_exact(X, centres, with_centres(centres).predict(X))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("hazard", ["columns", "outlier", "weights"])
def test_extreme_shapes_and_ranges(device, dtype, hazard):
    rows, columns = sized(device, (200, 20_000), (12, 600)) if hazard == "columns" else (300, 12)
    X = blobs(rows, columns, dtype)
    weights = np.ones(rows, dtype)
    if hazard == "outlier":
        X[0, 1] = 1e12
    if hazard == "weights":
        weights = np.logspace(-8, 8, rows).astype(dtype)
    model = KMeans(4, init=X[:4], tol=0).fit(X, sample_weight=weights)
    squares = assert_exact(X, model.cluster_centers_, model.labels_)
    assert_means(X, model.labels_, model.cluster_centers_, weights)
    assert model.inertia_ == pytest.approx(float(squares @ weights), rel=a_few_roundings(dtype))


def fit_within_memory_budget(device, X, clusters):
    """X's own copy, one in fp16, ten words a row, and a multiple of the centres."""
    found = _core.find_device(device)
    _core.reset_peak_memory(found)
    before = _core.memory_stats(found).in_use
    model = KMeans(clusters, init=X[:clusters], max_iter=2).fit(X)
    rows, columns = X.shape
    budget = 40 * rows + 48 * clusters * (columns + 16) + (10 << 20)
    if device != "cpu":
        budget += X.nbytes + 2 * rows * (columns + 17)
    assert _core.memory_stats(found).peak_in_use - before <= budget
    return model


def test_no_matrix_of_rows_by_clusters_is_stored(device):
    rows, clusters = sized(device, (200_000, 1000), (100, 10))
    fit_within_memory_budget(device, blobs(rows, 20, np.float32), clusters)


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(12_500_000, 256, 16), (2_000_000, 16, 4096)], ids=str)
def test_offsets_beyond_32_bits(device, shape):
    if device == "emu":
        pytest.skip("the emulator would take days")
    rows, columns, clusters = shape
    X = np.empty((rows, columns), np.float32)
    block = blobs(100_000, columns, np.float32, centres=clusters)
    for first in range(0, rows, len(block)):
        np.add(block, np.float32(first / rows), out=X[first : first + len(block)])
    model = fit_within_memory_budget(device, X, clusters)
    sample = np.r_[0 : rows : rows // 500, rows - 500 : rows]
    assert_exact(X[sample], model.cluster_centers_, model.labels_[sample])


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("clusters", [1, 3, 100])
def test_predict_finds_one_bad_value_in_any_row(device, clusters, dtype, bad, word):
    X = blobs(sized(device, 500, 100), 13, dtype)
    model = with_centres(X[:clusters].copy())
    for row, column in ((0, 0), (47, 5), (-1, 12)):
        spoiled = X.copy()
        spoiled[row, column] = bad
        with pytest.raises(ValueError, match=f"{word}.*column {column}"):
            model.predict(spoiled)
