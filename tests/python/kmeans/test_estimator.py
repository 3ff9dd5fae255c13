"""Agreement with scikit-learn, and life inside its framework."""

import pickle
import signal
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import smalt.sklearn
from kmeans.support import blobs, sized
from smalt import _core
from smalt._bench import workloads
from smalt.sklearn import KMeans, SphericalKMeans, kmeans_plusplus


def first_rows(X, clusters, random_state):
    return X[random_state.permutation(len(X))[:clusters]]


@pytest.mark.float64
@pytest.mark.parametrize("init", ["k-means++", "random", first_rows])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_seed_gives_the_clustering_of_scikit_learn(on_device, variant, init, weighted):
    for seed in range(sized(on_device, 6, 1)):
        X = blobs(sized(on_device, 300 + 700 * seed, 270), 2 + 5 * seed, seed=seed)
        weights = np.random.default_rng(seed).uniform(0.01, 2, len(X)) if weighted else None
        ours, theirs = (
            kind(3 + 4 * seed, init=init, n_init=2, random_state=np.random.RandomState(seed)).fit(
                X, sample_weight=weights
            )
            for kind in (KMeans, sklearn.cluster.KMeans)
        )
        np.testing.assert_array_equal(ours.labels_, theirs.labels_)
        np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-12)
        assert ours.n_iter_ == theirs.n_iter_
        assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)
        assert ours._tol == pytest.approx(theirs._tol, rel=1e-12)
        assert ours.random_state.random_sample() == theirs.random_state.random_sample()


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("trials", [None, 1, 30])
def test_kmeans_plusplus_picks_the_rows_of_scikit_learn(on_device, variant, dtype, trials):
    X = blobs(sized(on_device, 3000, 280), 21, dtype)
    arguments = {"n_clusters": sized(on_device, 12, 3), "n_local_trials": trials, "random_state": 3}
    centres, indices = kmeans_plusplus(X, **arguments)
    _, expected = sklearn.cluster.kmeans_plusplus(X.astype(np.float64), **arguments)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(centres, X[indices], strict=True)


@pytest.mark.float64
def test_random_seeding_redraws_its_repeats(on_device):
    X = blobs(30, 2)
    ours, theirs = (
        kind(28, init="random", n_init=1, max_iter=1, random_state=0).fit(X)
        for kind in (KMeans, sklearn.cluster.KMeans)
    )
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)


@pytest.mark.quick
@pytest.mark.float64
def test_relocation_takes_the_rows_that_scikit_learn_takes(on_device):
    X = blobs(sized(on_device, 5000, 600), 3)
    init = np.r_[X[:2], 100 + X[:3]]
    ours, theirs = (k(5, init=init, max_iter=3).fit(X) for k in (KMeans, sklearn.cluster.KMeans))
    np.testing.assert_allclose(
        np.sort(ours.cluster_centers_, axis=0), np.sort(theirs.cluster_centers_, axis=0), atol=1e-12
    )


@pytest.mark.float64
def test_weights_that_seeding_cannot_use(on_device):
    X = blobs(20, 2)
    with pytest.raises(ValueError, match="non-negative"):
        KMeans(3).fit(X, sample_weight=np.r_[-1, np.ones(19)])
    with pytest.raises(ValueError, match="only 2 rows have a non-zero weight"):
        KMeans(3, init="random").fit(X, sample_weight=np.r_[np.zeros(18), 1, 1])
    with pytest.raises(ValueError, match="non-zero"):
        KMeans(3).fit(X, sample_weight=np.zeros(20))


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float16, np.longdouble, ">f4", object])
def test_other_types_become_float64(dtype):
    X = abs(blobs(50, 6)).round().astype(dtype)
    ours = KMeans(3, random_state=0).fit(X)
    expected = KMeans(3, random_state=0).fit(X.astype(np.float64).tolist())
    np.testing.assert_array_equal(ours.cluster_centers_, expected.cluster_centers_, strict=True)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["KMeans", "MiniBatchKMeans"])
