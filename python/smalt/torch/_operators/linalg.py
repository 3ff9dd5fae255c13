"""Products with vectors, and norms."""

import math
from typing import Any

import torch
from torch import Tensor

from smalt.torch._operators.registry import implements, require, widened


@implements("dot", "vdot")
def dot(one: Tensor, other: Tensor) -> Tensor:
    require(
        one.dim() == other.dim() == 1,
        f"1D tensors expected, but got {one.dim()}D and {other.dim()}D",
    )
    return torch.mm(one[None], other[:, None])[0, 0].clone()


@implements("addmv")
def addmv(x: Tensor, matrix: Tensor, vector: Tensor, beta: float, alpha: float) -> Tensor:
    return torch.addmm(x[..., None], matrix, vector[:, None], beta=beta, alpha=alpha)[:, 0]


@implements("addr")
def addr(x: Tensor, column: Tensor, row: Tensor, beta: float, alpha: float) -> Tensor:
    outer = torch.outer(column, row)
    x, zero = x.expand(outer.shape), outer.new_zeros((), dtype=torch.result_type(x, outer))
    # The factors of `add` change no type, and must fit in it.
    return (zero if beta == 0 else zero.add(x, alpha=beta)).add(outer, alpha=alpha)


@implements("linalg_vector_norm")
def vector_norm(x: Tensor, p: float, dims: list[int] | None, keep: bool, dtype: Any) -> Tensor:
    dtype, dims = dtype or x.dtype, dims or []
    x = widened(x.to(dtype))
    if abs(p) == math.inf:
        return (torch.amax if p > 0 else torch.amin)(x.abs(), dims, keep).to(dtype)
    if p == 0:
        return (x != 0).sum(dims, keep).to(dtype)
    powers: Tensor = x.square() if p == 2 else x.abs() ** p
    return powers.sum(dims, keep).pow(1 / p).to(dtype)


@implements("norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def norm(x: Tensor, p: float | None, dims: list[int], keep: bool, dtype: Any = None) -> Any:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dims or None, keep, dtype=dtype)


@implements("addbmm")
def addbmm(x: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    require(
        left.dim() == right.dim() == 3 and len(left) == len(right), "addbmm takes two equal batches"
    )
    return torch.addmm(
        x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha
    )
