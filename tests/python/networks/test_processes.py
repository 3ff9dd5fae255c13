"""What is decided once for a process: the instruction set, threads, tracing and back ends."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import smalt

ROOT = Path(__file__).parents[3]
WIDEST_FIRST = ["amx", "avx512bf16", "avx512", "avx2", "generic"]
NARROWER = WIDEST_FIRST[WIDEST_FIRST.index(smalt.devices()[0].architecture) + 1 :]

TRAIN = """
import hashlib, os, numpy as np, smalt
model = smalt.Model(2, 3, {"encoding": {"otype": "Grid", "log2_hashmap_size": 10},
                           "network": {"n_neurons": 32, "n_hidden_layers": 2}}, "cpu")
x = np.random.default_rng(0).random((20_000, 5), np.float32)
model.train_step(x[:, :2], x[:, 2:])
if os.environ.get("FORK") and os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
loss = model.train_step(x[:, :2], x[:, 2:])
print(hashlib.sha256(model.params).hexdigest(), float(loss))
"""


def run(*command, **variables):
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


@pytest.mark.parametrize("name", NARROWER)
def test_each_instruction_set_passes_the_numerical_tests(name):
    listing = run(sys.executable, "-m", "smalt", "devices", SMALT_CPU_ISA=name).stdout
    assert f"({name})" in listing
    files = [
        Path(__file__).with_name(f"test_{part}.py") for part in ("mlp", "recorded", "optimizers")
    ]
    run(sys.executable, "-m", "pytest", "-q", "--device", "cpu", *files, SMALT_CPU_ISA=name)


def test_a_set_that_was_not_built_has_its_kernels_compiled_with_a_warning(tmp_path):
    left_out = shutil.ignore_patterns("smalt_cpu_*", "include", "__pycache__")
    shutil.copytree(smalt.__path__[0], tmp_path / "smalt", ignore=left_out)
    code = "import numpy as np, smalt; c = np.eye(3); print(smalt.Codebook(c).search(c[::-1])[1].T)"
    result = run(
        *(sys.executable, "-c", code),
        PYTHONPATH=str(tmp_path),
        SMALT_DEVICE="cpu",
        SMALT_CPU_ISA="generic",
    )
    assert result.stdout == "[[2 1 0]]\n"
    assert result.stderr.count("has no generic kernels") == 1


@pytest.mark.parametrize("portable", ["0", "1"])
def test_the_same_bits_whatever_the_threads_and_after_a_fork(portable):
    results = {
        run(
            sys.executable, "-c", TRAIN, SMALT_PORTABLE=portable, SMALT_NUM_THREADS=n, FORK=f
        ).stdout
        for n, f in (("1", ""), ("7", ""), ("3", "1"))
    }
    assert len(results) == 1


def test_tracing_shows_each_launch_and_its_variant():
    tuned = run(sys.executable, "-c", TRAIN, SMALT_TRACE="1").stderr
    assert "cpu: cpu::FusedMlp [fused" in tuned
    assert "nn::AdamStep [portable]" in tuned
    portable = run(sys.executable, "-c", TRAIN, SMALT_TRACE="1", SMALT_PORTABLE="1").stderr
    assert "linalg::PortableGemm [portable]" in portable
    assert "[fused" not in portable


def test_importing_smalt_loads_neither_torch_nor_scikit_learn():
    script = "import smalt, sys; print({'torch', 'sklearn', 'PIL', 'rich'} & set(sys.modules))"
    assert run(sys.executable, "-c", script).stdout == "set()\n"


def test_the_cpp_example_builds_against_the_installed_package_and_learns(tmp_path):
    prefix = f"-DCMAKE_PREFIX_PATH={smalt.__path__[0]}"
    run("cmake", "-S", ROOT / "examples" / "swiftnet", "-B", tmp_path, prefix)
    run("cmake", "--build", tmp_path)
    losses = [float(line.split()[-1]) for line in run(tmp_path / "swiftnet").stdout.splitlines()]
    variance_of_the_targets = 7 / 144  # What predicting their mean would score.
    assert losses[-1] < variance_of_the_targets / 4 < losses[0]
