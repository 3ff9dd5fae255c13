"""SYCL devices, and what Smalt does with a GPU that the CPU device imitates."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import images

import smalt
from kmeans.support import assert_exact, blobs
from networks import reference
from networks.support import (
    IDENTITY,
    TOLERANCE,
    NativeModule,
    check_model,
    config,
    error,
    mlp,
    uniform,
)
from smalt._devices import resolve_device
from smalt._interop import to_device, to_numpy
from smalt.cli import main
from smalt.sklearn import KMeans
from sycl.support import has_sycl_tiles, needs_sycl, python, tile_variant

pytestmark = needs_sycl

TESTS = Path(__file__).parents[1]
PYTHONPATH = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))


def test_it_is_listed_with_a_gpu_s_limits(capsys):
    assert main(["devices", "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    (device,) = (found for found in listing["devices"] if found["name"] == "sycl:0")
    assert {"platform", "driver", "compiler", "matrix units"} <= device["details"].keys()
    assert 0 < device["scratchpad_bytes"] <= 64 << 10
    assert device["kind"] == "gpu" or listing["auto"] != "sycl:0"


def test_it_works_after_pytorch_has_loaded_the_system_s_libstdcxx():
    code = """
import torch, numpy, smalt
print(smalt.Model(2, 1, {}, "sycl")(numpy.zeros((3, 2))).shape)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libstdc++" in line})
"""
    shape, library = python("-c", code, LD_PRELOAD="", LD_LIBRARY_PATH="").stdout.splitlines()
    assert shape == "(3, 1)"
    assert "dpcpp" not in library


def test_a_forked_child_is_told_to_spawn():
    code = """
import os, smalt
smalt.Model(2, 1, {}, "sycl")
if os.fork() == 0:
    try:
        smalt.Model(2, 1, {}, "sycl")
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "use the 'spawn' method" in python("-c", code).stdout


def tiled_kernels(report):
    """Those that ran on the unit that the device lists."""
    variant = tile_variant(resolve_device("sycl"))
    return {k.name.partition("<")[0] for k in report.kernels if k.variant == variant}


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_tiles_run_networks_of_every_shape(precision):
    with smalt.profile() as report:
        for network in mlp(48, 2), mlp(400, 2), mlp(70, 2, skip_connections=[1], use_biases=True):
            check_model(20, 3, config(network), "sycl", precision, 200)
    wanted = {"intel::MlpForward", "intel::MlpBackward"}
    if has_sycl_tiles(resolve_device("sycl")):
        wanted |= {"intel::TileGemm", "intel::MlpJets"}
    assert tiled_kernels(report) >= wanted


def test_an_ensemble_of_more_members_than_groups_is_one_launch():
    found, network = resolve_device("sycl"), mlp(16, 1, activation="Tanh", use_biases=True)
    if not has_sycl_tiles(found):
        pytest.skip(f"{found} has no kernel over jets")
    module = NativeModule("sycl", 3, 2, IDENTITY, network, "float32")
    expected, members = reference.Network(3, 2, IDENTITY, network), 4 * found.compute_units + 3
    x, params = uniform(members * 150, 3), uniform(members, expected.n_params) - 0.5
    upstream = uniform(len(x), 2, seed=1)
    gradients = [to_device(np.full_like(like, np.nan), found) for like in (x, params)]
    with smalt.profile() as report:
        module.native.backward(
            *(to_device(a, found) for a in (x, params, upstream)), *gradients, []
        )
    assert [kernel.launches for kernel in report.kernels if "MlpJets" in kernel.name] == [1]
    leaves = [torch.from_numpy(values).double().requires_grad_() for values in (x, params)]
    y = torch.cat(list(map(expected, leaves[0].chunk(members), leaves[1])))
    wanted = torch.autograd.grad(y, leaves, torch.from_numpy(upstream).double())
    for ours, theirs in zip(gradients, wanted, strict=True):
        assert error(to_numpy(ours), theirs) < TOLERANCE["float32"]


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "k"), [(8, 70), (50, 17)])
def test_a_batch_shares_the_launches_of_its_search(columns, k):
    X = np.stack([blobs(700, columns, np.float32, seed=seed) for seed in range(3)])
    init = X[:, :k].copy()
    init[1, -2:] = 1000  # Empty clusters.
    with smalt.use_device("sycl"), smalt.profile() as report:
        fit = smalt.kmeans(X, k, init=init, max_iter=3)
    assert tiled_kernels(report) == {"intel::Search"}
    assert sum(kernel.launches for kernel in report.kernels if "::Search<" in kernel.name) == 4
    with smalt.use_device("cpu"):
        expected = smalt.kmeans(X, k, init=init, max_iter=3)
    np.testing.assert_array_equal(fit.centroids, expected.centroids)
    for problem, rows in enumerate(X):
        assert_exact(rows, fit.centroids[problem], fit.labels[problem])


