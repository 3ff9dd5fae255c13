"""Programs that need scikit-learn's own code still work under the patch."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.cluster
from sklearn.cluster import _kmeans
from sklearn.metrics.pairwise import manhattan_distances

import smalt
from kmeans.support import blobs
from smalt.sklearn import KMeans, _stock, patch, unpatch

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("SMALT_STRICT", raising=False)
    _stock._log_once.cache_clear()
    yield
    unpatch()


def assert_patch_changes_nothing(kind, X):
    def results():
        model = kind(3, random_state=0)
        return model.fit_transform(X), model.predict(X), model.transform(X), model.score(X)

    expected = results()
    patch()
    for found, wanted in zip(results(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-7)


def test_a_sparse_frame():
    frame = pd.DataFrame(blobs(60, 3).clip(0), columns=["a", "sparse", "c"])
    assert_patch_changes_nothing(sklearn.cluster.KMeans, frame.astype(pd.SparseDtype(float, 0)))


def stop_early(self, X):
    sklearn.cluster.KMeans._check_params_vs_input(self, X)
    self.max_iter = 1 if X.any() and X.shape[1] > 1 else 300


HOOKS = {
    "_init_centroids": lambda self, X, *args, **kwargs: X[-3:].copy(),
    "_check_test_data": lambda self, X: 2 * X,
    "_transform": lambda self, X: manhattan_distances(X, self.cluster_centers_),
    "_check_params_vs_input": stop_early,
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("place", ["subclass", "instance", "class"])
def test_an_overridden_method_is_called(monkeypatch, hook, place):
    stock = sklearn.cluster.KMeans
    if place == "class" and hook == "_check_params_vs_input":
        monkeypatch.setattr(stock, "_algorithm", "lloyd", raising=False)
        monkeypatch.setattr(stock, "_tol", 0, raising=False)
        monkeypatch.setattr(stock, hook, lambda self, X: setattr(self, "_n_init", X.shape[1]))
    elif place == "class":
        monkeypatch.setattr(stock, hook, HOOKS[hook], raising=False)

    def create(*arguments, **options):
        kind = type("Own", (stock,), {hook: HOOKS[hook]}) if place == "subclass" else stock
        model = kind(*arguments, **options)
        if place == "instance":
            setattr(model, hook, HOOKS[hook].__get__(model))
        return model

    assert_patch_changes_nothing(create, np.random.default_rng(0).random((200, 5)))


def test_a_rebound_function_is_called(monkeypatch):
    monkeypatch.setattr(_kmeans, "euclidean_distances", manhattan_distances)
    assert_patch_changes_nothing(sklearn.cluster.KMeans, blobs(60, 3))


def test_centres_that_only_scikit_learn_takes():
    X = blobs(60, 3)
    patch()
    model = sklearn.cluster.KMeans(3, random_state=0).fit(X)
    centres, distances = model.cluster_centers_, model.transform(X)
    model.cluster_centers_ = np.r_[centres, [[np.inf] * 3]]
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    model.cluster_centers_ = scipy.sparse.csr_array(centres)
    np.testing.assert_allclose(model.transform(X), distances)


def test_only_the_work_that_a_hook_changes_leaves_smalt():
    model = type("Own", (KMeans,), {"_transform": HOOKS["_transform"]})(3, random_state=0)
    X = blobs(60, 3)
    with smalt.profile() as report:
        model.fit(X)
    assert report.kernels
    np.testing.assert_allclose(model.transform(X), manhattan_distances(X, model.cluster_centers_))


def test_a_fallback_is_logged_once_and_refused_if_strict(caplog, monkeypatch):
    X = blobs(60, 3)
    sparse = scipy.sparse.csr_array(X)
    model = KMeans(3, random_state=0).fit(sparse)
    calls = (model.fit, model.predict, model.transform, model.score)
    for call in calls:
        call(sparse)
    assert [record.getMessage() for record in caplog.records] == [
        "smalt: KMeans was given sparse data, so scikit-learn's code does that work, on the CPU"
    ]
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    monkeypatch.setenv("SMALT_STRICT", "1")
    for call in calls:
        with pytest.raises(RuntimeError, match="SMALT_STRICT forbids"):
            call(sparse)


def test_a_fit_never_assigns_to_a_parameter():
    class Frozen(KMeans):
        def __setattr__(self, name, value):
            assert name not in vars(self) or name not in self.get_params()
            super().__setattr__(name, value)

    assert Frozen(2).fit([[0.0], [1.0], [9.0]]).inertia_ == 0.5