def test_check_estimator_gives_the_results_of_scikit_learn(name):
    def results(kind):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            checks = check_estimator(kind(2, n_init=2, max_iter=5), on_fail=None)
        return [(check["check_name"], check["status"]) for check in checks]

    assert results(getattr(smalt.sklearn, name)) == results(getattr(sklearn.cluster, name))


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore")
def test_check_estimator_passes_for_the_cosine_metric():
    """As for scikit-learn's KMeans, repeating a row draws other seeds than weighting it does."""
    checks = check_estimator(SphericalKMeans(2, n_init=2, max_iter=5), on_fail=None)
    failed = [check["check_name"] for check in checks if check["status"] == "failed"]
    assert failed == ["check_sample_weight_equivalence_on_dense_data"]
    assert len(checks) > 50


@pytest.mark.quick
def test_pipelines_searches_and_pandas_output():
    frame = pd.DataFrame(blobs(90, 2), columns=["a", "b"], index=range(5, 95))
    assert clone(KMeans(3, tol=0.5)).get_params() == sklearn.cluster.KMeans(3, tol=0.5).get_params()
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [1, 3]}, cv=2).fit(frame)
    best = search.best_estimator_.set_output(transform="pandas")
    for output in (best.fit_transform(frame), best.transform(frame)):
        assert list(output.columns) == ["kmeans0", "kmeans1", "kmeans2"]
        assert output.index.equals(frame.index)
    with pytest.raises(ValueError, match="feature names"):
        best[-1].predict(frame[["b", "a"]])


@pytest.mark.float64
def test_a_pickle_holds_no_device(on_device):
    X = blobs(60, 3)
    model = KMeans(3, random_state=0).fit(X)
    stored = pickle.dumps(model)
    assert b"smalt._core" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).predict(X), model.labels_)


@pytest.mark.quick
def test_pickle_format_1_still_loads():
    model = pickle.loads((Path(__file__).parent / "format1.pickle").read_bytes())
    assert type(model) is KMeans
    assert model.predict([[0, 0], [12, 12]]).tolist() == [0, 1]
    assert model.inertia_ == 8
    with pytest.raises(ValueError, match="format 2; upgrade Smalt"):
        KMeans().__setstate__({"_smalt_format": 2})


def test_a_failed_fit_loses_nothing():
    X = blobs(40, 3)
    fitted, fresh = KMeans(2, random_state=0).fit(X), KMeans(2)
    for model in (fitted, fresh):
        with pytest.raises(ValueError, match="NaN"):
            model.fit(np.full((9, 5), np.nan))
    np.testing.assert_array_equal(fitted.predict(X), fitted.labels_)
    with pytest.raises(NotFittedError):
        fresh.predict(X)


def test_a_small_fit_does_not_even_look_for_a_gpu(monkeypatch):
    asked, find_device = [], _core.find_device
    monkeypatch.delenv("SMALT_DEVICE", raising=False)
    monkeypatch.setattr(_core, "find_device", lambda *a: asked.append(a[0]) or find_device("cpu"))
    KMeans(8).fit(blobs(1000, 4))
    KMeans(500, init="random", n_init=1, max_iter=1).fit(blobs(30_000, 70))
    assert asked == ["cpu", "auto"]


@pytest.mark.float64
def test_ctrl_c_stops_a_fit_while_other_threads_run(on_device):
    """The fit would never end, and the thread that interrupts it needs the GIL."""
    model = KMeans(5, n_init=10**9, tol=0)
    X = blobs(sized(on_device, 20_000, 100), 4)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(X)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not hasattr(model, "cluster_centers_")


def test_the_small_fit_benchmark_checks_its_answer(monkeypatch):
    small_fit, cpu = workloads()["small-fit"], _core.find_device("cpu")
    assert [result.workload for result in small_fit(cpu, False)] == ["small-fit"]
    monkeypatch.setattr(KMeans, "fit_predict", lambda self, X: np.zeros(len(X)))
    with pytest.raises(RuntimeError, match="labels differ"):
        list(small_fit(cpu, False))
