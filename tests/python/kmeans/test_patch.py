"""Unmodified code: patch, unpatch and `smalt run`."""

import os
import pickle
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import sklearn.cluster
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import KBinsDiscretizer

from kmeans.support import blobs, run_python
from smalt import _core
from smalt.sklearn import patch, unpatch


@pytest.fixture
def launched(monkeypatch):
    """Tells whether Smalt has worked since the last call. Also undoes any patch."""
    made = Mock(wraps=_core.KMeans)
    monkeypatch.setattr(_core, "KMeans", made)
    made.mini = Mock(wraps=_core.MiniBatchKMeans)
    monkeypatch.setattr(_core, "MiniBatchKMeans", made.mini)

    def since_last_call():
        called = made.called or made.mini.called
        made.reset_mock()
        return called

    yield since_last_call
    unpatch()


USERS = {
    "KMeans": lambda X: sklearn.cluster.KMeans(4, random_state=0).fit_transform(X),
    "mini-batches": lambda X: (
        sklearn.cluster.MiniBatchKMeans(4, random_state=0).fit(X).partial_fit(X).transform(X)
    ),
    "elkan": lambda X: sklearn.cluster.KMeans(4, algorithm="elkan", random_state=0).fit_predict(X),
    "k_means": lambda X: sklearn.cluster.k_means(X, 4, random_state=0)[0],
    "kmeans_plusplus": lambda X: sklearn.cluster.kmeans_plusplus(X, 4, random_state=0)[0],
    "mixture": lambda X: GaussianMixture(3, random_state=0).fit(X).means_,
    "seeded mixture": lambda X: (
        GaussianMixture(3, init_params="k-means++", random_state=0).fit(X).means_
    ),
    "bins": lambda X: KBinsDiscretizer(4, encode="ordinal", strategy="kmeans").fit_transform(X),
}


@pytest.mark.quick
@pytest.mark.parametrize("user", USERS)
def test_patch_reaches_scikit_learn_and_keeps_its_answer(launched, user):
    X = blobs(200, 3)
    patch()
    patch()
    patched = USERS[user](X)
    assert launched()
    unpatch()
    np.testing.assert_allclose(patched, USERS[user](X), atol=1e-9)
    assert not launched()


@pytest.mark.quick
def test_pickles_cross_the_patch_both_ways(launched):
    X = blobs(100, 3)
    before = sklearn.cluster.KMeans(3, random_state=0).fit(X)
    patch()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(before)).predict(X), before.labels_)
    stored = pickle.dumps(sklearn.cluster.KMeans(3, random_state=0).fit(X))
    assert launched()
    assert b"smalt" not in stored
    unpatch()
    after = pickle.loads(stored)
    assert vars(after).keys() == vars(before).keys()
    np.testing.assert_array_equal(after.predict(X), before.labels_)


WORKERS = """
import multiprocessing, sys

def fit(_=None):
    from sklearn.cluster import KMeans
    assert KMeans(2, n_init=1).fit([[0.0], [1.0], [9.0]]).inertia_ == 0.5
    return KMeans.fit.__module__.split(".")[0]

if __name__ == "__main__":
    import joblib
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply_async(fit)
        print(fit(), spawned.get(), *joblib.Parallel(2)([joblib.delayed(fit)()]), *sys.argv[1:])
"""


def smalt_run(*arguments, **variables):
    return run_python("-m", "smalt", "run", *arguments, **variables).split()


def test_run_reaches_spawned_and_joblib_workers(tmp_path):
    (tmp_path / "script.py").write_text(WORKERS)
    assert smalt_run(tmp_path / "script.py", "--", "--help") == [*["smalt"] * 3, "--", "--help"]


def test_run_reaches_torchrun_workers(tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "script.py"
    script.write_text("from sklearn.cluster import KMeans; print(KMeans.fit.__module__)")
    output = smalt_run(sys.executable, "-m", "torch.distributed.run", "--standalone", script)
    assert output == ["smalt.sklearn._kmeans"]


@pytest.mark.parametrize("first", ["smalt.sklearn", "sklearn.mixture"])
def test_run_patches_whatever_is_imported_first(first):
    script = f"""import {first}, sklearn.cluster as c, sklearn.mixture._base as m
print(c.KMeans.fit.__module__, c.kmeans_plusplus.__module__, m.kmeans_plusplus.__module__)"""
    assert [name[:5] for name in smalt_run(sys.executable, "-c", script)] == ["smalt"] * 3


def test_run_imports_nothing_unasked_and_keeps_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    script = """import sys
from unittest.mock import Mock
print(sys.modules['sitecustomize'].MARK, *{'numpy', 'sklearn', 'smalt'} & set(sys.modules))"""
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    assert smalt_run(sys.executable, "-c", script, PYTHONPATH=path) == ["theirs"]


def test_run_passes_on_the_exit_status_and_explains_a_missing_program():
    def run(*arguments):
        command = [sys.executable, "-m", "smalt", "run", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("sh", "-c", "exit 7").returncode == 7
    assert "'missing.py' is neither a script nor a command" in run("missing.py").stderr
