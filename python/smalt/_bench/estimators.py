"""Whole fits of MiniBatchKMeans and SphericalKMeans, with the rows already on the device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from smalt._bench import Notes, Result, Workload, compile_seconds, median_within, seconds_of
from smalt._bench._datasets import Floats, mixture, text
from smalt._bench.kmeans import checked_inertia, describe, resident, where_possible
from smalt._core import Device
from smalt._devices import use_device
from smalt._profile import profile

_STREAMED_BATCHES = 32
_BATCH = 1024


def _seconds(call: Callable[[], Any]) -> float:
    return median_within(partial(seconds_of, call))


def _require_close(name: str, X: Floats, ours: Any, stock: Any) -> None:
    """In float32 the two fits part ways at some near tie, but must end up equally good."""
    sample = X[: 1 << 14]
    if abs((ratio := ours.score(sample) / stock.score(sample)) - 1) > 0.05:
        raise RuntimeError(f"{name}: the inertia is {ratio:.3f} times scikit-learn's")


def _minibatch(device: Device, with_peers: bool) -> Iterator[Result]:
    """From given centres and for a fixed number of steps, so that both sides do the same work."""
    import sklearn.cluster

    from smalt.sklearn import MiniBatchKMeans

    count, clusters = (1 << 18, 1024) if device.kind == "gpu" else (1 << 15, 256)
    X = mixture(count, 128)
    options = {"init": X[:clusters], "max_iter": 1, "max_no_improvement": None, "random_state": 0}
    ours, stock = (
        partial(kind, clusters, batch_size=_BATCH, **options)
        for kind in (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans)
    )
    batches = np.split(X[: _STREAMED_BATCHES * _BATCH], _STREAMED_BATCHES)

    def stream(create: Any, given: list[Any]) -> Any:
        model = create()
        for batch in given:
            model.partial_fit(batch)
        return model

    rows, resident_batches = resident(X, device), [resident(part, device) for part in batches]
    tasks: dict[str, tuple[Callable[[], Any], Callable[[], Any], Floats]] = {
        "fit": (lambda: ours().fit(rows), lambda: stock().fit(X), X),
        "partial_fit": (
            partial(stream, ours, resident_batches),
            partial(stream, stock, batches),
            batches[-1],
        ),
    }
    for task, (our_call, stock_call, labelled) in tasks.items():
        compiled = compile_seconds()
        with use_device(device):
            model = our_call()
            checked_inertia("minibatch", labelled, model)
            _require_close("minibatch", X, model, stock_call())
            seconds = _seconds(our_call)
        peers = {"scikit-learn": _seconds(stock_call)} if with_peers else {}
        size = f"{describe(X, clusters)}, {model.n_steps_} batches of {_BATCH}"
        notes: Notes = {"microseconds a step": round(1e6 * seconds / model.n_steps_)}
        yield Result(
            "minibatch", task, size, seconds, "", compile_seconds() - compiled, peers, notes=notes
        )


def _spherical(device: Device, with_peers: bool) -> Iterator[Result]:
    """Ten iterations. The note tells what the metric costs beyond a Euclidean fit."""
    from smalt.sklearn import KMeans, SphericalKMeans

    count, clusters = (1 << 20, 4096) if device.kind == "gpu" else (1 << 14, 256)
    X = text(count, 768)
    rows, compiled = resident(X, device), compile_seconds()
    ours, euclidean = (
        kind(clusters, init=X[:clusters], max_iter=10, tol=0) for kind in (SphericalKMeans, KMeans)
    )
    with use_device(device):
        with profile() as report:
            ours.fit(rows)
        checked_inertia("spherical", X, ours)  # The rows have unit length already.
        seconds = _seconds(lambda: ours.fit(rows))
        ratio = seconds / _seconds(lambda: euclidean.fit(rows))
    yield Result(
        "spherical",
        "fit",
        describe(X, clusters),
        seconds,
        report.kernels[0].variant,
        compile_seconds() - compiled,
        notes={"time against KMeans": round(ratio, 2)},
    )


WORKLOADS: dict[str, Workload] = {
    "minibatch": where_possible(_minibatch),
    "spherical": where_possible(_spherical),
}
