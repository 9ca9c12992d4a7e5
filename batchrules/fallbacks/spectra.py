"""Second derivatives of eigenvalues and singular values, which may repeat.

Torch's formulas divide by the gaps between values. Where two are equal that gives NaN, and where
they differ by rounding it gives any number. A symmetric function of them is still smooth. Its
second derivative along two directions comes out right in a basis that makes either direction
diagonal within each cluster of equal values, and forward mode tells us one direction in advance.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchrules._core import transforms
from batchrules._core.plumbing import declining_own_calls, differentiate_as
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._derivatives import (
    SECOND_ORDER,
    highest_order,
    holds_everywhere,
    variation,
)

ROUNDINGS = 32  # of the largest value; LAPACK splits a repeated value by fewer


def _rounding(values: Tensor) -> Tensor:
    return ROUNDINGS * torch.finfo(values.dtype).eps * values.abs().amax(-1, keepdim=True)


def _equal_eigenvalues(values: Tensor) -> Tensor:
    """Whether each but the first equals the one before."""
    return values.diff().abs() <= _rounding(values)


def _equal_singular_values(values: Tensor) -> Tensor:
    """Not those that are zero, whose squares differ by as much as their size."""
    return _equal_eigenvalues(values) & (values[..., 1:] > _rounding(values))


def _any(test: Callable[[Tensor], Tensor], values: Tensor) -> bool:
    return values.numel() > 0 and holds_everywhere(lambda x: test(x).any(), values)


def _shifts(values: Tensor, repeats: Tensor, change: Tensor, direction: Tensor) -> Tensor:
    """How the eigenvalues of `diag(values) + change` move, where `change` is Hermitian and zero."""
    cluster = torch.constant_pad_nd(~repeats, (1, 0)).cumsum(-1)
    together = cluster.unsqueeze(-1) == cluster.unsqueeze(-2)
    # Scaled and spaced like this, each cluster's eigenvectors stay in their places.
    blocks = direction.where(together, 0).nan_to_num(0, 0, 0)
    size = blocks.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    basis = torch.linalg.eigh(blocks / size.where(size > 0, 1) + torch.diag_embed(3 * cluster))[1]
    change = basis.mH @ change @ basis
    gaps = (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(together, 1)
    # Each round of perturbation theory makes one more derivative right.
    moved, mixing = change, torch.zeros_like(change)
    for _ in range(highest_order() - 1):
        mixing = ((moved - mixing @ moved.where(together, 0)) / gaps).masked_fill(together, 0)
        moved = change + change @ mixing
    return moved.diagonal(0, -2, -1).real


def _known_direction(change: Tensor) -> Tensor | None:
    return transforms.tangent_of(change) if highest_order() <= 3 else None


def _refusing(name: str, values: Tensor, repeats: Tensor) -> None:
    """Raises now, or in the backward pass if the result turns out to depend on those values."""
    error = RuntimeError(
        f"{name}: two values are equal, and the derivatives that are asked of them would be wrong. "
        "Take second derivatives with torch.func.hessian, or with jvp as one of the two transforms."
    )
    if not values.requires_grad:
        raise error

    def check(grad: Tensor | None) -> None:
        """Torch divides the difference of two gradients by the gap. That needs some digits."""
        if grad is not None:
            grad = grad.detach()
            noise = 4 * _rounding(grad)
            is_lost = (grad.diff().abs() <= noise) & (grad[..., 1:].abs() > noise)
            if _any(lambda x: x, repeats & is_lost):
                raise error

    values.register_hook(check)


def _eigh_with_finite_tangents(a: Tensor, triangle: str) -> tuple[Tensor, Tensor]:
    """Torch's tangent divides the diagonal by zero and then overwrites it: its gradient is NaN."""
    primal, tangent = forward_ad.unpack_dual(a)
    values, vectors = aten._linalg_eigh.default(primal, triangle, True)
    if tangent is None:
        return values, vectors
    rotated = vectors.mH @ tangent @ vectors
    diagonal = torch.eye(a.shape[-1], dtype=torch.bool, device=a.device)
    gaps = (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(diagonal, 1)
    return (
        forward_ad.make_dual(values, rotated.diagonal(0, -2, -1).real.clone()),
        forward_ad.make_dual(vectors, vectors @ (rotated / gaps).masked_fill(diagonal, 0)),
    )


def eigh(a: Tensor, triangle: str, compute_v: bool) -> Any:
    if not compute_v:
        return NotImplemented
    if "Grad" in transforms.kinds() or transforms.is_recorded(a):
        values, vectors = _eigh_with_finite_tangents(a, triangle)
    else:
        values, vectors = aten._linalg_eigh.default(a, triangle, True)
    if not _any(_equal_eigenvalues, values):
        return values, vectors
    fixed, basis = values.detach(), vectors.detach()
    change, repeats = basis.mH @ variation(a) @ basis, _equal_eigenvalues(fixed)
    change = (change + change.mH) / 2
    if (direction := _known_direction(change)) is None:
        _refusing("eigh", values, repeats)
        return values, vectors
    return fixed + _shifts(fixed, repeats, change, direction), vectors


def svd(a: Tensor, full_matrices: bool, compute_uv: bool, *, driver: str | None) -> Any:
    """By the eigenvalues of -AᴴA, which are in the same order."""
    if not compute_uv:
        return NotImplemented
    u, values, vh = aten._linalg_svd.default(a, full_matrices, True, driver=driver)
    if not _any(_equal_singular_values, values):
        return u, values, vh
    fixed, rank = values.detach(), values.shape[-1]
    left, right, e = u.detach()[..., :rank], vh.detach()[..., :rank, :].mH, variation(a)
    left, e = (left, e @ right) if a.shape[-2] >= a.shape[-1] else (right, e.mH @ left)
    cross, repeats = fixed.unsqueeze(-1) * (left.mH @ e), _equal_singular_values(fixed)
    change = -(cross + cross.mH + e.mH @ e)
    if (direction := _known_direction(change)) is None:
        _refusing("svd", values, repeats)
        return u, values, vh
    squares = fixed.square()
    moved = (squares - _shifts(-squares, repeats, change, direction)).sqrt()
    return u, fixed + variation(moved), vh


DERIVATIVES = {
    aten._linalg_eigh.default: differentiate_as(declining_own_calls(eigh), SECOND_ORDER),
    aten._linalg_svd.default: differentiate_as(declining_own_calls(svd), SECOND_ORDER),
}
