"""A vector sum as a PyTorch operator with a backward. Needs PyTorch 2.4 or later."""

from pathlib import Path

import torch

import smalt

kernel = smalt.load_kernel(Path(__file__).with_name("vvadd.hpp"))


@torch.library.custom_op("example::vvadd", mutates_args=())
def vvadd(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.shape != b.shape:
        raise ValueError(f"the shapes {a.shape} and {b.shape} differ")
    result = a.new_empty(a.shape)
    kernel(a.contiguous(), b.contiguous(), result)
    return result


vvadd.register_autograd(lambda context, gradient: (gradient, gradient))
vvadd.register_fake(lambda a, b: a.new_empty(a.shape))  # For torch.compile.

if __name__ == "__main__":
    a = torch.arange(5, dtype=torch.float64, requires_grad=True)
    b = torch.ones(5, dtype=torch.float64, requires_grad=True)
    print(torch.ops.example.vvadd(a, b).tolist())
    print("gradcheck:", torch.autograd.gradcheck(torch.ops.example.vvadd, (a, b)))
