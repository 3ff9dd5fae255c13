"""A pytest plug-in that puts Smalt under scikit-learn's own tests, and counts who did the work."""

import json
import os
from collections import Counter

import sklearn.cluster
from scipy.sparse import issparse
from sklearn.cluster import _kmeans

import smalt.sklearn
from smalt import _core

counts = Counter()


class CountingCore(_core.KMeans):
    def fit(self, *arguments):
        result = super().fit(*arguments)
        counts["native fits"] += 1
        return result


def counting_fit(self, X, y=None, sample_weight=None, *, fit=smalt.sklearn.KMeans.fit):
    fit(self, X, y, sample_weight)
    counts["sparse fits" if issparse(X) else "dense fits"] += 1
    return self


_core.KMeans = CountingCore
smalt.sklearn.KMeans.fit = counting_fit
for module in (sklearn.cluster, _kmeans):
    module.KMeans = smalt.sklearn.KMeans
    module.kmeans_plusplus = smalt.sklearn.kmeans_plusplus


def pytest_collection_finish(session):
    counts["collected"] = len(session.items)


def pytest_runtest_logreport(report):
    counts["passed"] += report.when == "call" and report.passed


def pytest_sessionfinish():
    with open(os.environ["COUNTS_FILE"], "w") as file:
        json.dump(counts, file)
