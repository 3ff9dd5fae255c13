"""A kernel that the processor stops is an error, and the device goes on working."""

import platform
import signal
import subprocess
import sys

import numpy as np
import pytest

import smalt

KERNELS = """
struct Divide {
  smalt::View<int> x;
  void operator()(smalt::Group& group) const {
    for (auto i : group.items(x.size())) {
      const int divisor = x[i];
      x[i] = 12 / divisor;
    }
  }
};
inline int descend(int depth) {
  volatile char room[4000] = {};
  return depth == 0 ? 0 : descend(depth - 1) + room[0];
}
struct Recurse {
  smalt::View<int> x;
  void operator()(smalt::Group& group) const { for (auto i : group.items(1)) x[i] = descend(x[i]); }
};
struct Wild {
  smalt::View<int> x;
  void operator()(smalt::Group&) const { *reinterpret_cast<volatile int*>(x.size() * 8) = 0; }
};
"""
traps_division = pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm's division gives 0")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("traps") / "traps.hpp"
    file.write_text(KERNELS)
    return file


@traps_division
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cpu", "Divide divides an integer by zero"),
        ("emu", r"(?s)division by zero in kernel Divide.*tile \(2, 0\) of group 0.*traps.hpp:6"),
    ],
)
def test_division_by_zero(name, message, path):
    divide, good = smalt.load_kernel(path, "Divide"), np.array([1, 2, 3, 4], np.int32)
    with smalt.use_emulator("4x1", seed=0), smalt.use_device(name):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=message):
                divide(np.array([1, 2, 0, 4], np.int32))
        divide(good)
    assert good.tolist() == [12, 6, 4, 3]


def test_a_stack_overflow_and_a_wild_pointer(path):
    recurse, shallow = smalt.load_kernel(path, "Recurse"), np.array([10], np.int32)
    with smalt.use_emulator():
        for _ in range(2):
            with pytest.raises(RuntimeError, match="stack overflow in kernel Recurse"):
                recurse(np.array([10_000], np.int32))
        with pytest.raises(RuntimeError, match="follows a pointer to 0x8"):
            smalt.load_kernel(path, "Wild")(shallow)
        recurse(shallow)
    assert shallow[0] == 0


def test_a_crash_elsewhere_is_still_a_crash():
    code = """
import ctypes, resource, smalt
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
smalt.Model(1, 1, {"network": {"n_neurons": 16, "n_hidden_layers": 1}}, "emu")([[0.5]])
ctypes.string_at(8)
"""
    done = subprocess.run([sys.executable, "-Xfaulthandler", "-c", code], capture_output=True)
    assert done.returncode == -signal.SIGSEGV
    assert b"in string_at" in done.stderr
