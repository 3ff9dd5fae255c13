"""References in wider arithmetic than the code under test."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from smalt import _core
from smalt.sklearn import KMeans

LABEL_TOLERANCE = {np.dtype(np.float32): 2e-6, np.dtype(np.float64): 1e-13}


def blobs(rows, columns, dtype=np.float64, centres=8, seed=0):
    rng = np.random.default_rng(seed)
    means = 2 * rng.standard_normal((centres, columns))
    noise = rng.standard_normal((rows, columns))
    return (means[rng.integers(centres, size=rows)] + noise).astype(dtype)


def sized(device, usual, emulated):
    """The emulator checks every access, so it gets the smaller size."""
    return emulated if device == "emu" else usual


def a_few_roundings(dtype):
    return 8 * float(np.finfo(dtype).eps)


def _widened(array):
    return np.asarray(array, np.longdouble if array.dtype == np.float64 else np.float64)


def squared_distances(X, centres):
    X = _widened(X)
    return np.stack([((X - centre) ** 2).sum(axis=1) for centre in _widened(centres)], axis=1)


def assert_exact(X, centres, labels):
    """Holds the labels to the contract, and returns each row's squared distance."""
    assert labels.dtype == np.int32
    assert 0 <= labels.min() <= labels.max() < len(centres)
    squares = squared_distances(X, centres)
    chosen = squares[np.arange(len(X)), labels]
    wrong = chosen > squares.min(axis=1) * (1 + LABEL_TOLERANCE[centres.dtype])
    assert not wrong.any(), f"{wrong.sum()} wrong labels, in rows {np.flatnonzero(wrong)[:8]}"
    return chosen


def assert_means(X, labels, centres, weights=None):
    """Each centre is its cluster's mean, to a rounding of the result and of the wider sum."""
    weights = np.ones(len(X)) if weights is None else weights
    terms = X.astype(np.longdouble) * weights[:, None]
    for cluster in np.unique(labels):
        inside = labels == cluster
        weight = weights[inside].sum(dtype=np.longdouble)
        mean = terms[inside].sum(axis=0) / weight
        allowed = np.finfo(centres.dtype).eps * abs(mean) + np.finfo(centres.dtype).tiny
        allowed += 16 * np.finfo(np.longdouble).eps * abs(terms[inside]).sum(axis=0) / weight
        assert (abs(centres[cluster] - mean) <= allowed).all(), f"cluster {cluster}"


def least_budget(call):
    with (
        mock.patch.dict(os.environ, SMALT_KMEANS_MEMORY="1K"),
        pytest.raises(MemoryError, match="SMALT_KMEANS_MEMORY allows 1K") as refusal,
    ):
        call()
    return int(re.search(r"need (\d+)K", str(refusal.value))[1]) << 10


@contextmanager
def within(budget, device):
    """Sets the budget, and checks that the device's memory stayed within it."""
    found = _core.find_device(device)
    _core.reset_peak_memory(found)
    before = _core.memory_stats(found).in_use
    with mock.patch.dict(os.environ, SMALT_KMEANS_MEMORY=str(budget)):
        yield
    assert _core.memory_stats(found).peak_in_use - before <= budget


def with_centres(centres):
    """A fitted estimator that has these centres."""
    model = KMeans(len(centres))
    model.cluster_centers_ = centres
    model.n_features_in_ = centres.shape[1]
    return model


def rows_to_assign(device, clusters, columns):
    """From so many rows on, `predict` runs a fit's assignment step, and not a Codebook's own."""
    units = _core.find_device(device).compute_units
    return 16 * columns * clusters // (clusters + 200) + 64 * units


def assigned(device, centres, X):
    """The labels from a fit's assignment step, which must be those of a Codebook's own search."""
    model = with_centres(centres)
    labels = model.predict(X)
    if device != "emu":
        rows = max(len(X), rows_to_assign(device, *centres.shape))
        repeated = model.predict(np.resize(X, (rows, X.shape[1])))
        np.testing.assert_array_equal(repeated, np.resize(labels, rows))
    return labels


def run_python(*arguments, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def assert_same_fit(found, expected):
    """The same labels and centres to the bit. The inertia is a sum in another order."""
    assert np.array_equal(np.asarray(found.labels_), expected.labels_)
    assert found.cluster_centers_.tobytes() == expected.cluster_centers_.tobytes()
    assert found.n_iter_ == expected.n_iter_
    tolerance = a_few_roundings(expected.cluster_centers_.dtype)
    assert abs(found.inertia_ - expected.inertia_) <= tolerance * expected.inertia_


def start_with_empty_clusters(X, clusters):
    """Initial centres of which two win no row."""
    return np.vstack([X[: clusters - 2], X[:2] + 1000])