def test_the_largest_allocation_cuts_a_fit_and_refuses_an_array():
    code = """
import numpy as np, pytest, smalt
from kmeans.support import assert_exact

with pytest.raises(MemoryError, match="130 MiB in one piece: its largest allocation is 128 MiB"):
    smalt.zeros(130 << 18, device="sycl")
X = np.random.default_rng(0).random((70_000, 500), np.float32)
with smalt.use_device("sycl"):
    fit = smalt.kmeans(X, 2, init=X[:2], max_iter=1)
assert_exact(X[::100], fit.centroids, fit.labels[::100])
"""
    limited = {
        "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
        "CL_CONFIG_CPU_FORCE_MAX_MEM_ALLOC_SIZE": "128MB",
    }
    python("-c", code, **limited, PYTHONPATH=PYTHONPATH)


@pytest.mark.slow
def test_fit_image_gives_the_cpu_s_picture(tmp_path, capsys):
    Image.open(Path(images.__path__[0]) / "china.jpg").resize((160, 107)).save(tmp_path / "in.png")
    quality, drawn = {}, {}
    for device in ("cpu", "sycl"):
        output = tmp_path / f"{device}.png"
        options = ["--steps", "100", "--batch", "4096", "--device", device]
        assert main(["fit-image", str(tmp_path / "in.png"), "-o", str(output), *options]) == 0
        quality[device] = float(re.search(r"PSNR (\S+) dB", capsys.readouterr().out)[1])
        drawn[device] = np.asarray(Image.open(output), float)
    assert quality["cpu"] > 30
    assert abs(quality["sycl"] - quality["cpu"]) < 1
    assert np.abs(drawn["sycl"] - drawn["cpu"]).mean() < 0.02 * 255


def test_the_environment_variable_gives_the_cpu_s_clustering(monkeypatch):
    X, fits = blobs(5000, 24, np.float32), {}
    for device in ("cpu", "sycl"):
        monkeypatch.setenv("SMALT_DEVICE", device)
        with smalt.profile() as report:
            fits[device] = KMeans(150, random_state=0).fit(X)
        assert {kernel.device.partition(":")[0] for kernel in report.kernels} == {device}
    np.testing.assert_array_equal(fits["sycl"].labels_, fits["cpu"].labels_)
    np.testing.assert_array_equal(fits["sycl"].cluster_centers_, fits["cpu"].cluster_centers_)


@pytest.fixture
def arc_a():
    """Variables under which the only GPU is the CPU device, as an Arc A-series card."""
    return {
        "SMALT_SYCL_IMITATE": "dg2",
        "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "SMALT_DEVICE": "",
        "PYTHONPATH": PYTHONPATH,
    }


def test_only_an_explicit_choice_refuses_float64(arc_a):
    code = """
import numpy as np, pytest, smalt
from smalt.sklearn import KMeans

def devices_used(X):
    with smalt.profile() as report:
        KMeans(3, max_iter=2).fit(X)
    return {kernel.device for kernel in report.kernels}

X = np.random.default_rng(0).random((100, 3))
with smalt.use_device("auto"):
    smalt._clustering._WORTH_A_GPU = 0
    assert devices_used(X) == {"cpu"}
    assert devices_used(np.float32(X)) == {"sycl:0"}
with smalt.use_device("sycl"), pytest.raises(ValueError, match="has no float64"):
    devices_used(X)
"""
    python("-c", code, **arc_a)


def test_failing_xmx_falls_back_to_sub_groups_of_eight_with_one_warning(arc_a):
    code = """
import numpy as np, smalt, warnings
from kmeans.support import assert_exact, blobs
from networks.support import check_model, config, mlp
from smalt.sklearn import KMeans

warnings.simplefilter("always")
with smalt.use_device("sycl"), smalt.profile() as report:
    for precision in ("float16", "bfloat16"):
        check_model(27, 5, config(mlp(41, 2, use_biases=True)), "auto", precision, 333)
    X = blobs(2000, 30, np.float32)
    model = KMeans(150, init=X[:150], max_iter=3).fit(X)
    assert_exact(X, model.cluster_centers_, model.labels_)
print(*(kernel.name for kernel in report.kernels))
"""
    done = python("-c", code, **arc_a)
    assert done.stderr.count("matrix units of sycl:0 failed a self-check") == 1
    for kernel in ("MlpForward", "MlpBackward", "Search"):
        assert f"{kernel}<intel::Fma<8>" in done.stdout
