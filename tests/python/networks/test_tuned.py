"""Ordinary models run on their back end's tuned kernels."""

import numpy as np
import pytest

import smalt
from networks.support import IDENTITY, NativeModule, config, grid, mlp, uniform
from smalt._devices import resolve_device


@pytest.fixture
def backend(device, monkeypatch):
    monkeypatch.setattr("smalt.settings.portable", False)
    found = resolve_device(device)
    name = found.name.partition(":")[0]
    if name not in ("cpu", "cuda", "sycl") or (name == "cuda" and int(found.architecture[3:]) < 80):
        pytest.skip(f"{device} has no fused MLP")
    return name


def launches(report, name, variants):
    return sum(k.launches for k in report.kernels if name in k.name and k.variant in variants)


def assert_fused(report, backend):
    """Once in each direction, with nothing left to the layer-by-layer kernels."""
    if backend == "cpu":
        variants = ("fused", "fused bf16", "fused amx", "fused plain-tiles")
        assert launches(report, "FusedMlp", variants) == 2, report
    else:
        variants = {"cuda": ("wgmma", "mma.sync"), "sycl": ("xmx", "amx", "sub-group")}[backend]
        assert launches(report, "MlpForward", variants) == 1, report
        assert launches(report, "MlpBackward", variants) == 1, report
    assert not [k.name for k in report.kernels if "Activate" in k.name or "Gemm" in k.name]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "encoding", [IDENTITY, grid(16, per_level_scale=1.3)], ids=["bare", "grid"]
)
def test_a_model_is_fused(encoding, precision, backend, device):
    model = smalt.Model(3, 4, config(mlp(64, 2), encoding), device, precision)
    x = uniform(1000, 3)
    with smalt.profile() as report:
        model.train_step(x, uniform(1000, 4))
        model(x)
    assert_fused(report, backend)


@pytest.mark.parametrize("gradient", [1e-12, 1e8])
def test_a_module_is_fused_with_float32_arrays(gradient, backend, device):
    """Its inputs are a new grid's features, or zeros."""
    module = NativeModule(device, 32, 3, None, mlp(64, 2), "float16")
    params = np.array(module.native.initial_params(1))
    x = (uniform(1000, 32) - 0.5) * np.float32(1e-4)
    x[::7] = 0
    with smalt.profile() as report:
        module.forward(x, params)
        module.backward(x, params, np.full((1000, 3), gradient))
    assert_fused(report, backend)


@pytest.mark.parametrize("dims", [2, 3])
def test_a_grid_runs_on_tuned_kernels(dims, backend, device):
    module = NativeModule(device, dims, None, grid(), None, "float32")
    params, x = uniform(module.native.n_params), uniform(1000, dims)
    with smalt.profile() as report:
        module.backward(x, params, module.forward(x, params))
    ran = {(k.name, k.variant): k.launches for k in report.kernels if "Grid" in k.name}
    forward, slopes, scatter = (
        f"nn::Grid{task}<0, {dims}, 2>" for task in ("Forward", "InputGradient", "Scatter")
    )
    wanted = {
        "cpu": {("cpu::BlockedGrid", "vector"): 3},
        "cuda": {
            (forward, "paired lanes"): 1,
            (slopes, "paired lanes"): 1,
            (scatter, "vector atomics"): 1,
        },
        # It has the portable kernels, fixed to the grid's shape.
        "sycl": {(name, "portable"): 1 for name in (forward, slopes, scatter)},
    }
    assert ran == wanted[backend]
