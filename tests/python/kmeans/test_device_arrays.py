"""PyTorch's and CuPy's arrays, used where they are."""

import numpy as np
import pytest

import smalt
from kmeans.support import assert_exact, blobs
from smalt import _core, _interop
from smalt.sklearn import KMeans, kmeans_plusplus

torch = pytest.importorskip("torch")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("columns", [3, 20])
def test_16_bit_rows_equal_their_float32_values(on_device, dtype, columns):
    narrow = torch.from_numpy(blobs(150, columns, np.float32)).to(getattr(torch, dtype))
    rows = _core.Array.empty(_core.find_device(on_device), narrow.shape, dtype)
    rows.copy_from(_interop.borrow(narrow, "X"))
    ours, expected = (
        KMeans(4, max_iter=4, random_state=0).fit(X) for X in (rows, narrow.float().numpy())
    )
    np.testing.assert_array_equal(ours.cluster_centers_, expected.cluster_centers_, strict=True)
    np.testing.assert_array_equal(_interop.to_numpy(ours.predict(rows)), expected.labels_)


def test_a_host_tensor_is_answered_with_a_tensor():
    X = torch.from_numpy(blobs(50, 3, np.float32)).requires_grad_()
    model = KMeans(3, random_state=0).fit(X)
    assert torch.equal(model.predict(X), torch.from_numpy(model.labels_))


@needs_cuda
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int16"])
@pytest.mark.parametrize("columns", [3, 40])
def test_cuda_tensors_on_the_current_stream(dtype, columns):
    with torch.cuda.stream(torch.cuda.Stream()):
        X = torch.from_numpy(9 * blobs(3000, 2 * columns)).cuda().to(getattr(torch, dtype))[:, ::2]
        weights = torch.rand(len(X), device="cuda")
        model = KMeans(20, init=X[:20]).fit(X, sample_weight=weights)
        labels, distances = model.predict(X), model.transform(X)
        seeds, indices = kmeans_plusplus(X, 5, random_state=0)
    wide = np.float64 if dtype in ("float64", "int16") else np.float32
    host = X.double().cpu().numpy().astype(wide)
    with smalt.use_device("cpu"):
        expected = KMeans(20, init=host[:20]).fit(host, sample_weight=weights)
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
    assert labels.device == distances.device == X.device
    np.testing.assert_array_equal(labels.cpu(), model.labels_)
    np.testing.assert_allclose(distances.cpu(), expected.transform(host), rtol=1e-6)
    np.testing.assert_array_equal(seeds, host[indices])


@needs_cuda
def test_a_16_bit_tensor_is_not_widened():
    X = torch.randn(500_000, 128, device="cuda", dtype=torch.bfloat16)
    device = _core.find_device("cuda:0")
    _core.reset_peak_memory(device)
    torch.cuda.reset_peak_memory_stats()
    before = _core.memory_stats(device).in_use + torch.cuda.memory_allocated()
    KMeans(64, max_iter=2).fit(X)
    peak = _core.memory_stats(device).peak_in_use + torch.cuda.max_memory_allocated()
    assert peak - before < 1.5 * X.nbytes  # A float32 copy alone would be 2.


@needs_cuda
def test_bad_cuda_tensors():
    X = torch.rand(30, 3, device="cuda")
    model = KMeans(2).fit(X)
    for bad, words in [(X[0], "2D"), (X[:0], "0 sample"), (X[:, :2], "features"), (X / 0, "inf")]:
        with pytest.raises(ValueError, match=words):
            model.predict(bad)
    for bad, words in [(X[1:, 0], "shape"), (X[:, 0] * 0, "non-zero"), (X[:, 0] / 0, "inf")]:
        with pytest.raises(ValueError, match=words):
            model.fit(X, sample_weight=bad)


@needs_cuda
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    host = blobs(3000, 20, np.float32)
    X = cupy.asarray(host)
    model = KMeans(7, init=lambda rows, k, random_state: rows[:k], n_init=1)
    distances = model.fit_transform(X, sample_weight=cupy.arange(len(X)))
    assert isinstance(distances, cupy.ndarray)
    assert_exact(host, model.cluster_centers_, model.predict(X).get())
    np.testing.assert_array_equal(model.predict(X[::-1]).get(), model.labels_[::-1])
    seeds, indices = kmeans_plusplus(X, 5)
    np.testing.assert_array_equal(seeds, host[indices])
