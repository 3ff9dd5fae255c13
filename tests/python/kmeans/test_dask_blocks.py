"""Dask collections that are not what they declare, or not plain arrays."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.cluster

from kmeans.support import assert_same_fit, blobs, run_python, with_centres
from smalt.sklearn import KMeans, kmeans_plusplus, patch, unpatch


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def spoiled(array, change, index=1):
    def spoil(block, block_id=None):
        return change(block) if block_id[0] == index else block

    return array.map_blocks(spoil, meta=array._meta)


CHANGES = {
    "fewer columns": lambda block: block[:, 1:],
    "more columns": lambda block: np.c_[block, block],
    "fewer rows": lambda block: block[3:],
    "no rows": lambda block: block[:0],
    "flat": lambda block: block[:, 0],
    "float64": lambda block: block.astype(np.float64),
    "complex": lambda block: block.astype(np.complex64),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("widths", [4, 2])
def test_a_block_that_belies_its_array_is_named(change, widths):
    X = blobs(90, 4, np.float32)
    rows, model = spoiled(da.from_array(X, (30, widths)), CHANGES[change]), with_centres(X[:2])
    for call in (
        KMeans(2).fit,
        lambda rows: kmeans_plusplus(rows, 2),
        lambda rows: model.predict(rows).compute(),
        lambda rows: model.transform(rows).compute(),
        model.score,
    ):
        with pytest.raises(ValueError, match=r"block \(1, \d\) of X has (shape|dtype)"):
            call(rows)


def test_weights_and_chunks_said_to_be_empty_are_checked_too():
    X = blobs(90, 4)
    weights = spoiled(da.ones(90, chunks=45), lambda block: block[1:])
    with pytest.raises(ValueError, match=r"block \(1,\) of sample_weight has shape \(44,\)"):
        KMeans(2).fit(da.from_array(X, (30, 4)), sample_weight=weights)
    rows = spoiled(da.from_array(X, ((45, 0, 45), 4)), lambda block: X)
    for call in (KMeans(2).fit, with_centres(X[:2]).score):
        with pytest.raises(ValueError, match=r"block \(1, 0\) of X has shape \(90, 4\)"):
            call(rows)


def test_a_block_of_a_narrower_type_is_widened():
    X = blobs(90, 4, np.float32).astype(np.float64)
    rows = spoiled(da.from_array(X, (30, 4)), lambda block: block.astype(np.float32))
    assert_same_fit(KMeans(3, init=X[:3]).fit(rows), KMeans(3, init=X[:3]).fit(X))


def test_results_keep_empty_chunks():
    X, sizes = blobs(90, 4), (0, 40, 0, 0, 50, 0)
    rows = da.from_array(X, (sizes, (1, 3)))
    model = KMeans(3, init=X[:3]).fit(rows)
    for lazy, expected in (
        (model.labels_, model.predict(X)),
        (model.transform(rows), model.transform(X)),
    ):
        assert lazy.chunks[0] == sizes
        assert tuple(len(block.compute()) for block in lazy.to_delayed().ravel()) == sizes
        np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


@pytest.fixture
def table():
    table = pd.DataFrame(blobs(120, 2), columns=["a", "b"])
    return table.assign(day=pd.array(np.arange(120) // 30, "Int64"))


def test_a_frame_stays_in_its_partitions_and_keeps_its_names(table):
    frame = dd.from_pandas(table, npartitions=4)
    frame, table = frame[frame.day != 1], table[table.day != 1]
    model = KMeans(3, random_state=0).fit(frame, sample_weight=frame.day + 1)
    assert_same_fit(model, KMeans(3, random_state=0).fit(table, sample_weight=table.day + 1))
    assert model.feature_names_in_.tolist() == ["a", "b", "day"]
    labels = frame.assign(label=model.predict(frame)).compute().label
    np.testing.assert_array_equal(labels, model.predict(table))
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame[["b", "a", "day"]])


def test_the_patch_checks_a_frames_names_and_answers_with_numpy(table):
    frame = dd.from_pandas(table, npartitions=4)
    patch()
    try:
        model = sklearn.cluster.KMeans(3, random_state=0).fit(frame)
        assert isinstance(model.predict(frame), np.ndarray)
        with pytest.raises(ValueError, match="feature names should match"):
            model.predict(frame[["b", "a", "day"]])
    finally:
        unpatch()


QUERY_PLANNING = """
import dask, dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd
from smalt.sklearn import KMeans
dask.config.set(scheduler="synchronous")
X = np.random.default_rng(0).random((90, 4))
frame = dd.from_pandas(pd.DataFrame(X), npartitions=3)
for rows in (da.from_array(X, ((40, 0, 50), 2)), frame):
    for weights in (None, 2.0, da.from_array(X[:, 0], 25), frame[0]):
        ours, expected = (
            KMeans(3, random_state=0, max_iter=2).fit(given, sample_weight=weights)
            for given in (rows, X)
        )
        assert np.array_equal(ours.cluster_centers_, expected.cluster_centers_)
        assert isinstance(ours.labels_, da.Array)
        assert np.array_equal(dask.compute(ours.labels_)[0], expected.labels_)
        assert np.array_equal(dask.compute(ours.transform(rows))[0], expected.transform(X))
        assert np.isclose(ours.score(rows), expected.score(X))
other = dd.from_pandas(pd.DataFrame(1 - X), npartitions=3)
both = dask.compute(ours.predict(frame), ours.predict(other))
assert np.array_equal(both, [ours.predict(X), ours.predict(1 - X)])
print(da.array_expr_enabled())
"""


def test_arrays_with_query_planning():
    assert run_python("-c", QUERY_PLANNING, DASK_ARRAY__QUERY_PLANNING="True").strip() == "True"
