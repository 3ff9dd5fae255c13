"""The emulator cannot run CUDA's tuned kernels, so compute-sanitizer checks their accesses."""

import shutil
import subprocess
import sys

import pytest

from networks import every_kernel
from smalt._devices import resolve_device


@pytest.mark.huge
@pytest.mark.parametrize("name", every_kernel.CASES)
def test_kernels_stay_within_their_memory(name, device):
    if not device.startswith("cuda") or int(resolve_device(device).architecture[3:]) < 80:
        pytest.skip(f"{device} has no such kernels")
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not installed")
    program = [sys.executable, every_kernel.__file__, device, name]
    result = subprocess.run(
        ["compute-sanitizer", "--error-exitcode=1", *program], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ERROR SUMMARY: 0 errors" in result.stdout
    for kernel in every_kernel.CASES[name].kernels.split():
        assert kernel in result.stdout
