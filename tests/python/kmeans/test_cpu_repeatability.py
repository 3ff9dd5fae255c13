"""What a process fixes at its start must not change the answer."""

import itertools

import smalt
from kmeans.support import run_python

FIT_AND_DIGEST = """
import hashlib, numpy as np
from smalt.sklearn import KMeans
X = np.random.default_rng(0).standard_normal((30_000, 21), np.float32)
model = KMeans(40, max_iter=8, {arguments}).fit(X)
print(hashlib.sha256(model.cluster_centers_.tobytes() + model.labels_.tobytes()).hexdigest())
print({inertia})
"""


def test_the_thread_count_changes_no_bit():
    script = FIT_AND_DIGEST.format(arguments="random_state=0", inertia="model.inertia_")
    results = {run_python("-c", script, SMALT_DEVICE="cpu", SMALT_NUM_THREADS=n) for n in "15"}
    assert len(results) == 1


def test_every_instruction_set_gives_the_same_clustering():
    widest_first = ["amx", "avx512bf16", "avx512", "avx2", "generic"]
    usable = itertools.dropwhile(smalt.devices()[0].architecture.__ne__, widest_first)
    script = FIT_AND_DIGEST.format(arguments="init=X[:40]", inertia="")
    results = {run_python("-c", script, SMALT_DEVICE="cpu", SMALT_CPU_ISA=name) for name in usable}
    assert len(results) == 1
