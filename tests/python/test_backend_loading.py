"""Back ends from outside. `make test-backend` runs the device-generic tests on the example."""

import subprocess
from pathlib import Path

import pytest

import smalt
from kmeans.support import run_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend"

USE = """
import numpy as np, smalt
x = np.random.default_rng(0).random((100, 2), np.float32)
losses = []
for device in ("toy", "cpu"):
    model = smalt.Model(2, 2, {"encoding": {"otype": "HashGrid", "n_levels": 2}}, device, "float32")
    losses.append([float(model.train_step(x, x)) for _ in range(3)])
np.testing.assert_allclose(*losses, rtol=1e-4)
assert smalt.Model(1, 1, {}).device.name != "toy"
"""


def test_the_example_builds_against_the_installed_package_and_trains(tmp_path):
    prefix = f"-DCMAKE_PREFIX_PATH={smalt.__path__[0]}"
    unoptimised = ["-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG="]
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", tmp_path, prefix, *unoptimised], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    run_python("-c", USE, SMALT_BACKEND_PATH=str(tmp_path))


def test_the_installed_interfaces_include_only_what_is_installed():
    include = Path(smalt.__path__[0], "include")
    unit = "".join(f'#include "{path}"\n' for path in include.glob("smalt/backend/*.hpp"))
    assert "tuned_kmeans.hpp" in unit
    command = [
        "c++",
        "-std=c++20",
        "-M",
        "-xc++",
        "-",
        f"-I{include}",
        f"-I{include}/smalt/portable",
    ]
    subprocess.run(command, input=unit, text=True, stdout=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            'extern "C" int smalt_interface_version() { return 999; }',
            "was built for interface version 999, but this Smalt has",
        ),
        ("", "has no function smalt_interface_version"),
    ],
)
def test_a_module_that_does_not_fit_is_explained_and_harms_no_other(source, message, tmp_path):
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "smalt_backend_odd.so"]
    subprocess.run(command, input=source, text=True, check=True)
    listing = run_python("-m", "smalt", "devices", "--json", SMALT_BACKEND_PATH=str(tmp_path))
    assert message in listing
    assert '"cpu"' in listing
