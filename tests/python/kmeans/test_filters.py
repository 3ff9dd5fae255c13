"""The tuned kernels are the ones that run, and long passes can be interrupted."""

import signal
import threading

import numpy as np
import pytest

import smalt
from kmeans.support import assert_exact, blobs, rows_to_assign, with_centres
from smalt import _core
from smalt.sklearn import KMeans, kmeans_plusplus

pytestmark = pytest.mark.usefixtures("on_device")


def filter_for(device, columns):
    """A word of the search kernel's name, or None if the device tries every centre."""
    found = _core.find_device(device)
    if device.startswith("cuda"):
        has_tensor_cores = int(found.architecture[3:]) >= 80
        if columns <= (8 if has_tensor_cores else 32):
            return "DirectSearch"
        return "TensorSearch" if has_tensor_cores else None
    if device.startswith("sycl"):
        return "Search<" if columns >= 8 else None
    return "FilterAndAssign" if device == "cpu" else None


def kernels_of(call):
    with smalt.profile() as report:
        call()
    return report.kernels


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("columns", "clusters"), [(3, 64), (14, 127), (200, 300)])
def test_the_filter_runs(device, monkeypatch, dtype, columns, clusters):
    word = filter_for(device, columns)
    if word is None:
        pytest.skip(f"{device} has no filter for {columns} columns")
    X = blobs(max(1000, rows_to_assign(device, clusters, columns)), columns, dtype)
    model = KMeans(clusters, init=X[:clusters], max_iter=2)
    for portable in "01":
        monkeypatch.setattr("smalt.settings.portable", portable == "1")
        for call in (model.fit, model.predict, model.score):
            names = [kernel.name for kernel in kernels_of(lambda call=call: call(X))]
            assert any(word in name for name in names) == (portable == "0")
            assert any("kmeans::Assign" in name for name in names) == (portable == "1")


def test_a_cpu_scores_integers_and_seeds_in_vectors(device, monkeypatch):
    if device != "cpu" or _core.find_device(device).architecture == "generic":
        pytest.skip("these are the kernels of a CPU with wide vectors")
    monkeypatch.setattr("smalt.settings.portable", False)
    X = blobs(1000, 30, np.float32)  # Too narrow for AMX.
    kernels = kernels_of(lambda: KMeans(200, max_iter=1, random_state=0).fit_transform(X))
    for word, variant in (
        ("FilterAndAssign", "vector int16"),
        ("TrySeeds", "vector"),
        ("MeasureTable", "vector"),
    ):
        assert {kernel.variant for kernel in kernels if word in kernel.name} == {variant}


@pytest.mark.parametrize("columns", [3, 14, 200])
def test_a_pass_in_slices_gives_exact_labels(device, monkeypatch, columns):
    word, found = filter_for(device, columns), _core.find_device(device)
    if word is None:
        pytest.skip(f"{device} has no filter for {columns} columns")
    monkeypatch.setattr("smalt.settings.portable", False)
    first_slice = {"DirectSearch": 2**31, "TensorSearch": 2**33, "FilterAndAssign": 2**32}
    products = found.compute_units * first_slice.get(word, 2**28) * 1.3
    clusters = 2**14 if found.kind == "gpu" else 2**11
    rng = np.random.default_rng(0)
    least = max(clusters, rows_to_assign(device, clusters, columns))
    X = rng.random((max(int(products / columns / clusters), least), columns), np.float32)
    model, labels = with_centres(X[:clusters]), []
    kernels = kernels_of(lambda: labels.append(model.predict(X)))
    assert sum(kernel.launches for kernel in kernels if word in kernel.name) > 1
    sample = np.linspace(0, len(X) - 1, 40).astype(int)
    assert_exact(X[sample], X[:clusters], labels[0][sample])


@pytest.mark.parametrize("call", ["fit", "predict", "score", "transform", "seeding"])
def test_ctrl_c_stops_work_that_would_take_hours(device, call):
    if device != "cpu":
        pytest.skip("only a CPU reads rows that overlap in place")
    values = np.random.default_rng(0).random(2**25, np.float32)
    X = np.lib.stride_tricks.sliding_window_view(values, 2**18)[: 2**24]
    model = with_centres(X[:2].copy())
    work = getattr(model, call, lambda X: kmeans_plusplus(X, 2))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            work(X)
    finally:
        signal.signal(signal.SIGINT, previous)
