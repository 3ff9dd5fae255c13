"""The estimators hand float16, bfloat16 and uint8 rows to the core as they are stored."""

import tracemalloc

import numpy as np
import pytest

from kmeans.support import blobs, sized
from smalt.sklearn import KMeans, MiniBatchKMeans, SphericalKMeans, kmeans_plusplus

KINDS = [KMeans, MiniBatchKMeans, SphericalKMeans]


def pixels(rows, columns, dtype):
    return (128 + 12 * blobs(rows, columns)).clip(0, 255).astype(dtype)


def results(kind, X, **options):
    model = kind(3, max_iter=2, random_state=0, **options).fit(X)
    found = model.cluster_centers_, model.labels_, model.predict(X), model.transform(X)
    return [*map(np.asarray, found), model.inertia_, model.score(X)]


def assert_same(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


@pytest.mark.float64
@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
@pytest.mark.parametrize("kind", KINDS)
def test_the_results_are_those_of_the_widened_copy(on_device, kind, dtype):
    X = pixels(sized(on_device, 500, 20), 19, dtype)
    assert_same(results(kind, X), results(kind, X.astype(np.float64)))


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_tensors_work_in_float32(kind):
    torch = pytest.importorskip("torch")
    X = torch.from_numpy(blobs(200, 5)).bfloat16()
    for init in ("k-means++", lambda X, clusters, random_state: X[:clusters]):
        assert_same(results(kind, X, init=init), results(kind, X.float(), init=init))


@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
def test_seeds_and_dask_blocks(dtype):
    array = pytest.importorskip("dask.array")
    X = pixels(200, 4, dtype)
    wide = X.astype(np.float64)
    assert_same(*(kmeans_plusplus(rows, 5, random_state=0) for rows in (X, wide)))
    assert_same(*(results(KMeans, array.from_array(rows, (100, 4))) for rows in (X, wide)))


@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_file_is_not_copied(tmp_path, kind, dtype):
    np.save(tmp_path / "rows.npy", np.tile(pixels(100, 64, dtype), (100, 1)))
    X = np.load(tmp_path / "rows.npy", mmap_mode="r")
    model = kind(3, max_iter=1, random_state=0).fit(X[:10])
    tracemalloc.start()
    try:
        model.fit(X).predict(X)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 2
