"""The cosine metric: exact k-means on the rows scaled to unit length."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import smalt
from kmeans.support import (
    a_few_roundings,
    assert_exact,
    assert_same_fit,
    blobs,
    least_budget,
    sized,
    squared_distances,
    within,
)
from smalt.sklearn import SphericalKMeans

DTYPES = [np.float32, pytest.param(np.float64, marks=pytest.mark.float64)]


def unit(X):
    """In wider arithmetic, and then rounded. Rows of zeros stay."""
    wide = X.astype(np.longdouble)
    lengths = np.sqrt((wide**2).sum(axis=1, keepdims=True))
    return (wide / np.where(lengths > 0, lengths, 1)).astype(X.dtype)


def with_zero_rows(X):
    X[::7] = 0
    return X


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    columns=st.sampled_from([1, 2, 5, 17, 140]),
    clusters=st.sampled_from([1, 3, 20]),
    offset=st.sampled_from([0, 5, 1000]),
    spread=st.floats(0, 1),
    seed=st.integers(0, 1 << 30),
)
def test_labels_are_exact_on_unit_rows(on_device, dtype, columns, clusters, offset, spread, seed):
    rng = np.random.default_rng(seed)
    X = blobs(sized(on_device, 400, 30), columns, seed=seed) + offset
    reach = int(spread * (np.finfo(dtype).maxexp - 12))
    X = with_zero_rows(np.ldexp(X, rng.integers(-reach, reach + 1, (len(X), 1))).astype(dtype))
    model = SphericalKMeans(clusters, max_iter=3, random_state=seed).fit(X)
    centres, has_direction = model.cluster_centers_, X.any(axis=1)
    squares = assert_exact(unit(X)[has_direction], centres, model.labels_[has_direction])
    assert not model.labels_[~has_direction].any()
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    np.testing.assert_allclose(np.linalg.norm(centres, axis=1), 1, rtol=a_few_roundings(dtype))
    # A row whose length is a power of two to within rounding may differ from ours in its last bit.
    slack = a_few_roundings(dtype) * np.sqrt(squares).sum() + len(X) * np.finfo(dtype).eps ** 2
    assert abs(model.inertia_ - squares.sum()) <= 4 * slack


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fit_is_lloyds_on_the_sphere(on_device, dtype):
    X = with_zero_rows(blobs(sized(on_device, 600, 60), 19, dtype))
    weights = np.random.default_rng(1).random(len(X)).astype(dtype)
    init = 3 * X[1:6]
    with smalt.profile() as report:
        model = SphericalKMeans(5, init=init, tol=0).fit(X, sample_weight=weights)
    assert any("ProjectCentres" in kernel.name for kernel in report.kernels)
    rows, centres = unit(X.astype(np.float64)), unit(init.astype(np.float64))
    for _ in range(model.n_iter_):
        members = (rows @ centres.T).argmax(axis=1) == np.arange(5)[:, None]
        centres = unit((members * weights) @ rows)
    close = {"rtol": 0, "atol": a_few_roundings(dtype)}
    np.testing.assert_allclose(model.cluster_centers_, centres, **close)
    squares = squared_distances(rows, centres)
    np.testing.assert_allclose(model.transform(X), np.sqrt(squares), **close)
    inertia = (weights * X.any(axis=1) * squares.min(axis=1)).sum()
    assert model.inertia_ == pytest.approx(float(inertia), rel=a_few_roundings(dtype))
    assert model.score(X, sample_weight=weights) == pytest.approx(-model.inertia_, rel=1e-6)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_rows_of_zeros_and_lengths_change_nothing(on_device, init):
    X = with_zero_rows(blobs(sized(on_device, 500, 50), 6, np.float32))
    kept = X.any(axis=1)
    model = SphericalKMeans(4, init=init, n_init=2, random_state=0).fit(X)
    powers = np.random.default_rng(0).integers(-60, 60, (kept.sum(), 1))
    other = SphericalKMeans(**model.get_params()).fit(np.ldexp(X[kept], powers))
    model.labels_ = model.labels_[kept]
    assert_same_fit(model, other)


def test_rows_that_cancel_leave_their_centre(on_device):
    X = np.float32([[1, 0], [-2, 0]])
    model = SphericalKMeans(1, init=[[0, 5]]).fit(X)
    assert model.cluster_centers_.tolist() == [[0, 1]]
    assert model.inertia_ == 4


def test_assigned_centres_count_by_direction(on_device):
    model = SphericalKMeans(2).fit(np.eye(2, dtype=np.float32))
    model.cluster_centers_ = np.float32([[100, 0], [0, 0.5]])
    assert model.predict(np.float32([[2, 1], [1, 2], [0, 0]])).tolist() == [0, 1, 0]


@pytest.mark.parametrize("init", ["k-means++", "with empty clusters"])
def test_streamed_rows_give_the_same_fit_within_the_budget(on_device, init):
    X = with_zero_rows(blobs(sized(on_device, 30_000, 2000), 5, np.float32) + 3)
    init = init if init == "k-means++" else np.r_[X[1:3], -X[1:3]]
    model = SphericalKMeans(4, init=init, max_iter=3, random_state=0)
    expected = SphericalKMeans(**model.get_params()).fit(X)
    budget = least_budget(lambda: model.fit(X)) * sized(on_device, 8, 2)
    with within(budget, on_device), smalt.profile() as report:
        model.fit(X)
        np.testing.assert_array_equal(model.predict(X), model.labels_)
    assert next(kernel for kernel in report.kernels if "ScaleRows" in kernel.name).launches > 3
    if isinstance(init, str):  # Small chunks round the seeding's sums otherwise.
        assert_exact(unit(X)[X.any(axis=1)], model.cluster_centers_, model.labels_[X.any(axis=1)])
    else:
        assert_same_fit(model, expected)


def test_dask_rows_give_the_same_fit():
    array = pytest.importorskip("dask.array")
    X = with_zero_rows(blobs(300, 4))
    X[100:200] = 0
    rows = array.from_array(X, chunks=(100, -1))
    expected = SphericalKMeans(3, max_iter=4, random_state=0).fit(X)
    model = SphericalKMeans(3, max_iter=4, random_state=0).fit(rows)
    assert_same_fit(model, expected)
    np.testing.assert_array_equal(model.transform(rows).compute(), expected.transform(X))
    assert model.score(rows) == pytest.approx(-expected.inertia_, rel=1e-14)


def test_bad_input_is_named(on_device):
    X = blobs(20, 3, np.float32)
    with pytest.raises(ValueError, match="centre 1 is all zeros"):
        SphericalKMeans(2, init=[[1, 0, 0], [0, 0, 0]]).fit(X)
    with pytest.raises(ValueError, match="every row of X is all zeros"):
        SphericalKMeans(2).fit(0 * X)
    model = SphericalKMeans(2).fit(X)
    for value, word in ((np.nan, "NaN"), (np.inf, "infinity")):
        X[5] = 0, value, 0
        for call in (model.fit, model.predict):
            with pytest.raises(ValueError, match=f"{word}.*column 1"):
                call(X)
    for call in (model.fit, model.predict, model.transform, model.score):
        with pytest.raises(TypeError, match="does not take sparse data"):
            call(scipy.sparse.csr_array(X))


@pytest.mark.quick
def test_pickle_format_1_still_loads():
    model = pickle.loads((Path(__file__).parent / "spherical1.pickle").read_bytes())
    assert type(model) is SphericalKMeans
    assert model.predict([[100, 1], [0.1, 0.2]]).tolist() == [0, 1]
