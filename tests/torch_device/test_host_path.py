"""What is remembered from one call to the next, and what is compiled, never changes a result."""

import pytest
import torch

import smalt
from smalt import _core
from support import assert_matches, run_python, values


def test_a_repeated_call_has_the_first_one_s_layout_and_new_values(device):
    for _ in range(3):
        x, y = values(2, 3, 4, 5).permute(0, 2, 3, 1), values(3)
        for work in (torch.add, lambda x, y: (x * 2.5).sum(1), lambda x, y: torch.cat([x, x]) > y):
            assert_matches(work, device, x, y)
        assert (x.to(device) + y.to(device)).stride() == (x + y).stride()


def test_a_repeated_call_still_checks_overlaps_and_the_default_dtype(device):
    x = torch.arange(8, device=device)
    for _ in range(2):
        x[:4].add_(x[4:])
        assert (x / x).dtype == torch.float32
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:4].add_(x[2:6])
    torch.set_default_dtype(torch.float16)
    try:
        assert (x / x).dtype == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)


def test_gradients_are_clipped_in_one_list(device):
    def work(tensors, factor):
        torch._foreach_mul_(tensors, factor)
        return torch._foreach_div(tensors, factor + 1)

    assert_matches(work, device, [torch.randn(size) for size in (1, 7, 64)], torch.tensor(0.3))


def test_new_sizes_and_alignments_compile_nothing(device):
    def work(rows, length):
        x = torch.randn(rows, length + 1).bfloat16()
        assert_matches(lambda x: ((x[:, 1:] * x[0, 1:]).softmax(1), x.sum(1)), device, x)

    work(16, 64)
    before = _core.compile_stats()
    for rows, length in ((1, 64), (9, 33), (3, 1001), (40, 12)):
        work(rows, length)
    after = _core.compile_stats()
    assert (after.compilations, after.cache_hits) == (before.compilations, before.cache_hits)


FIRST_STEP = """
import time, torch, smalt.torch
from smalt import _core

def work(x):
    for function in (torch.sin, torch.tanh, torch.erf, torch.atan, torch.sinh, torch.asinh):
        x = function(x) @ x / 8 + torch.zeros_like(x)
    return x

x = torch.rand(8, 8)
ours = x.to("smalt")
(ours @ ours).cpu()
start, before = time.perf_counter(), _core.compile_stats().seconds
ours = work(ours)
giving = time.perf_counter() - start
torch.testing.assert_close(ours.cpu(), work(x))
assert giving < (_core.compile_stats().seconds - before) / 2, giving
ours.cos()  # The process ends while this compiles.
"""


def test_a_program_runs_ahead_of_the_compiler(device, tmp_path):
    name = smalt.torch.get_device_properties(device).name
    if not name.startswith("cuda"):
        pytest.skip("only the cuda back end compiles tensor kernels as a program runs")
    smalt._torch_shim.cache_shim_in(str(tmp_path))
    run_python("-c", FIRST_STEP, SMALT_DEVICE=name, SMALT_CACHE_DIR=str(tmp_path))
