"""Derivatives of factorizations, and of the solvers and norms that use them."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Taken, differentiate_as
from batchrules._core.tables import aten
from batchrules._derivatives._formulas import (
    constant,
    for_tangents,
    formula,
    holds_everywhere,
    variation,
)
from batchrules._derivatives._orders import (
    BEYOND_GRADIENT,
    SECOND_ORDER,
    has_lone_gradient,
    highest_order,
)
from batchrules._derivatives.spectra import may_repeat


@for_tangents
def solve(op: OpOverload, a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> Any:
    """Torch's formulas reuse LU factors that have no derivative."""
    _, *others = constant(op, a, b, left=left, check_errors=check_errors)
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    if b.dim() == 1 or b.shape == a.shape[:-1]:  # torch reads these as vectors
        return torch.linalg.lu_solve(lu, pivots, b.unsqueeze(-1), left=left).squeeze(-1), *others
    return torch.linalg.lu_solve(lu, pivots, b, left=left), *others


def cholesky_solve(op: OpOverload, b: Tensor, factor: Tensor, upper: bool) -> Any:
    """Torch's tangent mistakes a right-hand side of shape `factor.shape[:-1]` for vectors."""
    if b.dim() < 2 or b.shape != factor.shape[:-1]:
        return NotImplemented
    return torch.cholesky_solve(b.unsqueeze(0), factor, upper)


def triangular_solve(
    op: OpOverload, b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> Any:
    """Torch's tangent ignores the options, and may take the right-hand side for vectors."""
    _, copy = constant(op, b, a, upper, transpose, unit)
    matrix, upper = (a.mT, not upper) if transpose else (a, upper)
    x = torch.linalg.solve_triangular(matrix, b, upper=upper, unitriangular=unit)
    return x, a.expand_as(copy).mT.clone(memory_format=torch.contiguous_format).mT


@formula
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return torch.linalg.cholesky(a, upper=upper)


@formula
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    """Torch's tangent reads the triangle that the op ignores."""
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=upper)
    return inverse @ inverse.mH if upper else inverse.mH @ inverse


def _reflect(reflectors: Tensor, tau: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    """Multiplies `x` by the product of Householder reflections, or by its adjoint."""
    vectors = reflectors.tril(-1) + torch.eye(
        *reflectors.shape[-2:], dtype=x.dtype, device=x.device
    )
    scales = tau.conj() if adjoint else tau
    for i in range(tau.shape[-1])[:: 1 if adjoint else -1]:
        v = vectors[..., i : i + 1]
        x = x - scales[..., i, None, None] * v * (v.mH @ x)
    return x


@formula
def householder_product(reflectors: Tensor, tau: Tensor) -> Tensor:
    identity = torch.eye(*reflectors.shape[-2:], dtype=tau.dtype, device=tau.device)
    return _reflect(reflectors, tau, identity.expand_as(reflectors))


@formula
def ormqr(reflectors: Tensor, tau: Tensor, x: Tensor, left: bool, transpose: bool) -> Tensor:
    if left:
        return _reflect(reflectors, tau, x, transpose)
    return _reflect(reflectors, tau, x.mH, not transpose).mH


def _nuclear_norm(a: Tensor) -> Tensor:
    """Computes the trace of the root of AᴴA, which is smooth even where singular values repeat.

    In the basis of the singular vectors that root is S + X, where SX + XS + XX is the change in
    AᴴA. Each round of solving for X makes one more derivative right.
    """
    a = a if a.shape[-2] >= a.shape[-1] else a.mH
    u, s, vh = torch.linalg.svd(a.detach(), full_matrices=False)
    e = variation(a) @ vh.mH
    cross = s.unsqueeze(-1) * (u.mH @ e)
    change, sums = cross + cross.mH + e.mH @ e, s.unsqueeze(-1) + s.unsqueeze(-2)
    sums = sums.where(sums > 0, 1)
    x = change / sums
    for _ in range(highest_order() - 1):
        x = (change - x @ x) / sums
    return (s + x.diagonal(0, -2, -1).real).sum(-1)


def _are_distinct(singular_values: Tensor) -> Tensor:
    """Torch's derivatives divide by the gaps between singular values, and by the least value."""
    values = torch.constant_pad_nd(singular_values, (0, 1))
    return -values.diff() > values[..., :1] * torch.finfo(values.dtype).eps ** (1 / 2)


def matrix_norm(
    op: OpOverload, a: Tensor, order: str, dim: list[int], keepdim: bool, *, dtype: Any
) -> Any:
    if order != "nuc" or len(dim) != 2:
        return NotImplemented
    matrices = a.to(dtype or a.dtype).movedim(tuple(dim), (-2, -1))
    is_lone = has_lone_gradient(a)
    if is_lone or (a.is_cpu and highest_order() <= 3):
        values = torch.linalg.svdvals(matrices)
        stock_is_right = (
            not may_repeat(values) if is_lone else holds_everywhere(_are_distinct, values)
        )
        if stock_is_right:
            return values.sum(-1) if dtype is None and not keepdim else NotImplemented
    value = constant(op, a, order, dim, keepdim, dtype=dtype)
    return value + variation(_nuclear_norm(matrices)).reshape(value.shape)


RULES = {
    aten._linalg_solve_ex.default: differentiate_as(solve, SECOND_ORDER),
    aten.cholesky.default: differentiate_as(cholesky, Taken.FORWARD),
    aten.cholesky_inverse.default: differentiate_as(cholesky_inverse, Taken.FORWARD),
    aten.cholesky_solve.default: differentiate_as(cholesky_solve, Taken.FORWARD),
    aten.linalg_householder_product.default: differentiate_as(householder_product, SECOND_ORDER),
    aten.linalg_matrix_norm.str_ord: differentiate_as(
        matrix_norm, SECOND_ORDER | Taken.AUTOGRAD_OVER_REVERSE
    ),
    aten.ormqr.default: differentiate_as(ormqr, BEYOND_GRADIENT),
    aten.triangular_solve.default: differentiate_as(triangular_solve, Taken.FORWARD),
}
