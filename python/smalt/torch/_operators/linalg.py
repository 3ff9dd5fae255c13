"""Products with vectors, and what follows from the LU and Cholesky factorings."""

import math
from typing import Any

import torch
from torch import Tensor

from smalt.torch._operators.registry import aten, implements, own, require, widened


def _batch_of(matrices: Tensor) -> Tensor:
    """Shares the memory of a contiguous tensor."""
    return matrices.view(math.prod(matrices.shape[:-2]), *matrices.shape[-2:])


def _factor(a: Tensor, cholesky: bool, pivot: bool) -> tuple[Tensor, Tensor, Tensor]:
    factors = a.clone(memory_format=torch.contiguous_format)
    batch, steps = _batch_of(factors), min(a.shape[-2:])
    pivots = a.new_empty(len(batch), steps, dtype=torch.int32)
    failures = a.new_empty(len(batch), dtype=torch.int32)
    own.factor_(batch, pivots, failures, cholesky, pivot)
    return factors, pivots.view(*a.shape[:-2], steps), failures.view(a.shape[:-2])


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def _checked(failures: Tensor, name: str, check: bool, a: Tensor) -> Tensor:
    if check:
        aten._linalg_check_errors(failures, name, is_matrix=a.dim() == 2)
    return failures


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


@implements("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unit: bool = False
) -> Tensor:
    require(min(a.dim(), b.dim()) >= 2, "linalg.solve_triangular takes matrices")
    if not left:
        return solve_triangular(a.mT, b.mT, not upper, True, unit).mT
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x = b.expand(*batch, -1, -1).clone(memory_format=torch.contiguous_format)
    own.substitute_(_batch_of(x), _batch_of(a.expand(*batch, -1, -1).contiguous()), upper, unit)
    return x


@implements("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unit)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@implements("linalg_cholesky_ex")
def cholesky(a: Tensor, upper: bool, check: bool) -> tuple[Tensor, Tensor]:
    factors, _, failures = _factor(a.mT if upper else a, True, False)
    lower = factors.tril()
    return lower.mT if upper else lower, _checked(failures, "linalg.cholesky_ex", check, a)


implements("cholesky")(lambda a, upper: torch.linalg.cholesky(a, upper=upper))


@implements("_cholesky_solve_helper")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, False), True)


@implements("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    require(
        factor.diagonal(0, -2, -1).all(),
        "cholesky_inverse: a diagonal element is zero, so the matrix is singular",
        torch.linalg.LinAlgError,  # type: ignore[attr-defined]
    )
    return cholesky_solve(_identity(factor.size(-1), factor), factor, upper)


@implements("linalg_lu_factor_ex")
def lu_factor(a: Tensor, pivot: bool = True, check: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, failures = _factor(a, False, pivot)
    return factors, pivots, _checked(failures, "torch.linalg.lu_factor_ex", check, a)


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    """The rows of A that make LU."""
    order = torch.arange(rows, device=pivots.device).repeat(*pivots.shape[:-1], 1)
    for step in range(pivots.size(-1)):
        other, own_place = pivots[..., step : step + 1].long() - 1, order[..., step : step + 1]
        theirs = order.gather(-1, other)
        order.scatter_(-1, other, own_place.clone())
        own_place.copy_(theirs)
    return order


def _rows_of(x: Tensor, order: Tensor) -> Tensor:
    """A product with a permutation matrix would spread an infinity."""
    x, order = torch.broadcast_tensors(x, order.unsqueeze(-1))
    return x.gather(-2, order)


@implements("lu_unpack")
def lu_unpack(
    lu: Tensor, pivots: Tensor, data: bool, permutation: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, steps, absent = lu.size(-2), min(lu.shape[-2:]), lu.new_empty(0)
    return (
        _identity(rows, lu)[_row_order(pivots, rows)].mT if permutation else absent,
        lu[..., :steps].tril(-1) + _identity(rows, lu)[:, :steps] if data else absent,
        lu[..., :steps, :].triu() if data else absent,
    )


implements("linalg_lu")(lambda a, pivot: lu_unpack(*lu_factor(a, pivot)[:2], True, pivot))


@implements("linalg_lu_solve")
def lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, True, not adjoint).mT
    order = _row_order(pivots, lu.size(-1))
    if adjoint:
        x = solve_triangular(lu.mT, solve_triangular(lu.mT, b, False), True, unit=True)
        return _rows_of(x, order.argsort())
    return solve_triangular(lu, solve_triangular(lu, _rows_of(b, order), False, unit=True), True)


@implements("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, left: bool, check: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    vectors = b.dim() == 1 or b.shape == a.shape[:-1]
    lu, pivots, failures = lu_factor(a)
    x = lu_solve(lu, pivots, b.unsqueeze(-1) if vectors else b, left)
    return (
        x.squeeze(-1) if vectors else x,
        lu,
        pivots,
        _checked(failures, "torch.linalg.solve_ex", check, a),
    )


@implements("linalg_inv_ex")
def inverse(a: Tensor, check: bool) -> tuple[Tensor, Tensor]:
    lu, pivots, failures = lu_factor(a)
    return lu_solve(lu, pivots, _identity(a.size(-1), a)), _checked(
        failures, "linalg.inv_ex", check, a
    )


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Values whose product is the determinant, and the factoring."""
    # PyTorch's gradient formulas expect a contiguous matrix's transpose to have been factored.
    lu, pivots, _ = lu_factor(a.mT if a.is_contiguous() else a)
    diagonal = lu.diagonal(0, -2, -1)
    unswapped = pivots == torch.arange(1, a.size(-1) + 1, device=a.device)
    return torch.where(unswapped, diagonal, -diagonal), lu, pivots


@implements("_linalg_det")
def determinant(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    diagonal, lu, pivots = _signed_diagonal(a)
    return diagonal.prod(-1), lu, pivots


@implements("_linalg_slogdet")
def log_determinant(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    diagonal, lu, pivots = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), lu, pivots
