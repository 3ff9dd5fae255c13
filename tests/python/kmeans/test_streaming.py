"""Rows beyond the memory budget give the answer of rows that fit."""

import numpy as np
import pytest
from sklearn.cluster import kmeans_plusplus as stock_kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning

from kmeans.support import (
    a_few_roundings,
    assert_exact,
    assert_same_fit,
    blobs,
    least_budget,
    run_python,
    sized,
    start_with_empty_clusters,
    within,
)
from smalt import _core, _interop
from smalt.sklearn import KMeans, kmeans_plusplus

pytestmark = pytest.mark.usefixtures("on_device")


def streamed(device, call):
    """The result under the least budget that Smalt accepts, which holds a few hundred rows."""
    with within(least_budget(call), device):
        return call()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("dtype", "columns"), [(np.float32, 3), (np.float32, 40), (np.float64, 9)])
def test_a_streamed_fit_is_the_fit_in_memory(device, variant, dtype, columns, weighted):
    X = blobs(sized(device, 20_000, 700), columns, dtype)
    weights = None
    if weighted:
        weights = np.random.default_rng(1).random(len(X))
        weights[:400] = 0  # A whole chunk.
    init = start_with_empty_clusters(X[400:], sized(device, 20, 4))

    def fit():
        model = KMeans(len(init), init=init, tol=0, max_iter=sized(device, 300, 6))
        return model.fit(X, sample_weight=weights)

    model = streamed(device, fit)
    assert_same_fit(model, fit())
    assert_exact(X, model.cluster_centers_, model.labels_)


@pytest.mark.float64
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_streamed_seeding_keeps_the_same_start(device, init):
    X = blobs(sized(device, 5000, 600), 2)
    weights = np.random.default_rng(1).integers(3, size=len(X))

    def fit():
        model = KMeans(sized(device, 12, 3), init=init, n_init=3, max_iter=5, random_state=3)
        return model.fit(X, sample_weight=weights)

    assert_same_fit(streamed(device, fit), fit())


@pytest.mark.float64
def test_streamed_seeds_are_those_of_scikit_learn(device):
    X, clusters = blobs(sized(device, 5000, 800), 5), sized(device, 30, 5)
    centres, rows = streamed(device, lambda: kmeans_plusplus(X, clusters, random_state=0))
    assert np.array_equal(rows, stock_kmeans_plusplus(X, clusters, random_state=0)[1])
    assert np.array_equal(centres, X[rows])


def test_float32_seeds_do_not_depend_on_the_chunks(device):
    X, clusters = blobs(sized(device, 300_000, 2000), 2, np.float32), sized(device, 40, 3)
    whole = KMeans(clusters, max_iter=1, random_state=0).fit(X)
    with within(sized(device, 1 << 20, 80 << 10), device):
        model = KMeans(clusters, max_iter=1, random_state=0).fit(X)
    assert_same_fit(model, whole)
    assert model.inertia_ == pytest.approx(whole.inertia_, rel=1e-15)


@pytest.mark.float64
def test_fewer_distinct_rows_than_clusters_in_chunks(device):
    X = np.repeat([[0.0], [1.0]], 400, axis=0)

    def fit():
        return KMeans(4, random_state=0).fit(X)

    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        assert_same_fit(streamed(device, fit), fit())


@pytest.mark.parametrize("layout", ["memmap", "column-major", "strided", "on the device"])
def test_any_layout_streams(device, layout, tmp_path):
    X = blobs(sized(device, 5000, 600), 6, np.float32)
    np.save(tmp_path / "X.npy", X)
    given = {
        "memmap": lambda: np.load(tmp_path / "X.npy", mmap_mode="r"),
        "column-major": lambda: np.asfortranarray(X),
        "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
        "on the device": lambda: _interop.to_device(X, _core.find_device(device)),
    }[layout]()
    model = KMeans(3, init=start_with_empty_clusters(X, 3), max_iter=3)
    found = streamed(device, lambda: KMeans(**model.get_params()).fit(given))
    assert_same_fit(found, model.fit(X))


def test_predict_transform_and_score_stream(device):
    X = blobs(sized(device, 20_000, 700), 7, np.float32)
    weights = np.arange(len(X)) // 400
    model = KMeans(sized(device, 50, 3), init="random", n_init=1, max_iter=1).fit(X)
    assert np.array_equal(streamed(device, lambda: model.predict(X)), model.labels_)
    assert np.array_equal(streamed(device, lambda: model.transform(X)), model.transform(X))
    assert streamed(device, lambda: model.score(X, sample_weight=weights)) == pytest.approx(
        model.score(X, sample_weight=weights), rel=a_few_roundings(X.dtype)
    )


@pytest.mark.parametrize("share", [0.2, 0.7, 1.2, 2.5])
def test_budgets_on_both_sides_of_streaming_are_kept(device, share):
    X = blobs(sized(device, 400_000, 10_000), sized(device, 24, 16), np.float32)
    model = KMeans(sized(device, 40, 2), max_iter=2, random_state=0)
    with within(int(share * X.nbytes), device):
        model.fit(X)
    assert_exact(X[::97], model.cluster_centers_, model.labels_[::97])


@pytest.mark.float64
def test_a_bad_value_in_the_last_chunk_is_found(device):
    X = blobs(1000, 3)
    budget = least_budget(lambda: KMeans(2).fit(X))
    X[-1, 2] = np.nan
    with within(budget, device), pytest.raises(ValueError, match=r"NaN.*column 2"):
        KMeans(2).fit(X)


@pytest.mark.parametrize(("text", "size"), [("4096", 4096), ("1.5k", 1536), ("8 GiB", 8 << 30)])
def test_the_budget_has_units(device, monkeypatch, text, size):
    monkeypatch.setenv("SMALT_KMEANS_MEMORY", text)
    assert _core.kmeans_budget(_core.find_device(device)) == size


@pytest.mark.float64
@pytest.mark.parametrize("text", ["lots", "-1G", "0", "1X", "nan", "1e30T"])
def test_a_bad_budget_is_named(monkeypatch, text):
    monkeypatch.setenv("SMALT_KMEANS_MEMORY", text)
    with pytest.raises(ValueError, match=f"SMALT_KMEANS_MEMORY is '{text}'; set it to a size"):
        KMeans(2).fit(blobs(10, 2))


BEYOND_MEMORY = """
import resource, sys, numpy as np
from smalt.sklearn import KMeans
X = np.load(sys.argv[1], mmap_mode="r")
model = KMeans(4, init=np.array(X[:4]), max_iter=2)
model.fit(X[:100_000])  # Starts the threads.
used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if "VmData" in line)
resource.setrlimit(resource.RLIMIT_DATA, (used + X.nbytes // 3,) * 2)
try:
    np.array(X)
except MemoryError:
    print(model.fit(X).cluster_centers_.tobytes().hex())
"""


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_mapped_file_that_the_process_could_not_hold(device, order, tmp_path):
    if device != "cpu":
        pytest.skip("other back ends map memory of their own, which counts against the limit")
    X = np.tile(blobs(50_000, 64, np.float32), (16, 1))
    np.save(tmp_path / "X.npy", np.asarray(X, order=order))
    printed = run_python(
        "-c", BEYOND_MEMORY, tmp_path / "X.npy", SMALT_DEVICE=device, SMALT_KMEANS_MEMORY="8M"
    )
    expected = KMeans(4, init=X[:4], max_iter=2).fit(X).cluster_centers_
    assert printed.strip() == expected.tobytes().hex()
