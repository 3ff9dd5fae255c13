"""What the SYCL tests share."""

import os
import subprocess
import sys

import pytest

from smalt import _core
from smalt._oneapi import built_release, record_path

# Once the module is built, a missing device is a failure.
needs_sycl = [
    pytest.mark.sycl,
    pytest.mark.skipif(built_release() is None, reason="run `smalt install-sycl` first"),
]


def tile_variant(found):
    """That of the tuned kernels on a SYCL device, by the matrix units that it lists."""
    units = dict(_core.device_details(found))["matrix units"]
    return "sub-group" if units == "none" else "xmx" if "float16 and" in units else "amx"


def has_sycl_tiles(found):
    """Whether it has the kernels that need matrix units. A CPU without any runs them for tests."""
    return found.name.startswith("sycl") and (
        found.kind == "cpu" or tile_variant(found) != "sub-group"
    )


def compiler():
    return record_path().read_text().splitlines()[1]


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done
