"""Fits on a cluster of worker processes give the answer of a fit in memory."""

import gc
import os
import pickle
import signal
import time
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, futures_of, wait
from sklearn.cluster import kmeans_plusplus as stock_kmeans_plusplus

from kmeans.support import a_few_roundings, assert_same_fit, blobs, sized, start_with_empty_clusters
from smalt import _core
from smalt.sklearn import KMeans, _dask, kmeans_plusplus


@pytest.fixture(scope="module")
def cluster():
    with (
        # That long after a worker dies, Dask gives up on it if it is down, even from a later death.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(2, timeout=120)
    return cluster


def watch_requests(monkeypatch, hear):
    """Calls hear(request, reply) after each exchange between the fit and its blocks."""
    native = _core.RemoteRows

    def watched(*arguments):
        def ask(request, blocks):
            reply = arguments[-1](request, blocks)
            hear(request, reply)
            return reply

        return native(*arguments[:-1], ask)

    monkeypatch.setattr(_core, "RemoteRows", watched)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_distributed_fit_is_the_fit_in_memory(client, on_device, dtype):
    X = blobs(sized(on_device, 6000, 300), 10, dtype)
    weights = np.random.default_rng(1).random(len(X))
    weights[:100] = 0
    rows = da.from_array(X, chunks=((100, 0, 1, 49, len(X) - 150), (4, 6)))
    model = KMeans(6, init=start_with_empty_clusters(X[100:], 6), tol=0, max_iter=10)
    found = KMeans(**model.get_params()).fit(rows, sample_weight=da.from_array(weights, 70))
    assert isinstance(found.labels_, da.Array)
    assert_same_fit(found, model.fit(X, sample_weight=weights))


@pytest.mark.float64
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_distributed_seeding_keeps_the_same_start(client, on_device, init):
    X = blobs(sized(on_device, 3000, 200), 3)
    model = KMeans(4, init=init, n_init=2, max_iter=3, random_state=1)
    assert_same_fit(
        KMeans(**model.get_params()).fit(da.from_array(X, (len(X) // 3, 3))), model.fit(X)
    )


def test_distributed_seeds_are_those_of_scikit_learn(client):
    X = blobs(4000, 5)
    _, rows = kmeans_plusplus(da.from_array(X, (200, 5)), 6, random_state=0)
    assert np.array_equal(rows, stock_kmeans_plusplus(X, 6, random_state=0)[1])


def test_distributed_pools_give_the_seeds_in_memory(client, on_device, monkeypatch):
    monkeypatch.setattr(_core, "KMeans", partial(_core.KMeans, pooled=True))
    X, clusters = blobs(sized(on_device, 3000, 100), 20, np.float32), sized(on_device, 16, 3)
    _, rows = kmeans_plusplus(da.from_array(X, (len(X) // 3, 20)), clusters, random_state=0)
    assert np.array_equal(rows, kmeans_plusplus(X, clusters, random_state=0)[1])


@pytest.mark.parametrize(("stage", "exchange"), [("seeding", 8), ("iterating", 18)])
def test_a_worker_is_killed_midway(client, monkeypatch, stage, exchange):
    rows = da.random.default_rng(0).standard_normal((8000, 4), chunks=(1000, 4)).persist()
    wait(rows)
    model = KMeans(5, tol=0, max_iter=10, random_state=0)
    exchanges, killed = [], []

    def hear(request, reply):
        exchanges.append(request)
        if len(exchanges) == exchange:
            held = client.has_what()
            worker = max(held, key=lambda name: sum("_Block" in str(key) for key in held[name]))
            killed.append(client.run(os.getpid, workers=[worker])[worker])
            os.kill(killed[0], signal.SIGKILL)

    watch_requests(monkeypatch, hear)
    found = KMeans(**model.get_params()).fit(rows)
    assert len(exchanges) > exchange + 3
    client.wait_for_workers(2, timeout=120)
    assert killed[0] not in client.run(os.getpid).values()
    assert_same_fit(found, model.fit(rows.compute()))


def test_blocks_that_forget_everything_give_the_same_fit(monkeypatch):
    """As if a worker died before every request, whatever its kind."""

    def answer(block, request):
        return pickle.loads(pickle.dumps(block))._native.answer(request)

    monkeypatch.setattr(_dask._Block, "answer", answer)
    X = blobs(2000, 3)
    for init, starts in (("k-means++", 3), ("random", 3), (start_with_empty_clusters(X, 7), 1)):
        model = KMeans(7, init=init, n_init=starts, tol=0, random_state=2)
        with dask.config.set(scheduler="synchronous"):
            assert_same_fit(
                KMeans(**model.get_params()).fit(da.from_array(X, (700, 3))), model.fit(X)
            )


def test_rows_do_not_travel_and_nothing_is_left_behind(client, monkeypatch):
    rows = da.random.default_rng(0).random((400_000, 8), chunks=(100_000, 8)).persist()
    wait(rows)

    def between_workers():
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    before, sizes = between_workers(), []
    watch_requests(monkeypatch, lambda request, reply: sizes.append(len(request) + len(reply)))
    KMeans(4, max_iter=3, random_state=0).fit(rows)
    assert sum(sizes) + between_workers() - before < rows.nbytes / 100

    def keys():
        gc.collect()
        return {key for held in client.has_what().values() for key in held}

    deadline = time.monotonic() + 60  # Workers release keys in their own time.
    while keys() != {future.key for future in futures_of(rows)}:
        assert time.monotonic() < deadline


def test_results_are_lazy_and_a_pickle_holds_no_graph(client):
    X = blobs(900, 4).round().astype(np.int16)
    rows = da.from_array(X, (250, 4))
    kept = rows[rows[:, 0] < 2]  # Its chunks have unknown sizes.
    X, weights = X[X[:, 0] < 2], np.arange((X[:, 0] < 2).sum()) // 300
    model = KMeans(3, init=X[:3], max_iter=2).fit(kept)
    local = pickle.loads(pickle.dumps(model))
    assert not hasattr(local, "labels_")
    for method in ("predict", "transform"):
        lazy, expected = getattr(model, method)(kept), getattr(local, method)(X)
        assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, expected.shape, expected.dtype)
        assert np.array_equal(lazy.compute(), expected)
    for given in (weights, 2.0):
        assert model.score(kept, sample_weight=given) == pytest.approx(
            local.score(X, sample_weight=given), rel=a_few_roundings(np.float64)
        )


@pytest.mark.parametrize(
    ("rows", "weights", "message"),
    [
        (da.ones(5), None, "Expected 2D array"),
        (da.ones((1, 2)), None, "n_samples=1 should be >= n_clusters=2"),
        (da.ones((5, 2), dtype=complex), None, "X has dtype complex128"),
        (da.full((5, 2), np.nan, chunks=2), None, "Input X contains NaN"),
        (da.ones((5, 2)), np.ones(4), r"sample_weight.shape == \(4,\)"),
        (da.ones((5, 2), chunks=2), np.zeros(5), "at least one non-zero"),
        (da.ones((2**31, 1)), None, "the number of rows is 2147483648"),
    ],
)
def test_bad_input(client, rows, weights, message):
    with pytest.raises(ValueError, match=message):
        KMeans(2).fit(rows, sample_weight=weights)


def test_workers_keep_their_own_budget(client, on_device):
    X = blobs(sized(on_device, 40_000, 3000), 4, np.float32)
    model = KMeans(2, max_iter=2, random_state=0)

    def start(budget, device):
        os.environ["SMALT_KMEANS_MEMORY"] = str(budget)
        _core.reset_peak_memory(_core.find_device(device))
        return _core.memory_stats(_core.find_device(device)).in_use

    def peak(device):
        return _core.memory_stats(_core.find_device(device)).peak_in_use

    budget = sized(on_device, 200 << 10, 50 << 10)
    try:
        before = client.run(start, budget, on_device)
        for blocks in (2, 40):  # The first are streamed.
            found = KMeans(**model.get_params()).fit(da.from_array(X, (len(X) // blocks, 4)))
            assert_same_fit(found, model.fit(X))
        assert all(
            used - before[name] <= budget for name, used in client.run(peak, on_device).items()
        )
    finally:
        client.run(lambda: os.environ.pop("SMALT_KMEANS_MEMORY"))
