"""Memory that others hold, memory that a call leaves behind, and limits."""

import tracemalloc

import numpy as np
import pytest

import smalt
from kmeans.support import assert_same_fit, blobs, with_centres
from smalt import _core
from smalt.sklearn import KMeans, kmeans_plusplus

MIB = 1 << 20


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.huge)])
def crowded(request, monkeypatch):
    """A device, and a function that takes all but so many of its bytes."""
    if request.param not in [device.name for device in smalt.devices()]:
        pytest.skip(f"there is no {request.param}")
    monkeypatch.delenv("SMALT_KMEANS_MEMORY", raising=False)
    device, taken = _core.find_device(request.param), []

    def leave(left):
        # Nothing writes to these, so on the host they are only addresses.
        smalt.empty_cache()
        while (excess := _core.available_memory(device) - left) >= 2 * MIB:
            size = min(excess // (2 * MIB) * 2 * MIB, 256 * MIB)
            taken.append(_core.Array.empty(device, [size // 4], "float32"))
        _core.reset_peak_memory(device)

    with smalt.use_device(device):
        yield device, leave
    taken.clear()
    smalt.empty_cache()


def test_the_default_budget_is_what_is_free(crowded):
    device, leave = crowded
    X = blobs(3_000_000, 2, np.float32)
    model = KMeans(3, max_iter=2, random_state=0)
    expected = KMeans(**model.get_params()).fit(X)
    leave(16 * MIB)
    assert _core.kmeans_budget(device) < 18 * MIB
    assert_same_fit(model.fit(X), expected)
    np.testing.assert_array_equal(model.predict(X), expected.labels_)
    assert model.score(X) == pytest.approx(-expected.inertia_, rel=1e-12)


def test_a_failed_allocation_streams(crowded, monkeypatch):
    _, leave = crowded
    X = blobs(3_000_000, 2, np.float32)
    model = KMeans(3, max_iter=2, random_state=0)
    expected = KMeans(**model.get_params()).fit(X)
    seeds, distances = kmeans_plusplus(X, 3, random_state=0)[1], expected.transform(X)
    monkeypatch.setenv("SMALT_KMEANS_MEMORY", "1T")
    leave(8 * MIB)
    assert_same_fit(model.fit(X), expected)
    np.testing.assert_array_equal(model.predict(X), expected.labels_)
    np.testing.assert_array_equal(model.transform(X), distances)
    np.testing.assert_array_equal(kmeans_plusplus(X, 3, random_state=0)[1], seeds)


@pytest.mark.parametrize(
    "init", ["k-means++", lambda X, k, random_state: X[random_state.random_sample(k).argsort() + 3]]
)
def test_memory_that_goes_between_two_starts_changes_nothing(crowded, init):
    _, leave = crowded
    X = blobs(3_000_000, 2, np.float32)

    class Greedy(np.random.RandomState):
        calls = 0

        def random_sample(self, size=None):
            self.calls += 1
            if self.calls == 2:
                leave(2 * MIB)
            return super().random_sample(size)

    fits = [
        KMeans(3, init=init, n_init=3, max_iter=1, random_state=kind(0)).fit(X)
        for kind in (np.random.RandomState, Greedy)
    ]
    assert_same_fit(fits[1], fits[0])
    assert fits[1].random_state.calls == 3


@pytest.mark.parametrize("call", ["fit", "predict", "failed fit"])
def test_a_call_returns_idle_memory(on_device, call):
    if on_device == "emu":
        pytest.skip("the emulator caches nothing")
    device, X = _core.find_device(on_device), blobs(100, 2, np.float32)
    spare = [_core.Array.empty(device, [25 * MIB], "float32") for _ in range(4)]
    del spare
    assert _core.memory_stats(device).cached > 256 * MIB
    if call == "failed fit":
        with pytest.raises(ValueError, match="NaN"):
            KMeans(2).fit(X * np.nan)
    else:
        getattr(with_centres(X[:2]), call)(X)
    assert _core.memory_stats(device).cached <= 256 * MIB


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize(
    ("shape", "clusters", "message"),
    [
        ((2**31, 1), 2, "number of rows is 2147483648"),
        ((2, 2**30 + 1), 2, "number of columns is 1073741825"),
        ((2**30 + 1, 1), 2**30 + 1, "n_clusters is 1073741825"),
        ((2**27, 1), 2**28, "should be >= n_clusters"),
    ],
)
def test_limits_are_refused_before_anything_is_allocated(shape, clusters, message, dtype):
    X = np.broadcast_to(dtype(1), shape)
    calls = [KMeans(clusters).fit, lambda X: kmeans_plusplus(X, clusters)]
    if clusters == 2:
        model = with_centres(np.ones((2, 1)))
        calls += [model.predict, model.transform, model.score]
    tracemalloc.start()
    try:
        for call in calls:
            with pytest.raises(ValueError, match=message):
                call(X)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()
