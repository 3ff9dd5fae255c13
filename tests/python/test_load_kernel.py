"""Custom operators: reading the file, checking arguments, compiling and caching."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalt
from smalt._interop import to_device, to_numpy

EXAMPLES = Path(__file__).parents[2] / "examples"
vincr = smalt.load_kernel(EXAMPLES / "vincr.hpp")
vvadd = smalt.load_kernel(EXAMPLES / "vvadd.hpp")
CALL = "void operator()(smalt::Group& group) const"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, name=None):
        (tmp_path / "mine.hpp").write_text(text)
        return smalt.load_kernel(tmp_path / "mine.hpp", name)

    return write_and_load


def floats(size=4):
    return np.arange(size, dtype=np.float32)


def test_overlapping_arguments_stay_so(device):
    x = floats(12)
    with smalt.use_device(device):
        vvadd(x[:8], x[:8], x[:8])
        vvadd(x[1:5], x[:4], x[8:])
    assert_array_equal(x, [0, 2, 4, 6, 8, 10, 12, 14, 2, 6, 10, 14])


def test_a_race_through_overlapping_arguments_is_found():
    x = floats(9)
    with smalt.use_emulator("2x2"), pytest.raises(RuntimeError, match="data race"):
        vvadd(x[1:], floats(8), x[:8])


def test_a_kernel_runs_where_its_arrays_are(device):
    with smalt.use_device(device) as found:
        resident, result = to_device(floats(), found), np.empty(4, np.float32)
    with smalt.use_device("cpu"), smalt.profile() as report:
        vincr(resident)
        vvadd(floats(), resident, result)
    assert {kernel.device for kernel in report.kernels} == {device}
    assert_array_equal(to_numpy(resident), floats() + 1)
    assert_array_equal(result, 2 * floats() + 1)


def test_arrays_on_two_devices_are_refused():
    on = {found.name: to_device(floats(), found) for found in smalt.devices()}
    with pytest.raises(ValueError, match="'b' is on emu, but an earlier one is on cpu"):
        vvadd(on["cpu"], on["emu"], floats())


def test_cuda_tensors_are_used_on_the_current_stream(device):
    torch = pytest.importorskip("torch")
    if not device.startswith("cuda") or not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    vincr(torch.zeros(1, device=device))  # Loading it may wait for the device.
    with torch.cuda.stream(torch.cuda.Stream(device)):
        x = torch.zeros(1 << 20, device=device)
        torch.cuda._sleep(50_000_000)
        x += 2
        vincr(x)
        assert (x * 2 == 6).all()


def test_autograd_notices_an_overwritten_tensor():
    torch = pytest.importorskip("torch")
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * x).sum()
    vincr(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vvadd(floats()), TypeError, r"VVAdd\(a, b, sum\) takes 3 arguments, not 1"),
        (lambda: vincr(np.zeros(3)), TypeError, "'x' has dtype float64; it must be float32"),
        (lambda: vvadd(floats(), np.zeros(4), floats()), TypeError, "'b' has dtype float64"),
        (lambda: vincr([1.0]), TypeError, "'x' is a list"),
        (lambda: vincr(floats()[::2]), ValueError, "'x' is not contiguous"),
        (lambda: vincr(floats()[::-1]), ValueError, "'x' is written.*View<const T>"),
        (lambda: vincr(np.frombuffer(bytes(8), "f4")), ValueError, "must be writable"),
        (lambda: vincr(floats(), groups=-1), ValueError, "groups is -1"),
        (lambda: vincr(floats(), groups=1.5), TypeError, "groups is 1.5"),
        (lambda: vincr(floats(), scratch_bytes=1 << 30), ValueError, "bytes of scratchpad"),
        (lambda: smalt.load_kernel("absent.hpp"), ValueError, "absent.hpp"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("spelled", "value", "error"),
    [
        ("int", 1.5, TypeError),
        ("int", 2**31, ValueError),
        ("unsigned", -1, ValueError),
        ("float", 1e39, ValueError),
        ("float", "1", TypeError),
        ("bool", 2, ValueError),
    ],
)
def test_scalars_are_never_cut_to_fit(load, spelled, value, error):
    with pytest.raises(error, match="K's argument 'n' is"):
        load(f"struct K {{ {spelled} n; {CALL} {{}} }};")(value)


def test_declarations_of_every_usual_kind_are_understood(load):
    kernel = load(
        """#pragma once
        #include "smalt/kernel.hpp"
        #define TWICE(x) \\
          { (x) * 2 }
        /* struct Old { int a; void operator()(smalt::Group& group) const {} }; */
        struct Helper { float operator()(float x) const { return x; } };
        namespace my::ops {
        using Real = float;
        template <typename T, int kOffset = 1'000>
        class Scale final {
         public:
          static constexpr char kBrace = '}';
          static constexpr int kTable[2] = {1, 2};
          enum class Mode { plain, doubled };
          typedef smalt::View<T const> Input;
          Input x;  // ; float wrong;
          Real first = smalt::max(1.0F, 2.0F), second = 3;
          [[maybe_unused]] smalt::View<Real> y{}, unused{};
          static_assert(sizeof(T) > 0, "{");
          Real scaled(Real value, Real extra = 0) const { return value * first + extra; }
          void operator()(smalt::Group& g) const {
            for (auto i : g.items(y.size())) y[i] = Real TWICE(scaled(x[i])) + second + kOffset;
          }
        };
        }  // namespace my::ops
        """
    )
    y = np.empty(4, np.float32)
    with smalt.use_device("cpu"):
        pickle.loads(pickle.dumps(kernel))(np.arange(4, dtype=np.int16), 5, 0.5, y, floats(0))
    assert_array_equal(y, 10 * floats() + 1000.5)
    assert "my::ops::Scale(x, first, second, y, unused)" in repr(kernel)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("struct K {};", "has no kernel"),
        (f"struct A {{ {CALL} {{}} }};\nstruct B {{ {CALL} {{}} }};", "as `name`: A, B"),
        (f"struct K {{\nfloat* x;\n{CALL} {{}} }};", r"mine.hpp:2: cannot pass `float\* x`"),
        (f"struct K {{\nint a\nint b;\n{CALL} {{}} }};", "mine.hpp:2: cannot pass `int a int b`"),
        (f"struct K {{\nsmalt::View<int> x\n{CALL} {{}} }};", "mine.hpp:2: a ';' is missing"),
        (f"\nstruct K {{\n{CALL} {{ }};", "mine.hpp:2: a '{' in this block is never closed"),
        (f"template <class N>\nstruct K {{ {CALL} {{}} }};", "mine.hpp:1: .* parameter N"),
    ],
)
def test_a_file_that_cannot_be_called_says_why(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_members_that_were_not_seen_stop_the_compiler(load):
    kernel = load(f"struct Base {{ int n; }};\nstruct K : Base {{ int m; {CALL} {{}} }};")
    with pytest.raises(RuntimeError, match=r"mine.hpp.2.*no macro, base class"):
        kernel(1)


def test_compile_errors_show_the_users_files_and_lines(device, load, tmp_path):
    (tmp_path / "part.hpp").write_text("#pragma once\n\ninline int f() { return first_typo; }\n")
    kernel = load(
        '#include "part.hpp"\n#if 0\n#include "part.hpp"\n#endif\n#include "part.hpp"\n'
        f"struct K {{\n  {CALL} {{\n    second_typo();\n  }}\n}};"
    )
    with (
        smalt.use_device(device),
        pytest.raises(RuntimeError, match="K does not compile") as caught,
    ):
        kernel()
    folder = re.escape(str(tmp_path.resolve()))
    assert re.search(rf"{folder}/part.hpp[:(]3\b.*first_typo", str(caught.value))
    assert re.search(rf"{folder}/mine.hpp[:(]8\b.*second_typo", str(caught.value))


def test_what_the_emulator_cannot_imitate_does_not_compile(load):
    statements = [
        "auto&& alias = x[0]; alias = 1;",
        "x[0] = group.rank() ? x[1] : 0;",
        "struct Pair { smalt::Half a, b; }; x.as<Pair>()[0].a = smalt::Half(1);",
        'printf("%f", x[0]);',
    ]
    kernel = load("\n".join([f"struct K {{ smalt::View<float> x; {CALL} {{", *statements, "} };"]))
    with smalt.use_emulator(), pytest.raises(RuntimeError) as caught:
        kernel(floats())
    assert set(re.findall(r"mine.hpp:(\d):\d+: error", str(caught.value))) == set("2345")


@pytest.fixture
def run_anew(tmp_path):
    """Calls a kernel in a new process, and gives its result and how often it compiled."""
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "outer.hpp").write_text('#include "value.hpp"')
    (tmp_path / "parts" / "value.hpp").write_text("constexpr int kValue = 1;")
    (tmp_path / "set.hpp").write_text(
        f'#include "parts/outer.hpp"\nstruct Set {{ smalt::View<int> x; {CALL} {{\n'
        "for (auto i : group.items(1)) x[i] = kValue; } };"
    )
    code = (
        "import numpy, smalt; x = numpy.zeros(1, 'i4'); smalt.load_kernel('set.hpp')(x);"
        "print(x[0], smalt._core.compile_stats().compilations)"
    )

    def run(**variables):
        environment = os.environ | {"SMALT_CACHE_DIR": str(tmp_path / "cache")} | variables
        return subprocess.run(
            [sys.executable, "-c", code],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


def test_later_runs_compile_nothing_until_an_include_changes(device, run_anew, tmp_path):
    assert run_anew(SMALT_DEVICE=device).stdout == "1 1\n"
    assert run_anew(SMALT_DEVICE=device).stdout == "1 0\n"
    (tmp_path / "parts" / "value.hpp").write_text("constexpr int kValue = 2;")
    assert run_anew(SMALT_DEVICE=device).stdout == "2 1\n"


def test_a_damaged_or_impossible_cache_is_survived(run_anew, tmp_path):
    run_anew(SMALT_DEVICE="cpu")
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run_anew(SMALT_DEVICE="cpu").stdout == "1 1\n"
    uncached = run_anew(SMALT_DEVICE="cpu", SMALT_CACHE_DIR=str(tmp_path / "set.hpp" / "cache"))
    assert uncached.stdout == "1 1\n"
    assert "not being kept" in uncached.stderr


def test_only_the_host_needs_a_host_compiler(device, run_anew):
    result = run_anew(SMALT_DEVICE=device, CXX="absent++")
    if not device.startswith(("cuda", "sycl")):  # These two bring compilers of their own.
        assert "need a C++20 compiler, and 'absent++' was not found" in result.stderr
    else:
        assert result.stdout == "1 1\n"
