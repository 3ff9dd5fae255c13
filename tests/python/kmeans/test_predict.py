"""`predict`, `transform` and `score` keep the centres prepared, and notice when they change."""

import gc
import pickle

import numpy as np
import pytest

import smalt
from kmeans.support import (
    a_few_roundings,
    assert_exact,
    blobs,
    rows_to_assign,
    squared_distances,
    with_centres,
)
from smalt.sklearn import SphericalKMeans, _predict

pytestmark = pytest.mark.usefixtures("on_device")

X = blobs(9, 3, np.float32)


def prepares(call):
    """A preparation begins by sampling the centres."""
    with smalt.profile() as profile:
        call()
    return any("GatherRows" in kernel.name for kernel in profile.kernels)


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_centres_are_prepared_once(order):
    model = with_centres(np.asarray(blobs(5, 3, np.float32, seed=1), order=order))
    assert prepares(lambda: model.predict(X))
    assert not prepares(lambda: (model.predict(X), model.score(X)))


@pytest.mark.parametrize("change", ["written", "one bit", "replaced", "fewer", "list"])
def test_changed_centres_are_noticed(change):
    centres = np.vstack([X[:4], X[:1]])
    centres[0, 0] = np.nextafter(centres[0, 0], np.float32(9))
    model = with_centres(centres)
    assert model.predict(X[:1]).tolist() == [4]
    if change == "written":
        centres[:] = centres[::-1].copy()
    elif change == "one bit":
        centres[0, 0] = X[0, 0]
    else:
        others = {"replaced": X[:5].copy(), "fewer": centres[:3], "list": X[:5].tolist()}
        model.cluster_centers_ = others[change]
    assert model.predict(X[:1]).tolist() == [0]


def test_centres_that_stop_being_finite_go_to_scikit_learn():
    model = with_centres(X[:3].copy())
    model.predict(X)
    model.cluster_centers_[0] = np.inf
    with smalt.settings.override(strict=True), pytest.raises(RuntimeError, match="not finite"):
        model.predict(X)


def test_estimators_of_two_metrics_can_share_their_centres():
    plain, spherical = with_centres(np.float32([[1, 0], [9, 9]])), SphericalKMeans(2)
    spherical.cluster_centers_, spherical.n_features_in_ = plain.cluster_centers_, 2
    row = np.float32([[1, 1]])
    assert [model.predict(row).item() for model in (plain, spherical, plain)] == [0, 1, 0]


def test_a_preparation_is_not_pickled_and_goes_with_its_centres():
    model = with_centres(X[:3].copy())
    before = pickle.dumps(model)
    model.predict(X)
    assert pickle.dumps(model) == before
    key = id(model.cluster_centers_)
    assert key in _predict._prepared
    del model
    gc.collect()
    assert key not in _predict._prepared


def test_the_quick_check_of_rows_lets_nothing_through():
    model = with_centres(X[:3].copy())
    model.predict(X)
    bad = X.copy()
    bad[4, 1] = np.nan
    for method in (model.predict, model.transform, model.score):
        for rows, message in [
            (X[:, :2], "X has 2 features"),
            (X[0], "Expected 2D array"),
            (X[:0], "0 sample"),
            (bad, "NaN.*column 1"),
        ]:
            with pytest.raises(ValueError, match=message):
                method(rows)
    model.feature_names_in_ = np.array(["a", "b", "c"], object)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 6])
def test_many_rows_with_a_few_short_centres(device, dtype, count):
    """Most rows lie halfway between two centres."""
    rng = np.random.default_rng(0)
    data = rng.integers(4, size=(rows_to_assign(device, count, 2) + 70, 2)).astype(dtype)
    centres = 2 * rng.integers(2, size=(count, 2)).astype(dtype)
    model = with_centres(centres)
    with smalt.profile() as profile:
        labels = model.predict(data)
    assert np.array_equal(labels, squared_distances(data, centres).argmin(axis=1))
    is_direct = device == "cpu" and not smalt.settings.portable
    assert any("LabelDirectly" in kernel.name for kernel in profile.kernels) == is_direct
    data[-1, 1] = -np.inf
    with pytest.raises(ValueError, match="infinity"):
        model.predict(data)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "count", "columns"), [(1, 37, 70), (55, 3, 2), (13, 16, 33)])
def test_a_few_rows_get_exact_answers(variant, dtype, rows, count, columns):
    points = blobs(rows + count, columns, dtype)
    data, centres = points[:rows], points[rows - 1 : -1]
    model, weights = with_centres(centres), np.arange(1, rows + 1, dtype=dtype)
    squares = assert_exact(data, centres, model.predict(data))
    tolerance = a_few_roundings(dtype)
    np.testing.assert_allclose(
        model.transform(data), np.sqrt(squared_distances(data, centres)), rtol=tolerance
    )
    assert model.score(data, sample_weight=weights) == pytest.approx(
        float(-squares @ weights), rel=tolerance
    )
