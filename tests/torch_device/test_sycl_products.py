"""On a SYCL device, 16-bit products, convolutions and attention run on tiles."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import smalt.torch
from support import assert_matches, sycl_tiles, values

pytestmark = [
    pytest.mark.quick,
    pytest.mark.sycl,
    pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str),
]


@pytest.fixture(autouse=True)
def _every_product_is_on_tiles(device):
    variant = sycl_tiles(smalt.torch.get_device_properties(device))
    if variant is None:
        pytest.skip(f"{device} has no SYCL tiles")
    with smalt.settings.override(portable=False), smalt.profile() as report:
        yield
    assert {kernel.variant for kernel in report.kernels if "::Tile" in kernel.name} == {variant}


def test_batches_with_any_strides(dtype, device):
    left, right = values(3, 45, 70, dtype=dtype), values(67, 90, dtype=dtype)

    def work(left, right, addend):
        return torch.baddbmm(addend, left.mT, right.T[::2].expand(3, -1, -1), alpha=0.5, beta=-2)

    assert_matches(work, device, left, right, values(70, 1, dtype=dtype))


def test_a_long_sum_is_split(dtype, device):
    assert_matches(
        torch.bmm, device, values(2, 9, 2051, dtype=dtype), values(2, 2051, 20, dtype=dtype)
    )


def test_a_convolution(dtype, device):
    x, weight, bias = (
        values(*shape, dtype=dtype) for shape in [(2, 6, 11, 9), (10, 3, 3, 3), (10,)]
    )
    assert_matches(lambda *inputs: F.conv2d(*inputs, padding=1, groups=2), device, x, weight, bias)


def test_attention(dtype, device):
    query, key, value = (
        values(2, 2, *shape, dtype=dtype) for shape in [(70, 24), (45, 24), (45, 24)]
    )
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    assert_matches(attend, device, query, key, value)


def test_an_infinity_stays_one(dtype, device):
    left, right = torch.ones(20, 20, dtype=dtype), torch.ones(20, 20, dtype=dtype)
    left[1, 2], right[2, 3], right[2, 4], right[5, 6] = torch.inf, -1, 0, torch.inf
    assert_matches(torch.mm, device, left, right)
