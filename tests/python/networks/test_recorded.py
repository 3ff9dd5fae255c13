"""Smalt reproduces values recorded from tiny-cuda-nn; see tests/data/tcnn."""

import json

import numpy as np
import pytest

from networks.support import DATA, NativeModule, error, is_emulated

CASES = json.loads((DATA / "tcnn" / "cases.json").read_text())
VALUES = np.load(DATA / "tcnn" / "values.npz")


def noise(count, seed):
    mixed = np.arange(count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = (mixed ^ mixed >> np.uint32(shift)) * np.uint32(factor)
    return (mixed >> np.uint32(21)).astype(np.float32) / 1024 - 1


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    case = CASES[name]
    if is_emulated(device) and case["n_params"] > 1e6:
        pytest.skip("the emulator keeps a record for every word of memory")
    network, outputs = case.get("network"), case["n_output_dims"]
    module = NativeModule(
        device,
        case["n_input_dims"],
        outputs if network else None,
        case["encoding"],
        network,
        "float16" if network else "float32",
    )
    assert (module.native.n_params, module.native.n_output_dims) == (case["n_params"], outputs)

    x, tolerance = VALUES[f"{name}/x"], case["tolerance"]
    params = np.float32(case["param_scale"]) * noise(case["n_params"], 1)
    assert error(module.forward(x, params), VALUES[f"{name}/y"]) <= tolerance["y"]
    dx, dp = module.backward(x, params, noise(len(x) * outputs, 2).reshape(len(x), outputs))
    assert error(dx, VALUES[f"{name}/dx"]) <= tolerance["dx"]
    if case["n_params"]:
        sample = dp[VALUES[f"{name}/dp_index"]]
        assert error(sample, VALUES[f"{name}/dp_value"]) <= tolerance["dp"]
        initial = module.native.initial_params(1337)
        assert error(initial[:8], VALUES[f"{name}/init_head"]) < 1e-6
        assert error(initial[-8:], VALUES[f"{name}/init_tail"]) < 1e-6
