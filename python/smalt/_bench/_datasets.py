"""Rows for the clustering workloads. All are float32, and the same on every machine."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_PARTS = 64


def _filled(
    rows: int, columns: int, seed: int, fill: Callable[[np.random.Generator, Floats], None]
) -> Floats:
    """Each part of the rows has a generator of its own, so that threads can share the work."""
    X = np.empty((rows, columns), np.float32)
    generators = [np.random.default_rng(seed * (_PARTS + 1) + 1 + part) for part in range(_PARTS)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, generators, np.array_split(X, _PARTS)))
    return X


def _mix(centres: int, columns: int, seed: int) -> Callable[[np.random.Generator, Floats], None]:
    means = np.random.default_rng(seed * (_PARTS + 1)).standard_normal(
        (centres, columns), np.float32
    )

    def fill(rng: np.random.Generator, part: Floats) -> None:
        rng.standard_normal(dtype=np.float32, out=part)
        part += means[rng.integers(centres, size=len(part))]

    return fill


def normal(rows: int, columns: int, *, seed: int = 0) -> Floats:
    """Standard-normal values, which have no clusters to find."""

    def fill(rng: np.random.Generator, part: Floats) -> None:
        rng.standard_normal(dtype=np.float32, out=part)

    return _filled(rows, columns, seed, fill)


def mixture(rows: int, columns: int, *, centres: int = 2000, seed: int = 0) -> Floats:
    """Each row is one of so many standard-normal centres, plus standard-normal noise."""
    return _filled(rows, columns, seed, _mix(centres, columns, seed))


def text(rows: int, columns: int, *, seed: int = 0) -> Floats:
    """A mixture shaped like a language model's embeddings.

    Column j is divided by the root of j, all rows share an offset, three columns are 8 times louder
    than their neighbours, and each row has unit length.
    """
    mix = _mix(2000, columns, seed)
    spread = 1 / np.sqrt(np.arange(1, columns + 1, dtype=np.float32))
    offset = np.random.default_rng([seed, 1]).standard_normal(columns, np.float32)
    offset *= np.sqrt(2 * np.mean(spread**2))  # About as long as a row is without it.
    loudness = np.ones(columns, np.float32)
    loudness[[columns // 128, columns // 16, columns // 2]] = 8

    def fill(rng: np.random.Generator, part: Floats) -> None:
        mix(rng, part)
        part *= spread * loudness
        part += offset * loudness
        part /= np.sqrt(np.einsum("ij,ij->i", part, part))[:, None]

    return _filled(rows, columns, seed, fill)


def far_groups(rows: int, columns: int, *, seed: int = 0) -> Floats:
    """A mixture in four groups, which lie a thousand times farther apart than its centres do."""
    mix = _mix(2000, columns, seed)
    places = 1000 * np.random.default_rng([seed, 1]).standard_normal((4, columns), np.float32)

    def fill(rng: np.random.Generator, part: Floats) -> None:
        mix(rng, part)
        part += places[rng.integers(len(places), size=len(part))]

    return _filled(rows, columns, seed, fill)


def one_hot(rows: int, columns: int, *, seed: int = 0) -> Floats:
    """One categorical feature. Most rows are equally far from many centres."""
    X = np.zeros((rows, columns), np.float32)
    X[np.arange(rows), np.random.default_rng(seed).integers(columns, size=rows)] = 1
    return X
