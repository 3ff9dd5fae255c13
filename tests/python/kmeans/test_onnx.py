"""Fitted estimators export through skl2onnx, and ONNX Runtime gives their answers."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kmeans.support import blobs
from smalt.sklearn import KMeans, MiniBatchKMeans, SphericalKMeans

# A release of skl2onnx may fail to import under a later scikit-learn.
skl2onnx = pytest.importorskip("skl2onnx", exc_type=ImportError)
onnxruntime = pytest.importorskip("onnxruntime")


def assert_exports(model, X, tolerance, **options):
    graph = skl2onnx.to_onnx(model, X[:1], **options).SerializeToString()
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    labels, distances = session.run(None, {"X": X})
    np.testing.assert_array_equal(labels, model.predict(X))
    assert distances.dtype == X.dtype
    np.testing.assert_allclose(distances, model.transform(X), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("offset", [0, 10_000])
@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans, SphericalKMeans])
def test_the_graph_predicts_and_transforms(kind, offset, dtype):
    X = blobs(200, 5, dtype) + offset
    model = kind(6, random_state=0).fit(X)
    assert_exports(model, np.r_[X, model.cluster_centers_, 0 * X[:1]], 1e-6)


@pytest.mark.parametrize("opset", [None, 12])
def test_a_pipeline_exports(opset):
    X = blobs(100, 3, np.float32)
    pipeline = make_pipeline(StandardScaler(), KMeans(4, random_state=0)).fit(X)
    assert_exports(pipeline, X, 1e-5, target_opset=opset)
