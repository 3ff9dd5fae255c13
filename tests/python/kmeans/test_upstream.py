"""scikit-learn's installed test_k_means.py, against Smalt."""

import json
import os
from pathlib import Path

import pytest
import sklearn

import smalt
from kmeans.support import run_python


@pytest.mark.parametrize("on", ["cpu", "gpu"])
def test_the_tests_of_scikit_learn_pass_natively(on, tmp_path, capsys):
    device = next((found.name for found in smalt.devices() if found.kind == on), None)
    if device is None:
        pytest.skip("there is no GPU")
    path = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    run_python(
        *("-m", "pytest", "-q", "-p", "kmeans.upstream_plugin", "-p", "no:cacheprovider"),
        *("--pyargs", "sklearn.cluster.tests.test_k_means"),
        # New in 1.10: it asserts that scikit-learn's own loop ran, so no replacement can pass.
        *("-k", "not test_kmeans_blas_limited_in_openmp_loop"),
        cwd=tmp_path,
        PYTHONPATH=os.pathsep.join(map(os.path.abspath, os.pathsep.join(path).split(os.pathsep))),
        COUNTS_FILE=str(tmp_path / "counts.json"),
        SKLEARN_RUN_FLOAT32_TESTS="1",
        SMALT_DEVICE=device,
        SMALT_STRICT="0",
    )
    counts = json.loads((tmp_path / "counts.json").read_text())
    with capsys.disabled():
        print(f"\nscikit-learn {sklearn.__version__}'s test_k_means.py on {device}: {counts}")
    assert counts["passed"] == counts["collected"] > 250
    for call, least in {
        "KMeans.fit": 100,
        "MiniBatchKMeans.fit": 50,
        "MiniBatchKMeans.partial_fit": 100,
    }.items():
        assert counts[f"{call}, native"] == counts[f"{call}, dense"] > least
