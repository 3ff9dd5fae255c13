"""A cached or loaded kernel is never one that its files no longer describe."""

import numpy as np
import pytest

import smalt
from kmeans.support import run_python
from smalt import _core

KERNEL = """
struct K {
  smalt::View<float> x;
  void operator()(smalt::Group& group) const { for (auto i : group.items(1)) x[i] = VALUE; }
};
"""


def result(path):
    x = np.zeros(1, np.float32)
    smalt.load_kernel(path)(x)
    return x[0]


@pytest.mark.parametrize(
    ("include", "variable", "value"),
    [
        ('#include "value.hpp"', "CPATH", "{}"),
        ("#include <value.hpp>", "CXX", "c++ -I{}"),
        ("", "CXX", "c++ -include {}/value.hpp"),
        ('#define HEADER "{}/value.hpp"\n#include HEADER', "CXX", ""),
    ],
    ids=["CPATH", "angle brackets", "an option", "a macro"],
)
def test_a_header_that_the_compiler_finds(include, variable, value, tmp_path, monkeypatch):
    headers = tmp_path / "headers"
    headers.mkdir()
    monkeypatch.setenv(variable, value.format(headers))
    with smalt.use_device("cpu"), smalt.settings.override(cache_dir=tmp_path / "cache"):
        (tmp_path / "k.hpp").write_text(include.format(headers) + KERNEL)
        before = _core.compile_stats().compilations
        for number in (1, 2, 1):
            (headers / "value.hpp").write_text(f"#define VALUE {number}\n")
            assert result(tmp_path / "k.hpp") == number
        assert _core.compile_stats().compilations == before + 2


def test_a_header_named_by_a_macro(device, tmp_path):
    header = tmp_path / "value.hpp"
    (tmp_path / "k.hpp").write_text(f'#define HEADER "{header}"\n#include HEADER' + KERNEL)
    with smalt.use_device(device):
        for number in (1, 2):
            header.write_text(f"#define VALUE {number}\n")
            assert result(tmp_path / "k.hpp") == number


def test_guarded_headers_are_read_once(device, tmp_path):
    """Pasting each at every include would make 2^40 copies."""
    for number in range(41):
        earlier = "".join(f'#include "{other}.hpp"\n' for other in range(number))
        body = f"#if 1\n{earlier}#endif\nconstexpr int k{number} = {number};\n"
        guarded = f"#ifndef H{number}\n#define H{number}\n{body}#endif\n"
        (tmp_path / f"{number}.hpp").write_text(guarded if number % 2 else "#pragma once\n" + body)
    skipped = '#if 0\n#include "40.hpp"\n#endif\n'
    (tmp_path / "k.hpp").write_text(f'{skipped}#include "40.hpp"\n#define VALUE k40 + k1' + KERNEL)
    with smalt.use_device(device):
        assert result(tmp_path / "k.hpp") == 41


DAEMON = """
import os
from runtime.test_kernel_cache import result
for number in (1, 2, 3):
    assert result(f"{number}.hpp") == number
    os.closerange(3, 256)
"""


def test_a_program_may_close_its_descriptors(tmp_path, request):
    for number in (1, 2, 3):
        (tmp_path / f"{number}.hpp").write_text(f"#define VALUE {number}" + KERNEL)
    tests = f"import sys; sys.path.append({str(request.path.parents[1])!r})"
    run_python("-c", tests + DAEMON, cwd=tmp_path, SMALT_DEVICE="cpu")
