"""MiniBatchKMeans follows scikit-learn's, draw for draw."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster

import smalt
from kmeans.support import assert_exact, assert_means, blobs, least_budget, sized, within
from smalt.sklearn import MiniBatchKMeans, patch, unpatch

Stock = sklearn.cluster.MiniBatchKMeans


def with_outliers(X):
    """They win centres that stay light, so those are reassigned again and again."""
    X[::40] *= 6
    return X


def pair(*arguments, **options):
    return [
        kind(*arguments, random_state=np.random.RandomState(3), **options)
        for kind in (MiniBatchKMeans, Stock)
    ]


def assert_agree(ours, stock):
    assert ours.n_steps_ == stock.n_steps_
    assert ours._n_since_last_reassign == stock._n_since_last_reassign
    np.testing.assert_allclose(ours.cluster_centers_, stock.cluster_centers_, rtol=0, atol=1e-11)
    np.testing.assert_allclose(ours._counts, stock._counts, rtol=1e-13)
    np.testing.assert_array_equal(getattr(ours, "labels_", 0), getattr(stock, "labels_", 0))
    assert ours.inertia_ == pytest.approx(stock.inertia_, rel=1e-12)
    assert ours.random_state.random_sample() == stock.random_state.random_sample()


def first_and_random(X, clusters, random_state):
    return X[:clusters] + random_state.standard_normal(X.shape[1])


CASES = {
    "defaults": {},
    "random starts": {"init": "random", "batch_size": 50},
    "a function": {"init": first_and_random, "batch_size": 30},
    "given centres": {"init": blobs(6, 3, seed=5), "batch_size": 30},
    "reassignments": {"batch_size": 20, "reassignment_ratio": 0.4},
    "more clusters than half a batch": {
        "n_clusters": 40,
        "batch_size": 9,
        "max_no_improvement": 4,
        "compute_labels": False,
    },
    "one row": {"batch_size": 1, "max_no_improvement": 3},
    "a tolerance": {"batch_size": 40, "tol": 1e-2, "max_no_improvement": None},
    "every epoch": {"batch_size": 64, "max_iter": 3, "max_no_improvement": None},
    "no labels": {"batch_size": 40, "compute_labels": False, "init_size": 25, "n_init": 2},
}


@pytest.mark.float64
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_fit_is_scikit_learns(on_device, case, weighted):
    # Among few rows, one would soon be made a centre twice, and scikit-learn breaks ties by noise.
    X = with_outliers(blobs(9000 if "clusters" in case else sized(on_device, 2000, 120), 3))
    weights = np.random.default_rng(0).random(len(X)) if weighted else None
    ours, stock = pair(**{"n_clusters": 6, "max_iter": sized(on_device, 100, 3), **CASES[case]})
    assert_agree(ours.fit(X, sample_weight=weights), stock.fit(X, sample_weight=weights))
    assert ours.n_iter_ == stock.n_iter_


@pytest.mark.float64
@pytest.mark.parametrize(("columns", "clusters"), [(17, 4), (140, 300), (600, 9)])
def test_wide_rows_and_many_clusters(on_device, columns, clusters):
    X = with_outliers(blobs(sized(on_device, 1500, 24), columns))
    ours, stock = pair(
        sized(on_device, clusters, 3),
        init=first_and_random,
        n_init=1,
        max_iter=4,
        reassignment_ratio=0,
    )
    assert_agree(ours.fit(X), stock.fit(X))


@pytest.mark.float64
@pytest.mark.parametrize("after_a_fit", [False, True])
def test_a_stream_is_scikit_learns(on_device, after_a_fit):
    X = with_outliers(blobs(400, 5))
    ours, stock = pair(7, batch_size=10, max_iter=1, reassignment_ratio=0.3)
    for model in (ours, stock):
        if after_a_fit:
            model.fit(X[:50])
        for step, batch in enumerate(np.split(X, [60, 61, 70, 150, 200, 300])):
            weights = 1 + np.arange(len(batch)) % 3 if step % 2 else None
            model.partial_fit(batch, sample_weight=weights)
    assert_agree(ours, stock)


@pytest.mark.quick
def test_float32_stays_accurate_far_from_the_origin(on_device):
    X = blobs(sized(on_device, 50_000, 600), 4, np.float32, centres=2) + 10_000
    model = MiniBatchKMeans(2, init=[[-1e30] * 4, [1e35] * 4], reassignment_ratio=0)
    with smalt.profile() as report:
        model.partial_fit(X)
    assert any("AbsorbBatch" in kernel.name for kernel in report.kernels)
    assert_means(X, np.zeros(len(X), int), model.cluster_centers_)
    model = MiniBatchKMeans(3, batch_size=100, max_iter=1, random_state=0).fit(X)
    squares = assert_exact(X, model.cluster_centers_, model.labels_)
    assert model.inertia_ == pytest.approx(squares.sum(), rel=1e-6)


def test_a_long_stream_does_not_drift():
    """Beyond 2^24 rows a float32 count stands still, and sums that ignore that grow for ever."""
    model = MiniBatchKMeans(1).partial_fit(np.float32([[3]]))
    model._counts[:] = 2**24
    for _ in range(20):
        model.partial_fit(np.float32([[3]]))
    assert model.cluster_centers_.item() == 3


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_scale_of_the_rows_changes_nothing(on_device, scale):
    X = blobs(100, 3, np.float32)
    model = MiniBatchKMeans(3, batch_size=20, max_iter=5, max_no_improvement=3, random_state=0)
    plain, scaled = (MiniBatchKMeans(**model.get_params()).fit(X * s) for s in (1, scale))
    assert scaled.n_steps_ == plain.n_steps_
    np.testing.assert_array_equal(scaled.cluster_centers_, plain.cluster_centers_ * scale)


def test_a_fill_value_does_not_blind_the_test_of_convergence(on_device):
    X = blobs(200, 2, np.float32)
    init = np.r_[X[:3], [[3e38, 3e38]]]
    steps = []
    for fill in (1e4, 3e38):
        X[-1] = init[-1] = fill
        model = MiniBatchKMeans(4, init=init, batch_size=20, random_state=1, reassignment_ratio=0)
        steps.append(model.set_params(max_no_improvement=4).fit(X).n_steps_)
    assert steps[0] == steps[1] > 6


def test_streamed_rows_give_the_same_fit(on_device):
    X = blobs(sized(on_device, 40_000, 1500), 4, np.float32)
    weights = np.random.default_rng(0).random(len(X), np.float32)
    options = {"n_clusters": 4, "batch_size": 32, "max_iter": 1, "max_no_improvement": 2}
    whole, streamed = (MiniBatchKMeans(random_state=0, **options) for _ in range(2))
    whole.fit(X, sample_weight=weights)
    budget = 2 * least_budget(lambda: streamed.fit(X, sample_weight=weights))
    with within(budget, on_device):
        streamed.fit(X, sample_weight=weights)
    np.testing.assert_array_equal(streamed.cluster_centers_, whole.cluster_centers_)
    np.testing.assert_array_equal(streamed.labels_, whole.labels_)
    whole.partial_fit(X, sample_weight=weights)
    with within(budget, on_device):
        streamed.partial_fit(X, sample_weight=weights)
    np.testing.assert_allclose(streamed.cluster_centers_, whole.cluster_centers_, atol=1e-5)
    assert_exact(X, streamed.cluster_centers_, streamed.labels_)


def test_verbose_lines_are_scikit_learns(capsys):
    X = with_outliers(blobs(300, 3))
    printed = []
    for model in pair(5, batch_size=20, n_init=2, reassignment_ratio=0.4, verbose=1):
        model.fit(X)
        printed.append(re.sub(r"\d+\.\d+", lambda x: f"{float(x[0]):.8g}", capsys.readouterr().out))
    assert printed[0] == printed[1]
    assert "Reassigning" in printed[0]


def test_patched_code_shares_its_state_with_scikit_learns():
    X = blobs(300, 3)
    mixed, stock = (Stock(4, random_state=np.random.RandomState(0)) for _ in range(2))
    for step, batch in enumerate(np.split(X, 6)):
        stock.partial_fit(batch)
        patch()
        try:
            with smalt.profile() as report:
                mixed.partial_fit(scipy.sparse.csr_array(batch) if step % 2 else batch)
        finally:
            unpatch()
        assert bool(report.kernels) == (step % 2 == 0)
    assert_agree(mixed, stock)


def test_what_only_scikit_learn_can_do_goes_there(monkeypatch):
    monkeypatch.delenv("SMALT_STRICT", raising=False)
    X = blobs(100, 3)
    hook = {"_mini_batch_convergence": lambda *_: True}
    assert type("Own", (MiniBatchKMeans,), hook)(3).fit(X).n_steps_ == 1
    ours, stock = (
        kind(3, random_state=np.random.RandomState(np.random.PCG64(0))).fit(X)
        for kind in (MiniBatchKMeans, Stock)
    )
    assert_agree(ours, stock)


def test_a_bad_batch_loses_nothing(on_device):
    X = blobs(40, 3, np.float32)
    model = MiniBatchKMeans(3, random_state=0).partial_fit(X)
    before = pickle.dumps(model)
    spoilt = np.where(np.arange(3) == 2, np.nan, X)
    for call, batch, weights, message in [
        (model.partial_fit, spoilt, None, "NaN.*column 2"),
        (model.partial_fit, X[:, :2], None, "X has 2 features"),
        (model.fit, X, np.zeros(40), "non-zero"),
        (model.fit, X[:2], None, "n_samples=2 should be >= n_clusters=3"),
        (model.fit, X, -np.ones(40), "sample_weight (is -1 in row 0|has negative values)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(batch, sample_weight=weights)
        assert pickle.dumps(model) == before
    with pytest.raises(ValueError, match=r"3 weights and 9 values.*4 clusters"):
        model.set_params(n_clusters=4).partial_fit(X)
    with pytest.raises(ValueError, match="reassignment_ratio is 2"):
        MiniBatchKMeans(3, reassignment_ratio=2).fit(X)


@pytest.mark.quick
def test_pickles_of_format_1_still_load_and_go_on():
    fitted, midway = pickle.loads((Path(__file__).parent / "minibatch1.pickle").read_bytes())
    assert type(fitted) is type(midway) is MiniBatchKMeans
    assert fitted.predict([[0, 0], [12, 12]]).tolist() == [0, 1]
    first, second = [[0.0, 0], [0, 2], [10, 10], [10, 12]], [[1.0, 1]] * 20 + [[2.0, 3]] * 9
    stock = Stock(**midway.get_params()).partial_fit(first)
    for _ in range(5):
        stock.partial_fit(second)
        midway.partial_fit(second)
    assert midway.n_steps_ == 6
    assert midway.cluster_centers_.max() < 4  # One was reassigned, by the stored generator.
    np.testing.assert_allclose(midway.cluster_centers_, stock.cluster_centers_)
    assert midway._random_state.random_sample() == stock._random_state.random_sample()
