"""smalt.Array, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.cluster import KMeans as StockKMeans

import smalt
from smalt.sklearn import KMeans

VALUES = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


@pytest.mark.parametrize(
    "key",
    [1, -1, np.s_[1:], np.s_[:, ::2], np.s_[..., 3], np.s_[2, 1, 4], np.s_[5:], np.s_[None, :, 1]],
    ids=str,
)
def test_indexing_gives_numpy_s_views(device, key):
    part = smalt.array(VALUES, device=device)[key]
    assert (part.shape, part.device.name) == (VALUES[key].shape, device)
    assert_array_equal(part.numpy(), VALUES[key], strict=True)


def test_views_share_memory_and_outlive_their_array(device):
    array, expected = smalt.zeros((4, 3), "int32", device), np.zeros((4, 3), np.int32)
    for each in array, expected:
        each[1] = [1, 2, 3]
        each[2:] = 7
        each[1:] = each[:3]  # They overlap.
        each.reshape(-1)[:2] = each[2, 1:]
    flat = array.reshape(2, -1)
    del array
    smalt.zeros((4, 3), "int32", device)
    assert_array_equal(np.asarray(flat), expected.reshape(2, -1), strict=True)


def test_dtypes_are_kept_but_python_s_floats_are_narrow():
    given = [np.zeros(2, dtype) for dtype in ("float64", "float16", "bool", "uint8", ">i4")]
    made = [smalt.array(values, device="cpu").dtype for values in [*given, [0.5], [1], 2.0]]
    assert made == ["float64", "float16", "bool", "uint8", "int32", "float32", "int64", "float32"]
    assert smalt.zeros(np.array([2, 3]), None, "cpu").dtype == "float32"


def test_a_model_answers_in_kind(device):
    model, x = smalt.Model(5, 2, {"network": {"n_neurons": 16}}, device), VALUES[0] / 20
    y = model(smalt.array(x, device=device))
    assert isinstance(y, smalt.Array)
    assert_array_equal(y.numpy(), model(x))


def test_clustering_answers_in_kind(device):
    X = VALUES.reshape(-1, 2) ** 2
    rows, weights = (smalt.array(values, device=device) for values in (X, np.int32(X[:, 0] + 1)))
    labels = KMeans(3, init=X[:3]).fit(rows, sample_weight=weights).predict(rows)
    assert isinstance(labels, smalt.Array)
    expected = StockKMeans(3, init=X[:3]).fit(X, sample_weight=X[:, 0] + 1).labels_
    assert_array_equal(labels.numpy(), expected)
    assert isinstance(smalt.kmeans(rows, 3).labels, smalt.Array)


def test_other_libraries_share_it():
    torch = pytest.importorskip("torch")
    place = "cuda:0" if torch.cuda.is_available() else "cpu"
    array = smalt.array(VALUES, device=place)
    torch.from_dlpack(array[:, 1]).add_(100)
    assert_array_equal(array.numpy(), VALUES + 100 * (np.arange(4) == 1)[:, None])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[3], IndexError, "index 3"),
        (lambda a: a[[0, 1]], TypeError, "an index is a list"),
        (lambda a: a[::-1], ValueError, "step -1"),
        (lambda a: a[:, 0].copy_from(1), ValueError, "has gaps"),
        (lambda a: a.copy_from(a[0]), ValueError, r"\(4, 5\).* does not fit"),
        (lambda a: a.copy_from(np.ones(7)), ValueError, r"\(7,\)"),
        (lambda a: a.copy_from(smalt.array(VALUES, device="emu")), ValueError, "is on emu"),
        (lambda a: a[0, 0, 0] == 0, TypeError, "no comparisons"),
        (lambda a: a.reshape(7), ValueError, "size 60"),
        (lambda a: smalt.zeros((2, -1)), ValueError, "shape is"),
        (lambda a: smalt.zeros((2**40, 2**40)), ValueError, "shape is"),
        (lambda a: smalt.array(["a"]), TypeError, "not supported"),
        (lambda a: smalt.array(np.ma.masked_less(VALUES, 1)), ValueError, "masked"),
    ],
)
def test_misuse_is_named_and_changes_nothing(call, error, message):
    array = smalt.array(VALUES, device="cpu")
    with pytest.raises(error, match=message):
        call(array)
    assert_array_equal(array.numpy(), VALUES)
