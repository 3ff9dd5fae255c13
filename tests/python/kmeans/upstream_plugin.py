"""A pytest plug-in that puts Smalt under scikit-learn's own tests, and counts who did the work."""

import json
import os
from collections import Counter
from functools import wraps

import sklearn.cluster
from scipy.sparse import issparse
from sklearn.cluster import _kmeans

import smalt.sklearn
from smalt import _core

counts = Counter()


def counting(method, name):
    @wraps(method)
    def counted(self, X, *arguments, **options):
        result = method(self, X, *arguments, **options)
        counts[name.format("sparse" if issparse(X) else "dense")] += 1
        return result

    return counted


for kind, methods in {"KMeans": ["fit"], "MiniBatchKMeans": ["fit", "partial_fit"]}.items():
    core, estimator = getattr(_core, kind), getattr(smalt.sklearn, kind)
    native = {name: counting(getattr(core, name), f"{kind}.{name}, native") for name in methods}
    setattr(_core, kind, type(kind, (core,), native))
    for name in methods:
        setattr(estimator, name, counting(getattr(estimator, name), f"{kind}.{name}, {{}}"))
for module in (sklearn.cluster, _kmeans):
    module.KMeans = smalt.sklearn.KMeans
    module.MiniBatchKMeans = smalt.sklearn.MiniBatchKMeans
    module.kmeans_plusplus = smalt.sklearn.kmeans_plusplus


def pytest_collection_finish(session):
    counts["collected"] = len(session.items)


def pytest_runtest_logreport(report):
    counts["passed"] += report.when == "call" and report.passed


def pytest_sessionfinish():
    with open(os.environ["COUNTS_FILE"], "w") as file:
        json.dump(counts, file)
