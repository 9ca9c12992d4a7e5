"""Second derivatives of eigenvalues and singular values, which may repeat.

Torch's formulas divide by the gaps between values. Where two are equal that gives NaN, and where
they differ by rounding it gives any number. A symmetric function of them is still smooth. Its
second derivative along two directions comes out right in a basis that makes either direction
diagonal within each cluster of equal values, and forward mode tells us one direction in advance.
Reverse mode alone does not, so it serves only the values that stand alone, and refuses the others.

A traced graph cannot choose by the values, so it always holds these formulas and their checks.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core import transforms
from batchrules._core.plumbing import Taken, declining_own_calls, differentiate_as
from batchrules._core.tables import aten
from batchrules._core.transforms import make_dual, unpack_dual
from batchrules._derivatives._formulas import holds_everywhere, require_everywhere, variation
from batchrules._derivatives._orders import SECOND_ORDER, has_lone_gradient, highest_order

# LAPACK splits a repeated value by less than this many roundings of the largest value.
ROUNDINGS = 32


def _rounding(values: Tensor) -> Tensor:
    return ROUNDINGS * torch.finfo(values.dtype).eps * values.abs().amax(-1, keepdim=True)


def _repeats(values: Tensor) -> Tensor:
    """Whether each value but the first equals the one before it."""
    return values.diff().abs() <= _rounding(values)


def may_repeat(values: Tensor) -> bool:
    """Whether values repeat in any example, or may do so when a traced graph runs."""
    return values.numel() > 0 and not holds_everywhere(lambda x: ~_repeats(x), values)


def _stands_alone(repeats: Tensor) -> Tensor:
    """Whether each value differs from both neighbours, as a mask for the columns of vectors."""
    repeats = torch.constant_pad_nd(repeats, (1, 1))
    return ~(repeats[..., 1:] | repeats[..., :-1]).unsqueeze(-2)


def _apart(values: Tensor, chosen: Tensor) -> Tensor:
    """Moves the chosen ones of ascending values up by a rounding or so, to avoid 0 / 0."""
    eps, sizes = torch.finfo(values.dtype).eps, values.abs()
    least = sizes.where(sizes > 0, 1).amin(-1, keepdim=True) / values.shape[-1]
    return values + 2 * eps * sizes.where(sizes > 0, least) * chosen.cumsum(-1)


def _exact_repeats(values: Tensor) -> Tensor:
    return torch.constant_pad_nd(values.diff() == 0, (1, 0))


def _perturbed(
    values: Tensor, repeats: Tensor, change: Tensor, direction: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the shifts of the eigenvalues of `diag(values) + change`, and its eigenvectors.

    `change` is Hermitian and zero, but has derivatives. Only the vectors of values that stand alone
    are right. Without a `direction`, no two values may be equal.
    """
    identity = torch.eye(values.shape[-1], dtype=change.dtype, device=change.device)
    together, basis = identity != 0, identity
    if direction is not None:
        cluster = torch.constant_pad_nd(~repeats, (1, 0)).cumsum(-1)
        together = cluster.unsqueeze(-1) == cluster.unsqueeze(-2)
        # Scaled and spaced like this, each cluster's eigenvectors stay in their places.
        blocks = direction.where(together, 0).nan_to_num(0, 0, 0)
        size = blocks.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
        spaced = blocks / size.where(size > 0, 1) + torch.diag_embed(3 * cluster)
        basis = torch.linalg.eigh(spaced).eigenvectors
        change = basis.mH @ change @ basis
    gaps = (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(together, 1)
    # Each round of perturbation theory makes one more derivative right.
    mixing = (change / gaps).masked_fill(together, 0)
    for _ in range(highest_order() - 1):
        moved = change + change @ mixing
        mixing = ((moved - mixing @ moved.where(together, 0)) / gaps).masked_fill(together, 0)
    lengths = (1 + (mixing * mixing.conj()).real.sum(-2, keepdim=True)).sqrt()
    return moved.diagonal(0, -2, -1).real, basis @ ((identity + mixing) / lengths) @ basis.mH


def _known_direction(change: Tensor) -> Tensor | None:
    tangent = transforms.tangent_of(change) if highest_order() <= 3 else None
    return None if tangent is None else tangent.detach()


def _in_double(x: Tensor) -> Tensor:
    """Powers of a tiny gap would overflow in float32."""
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _require(ok: Tensor, name: str) -> None:
    require_everywhere(
        ok,
        f"{name}: two values are equal, and the derivatives that are asked of them would be wrong. "
        "Take second derivatives with torch.func.hessian, or with jvp as one of two transforms.",
    )


def _is_lost(values: Tensor, repeats: Tensor, grad: Tensor) -> Tensor:
    """Whether rounding spoils the second derivative between each value and the next.

    Torch divides the difference of their gradients by their gap, so both need some digits.
    """
    grad = grad.detach()
    gaps, sizes, noise = values.diff().abs(), grad.abs(), 4 * _rounding(grad)
    sizes = sizes[..., 1:].maximum(sizes[..., :-1])
    no_gap = gaps <= ROUNDINGS * torch.finfo(values.dtype).eps * values[..., 1:].abs()
    no_difference = (grad.diff().abs() <= noise) & (sizes > noise)
    return (gaps == 0) | (no_gap & (sizes > 0)) | (repeats & no_difference)


def _refuse_if_used(name: str, values: Tensor, repeats: Tensor) -> None:
    """Raises now, or in the backward pass if the result turns out to depend on repeated values."""
    fixed = values.detach()

    def check(grad: Tensor | None) -> None:
        if grad is not None:
            _require(~_is_lost(fixed, repeats, grad), name)

    if values.requires_grad:
        values.register_hook(check)
    else:
        _require(~repeats, name)


def _refuse_second_backward(name: str, values: Tensor, position: int) -> None:
    """Raises later if plain autograd differentiates a gradient that depends on repeated values.

    `values` is the op's own result at `position`, and its other results are vectors.
    """
    fixed = values.detach()

    def check(results: tuple[Tensor | None, ...], grads: tuple[Tensor | None, ...]) -> None:
        if results[0] is None or not transforms.is_recorded(results[0]):
            return
        lost, grad = _repeats(fixed), grads[position]
        if grad is not None and sum(x is not None for x in grads) == 1:  # no vector is used
            lost = _is_lost(fixed, lost, grad)
        ok = transforms.inside_level(torch._is_all_true(~lost), 0)
        # By reading the cotangent, the check stays in the backward half of a compiled function.
        refuse = lambda grad: None if grad is None else _require(ok | (grad == 0), name)
        transforms.inside_level(results[0], 0).register_hook(refuse)

    assert values.grad_fn is not None
    values.grad_fn.register_hook(check)


def _tangents(values: Tensor, vectors: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tangents of eigenvalues and eigenvectors.

    `rotated` is the tangent of the matrix, in the basis of the vectors.
    Torch's formula divides the diagonal by zero and then overwrites it, so its gradient is NaN.
    """
    diagonal = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    gaps = (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(diagonal, 1)
    return rotated.diagonal(0, -2, -1), vectors @ (rotated / gaps).masked_fill(diagonal, 0)


def eig(op: OpOverload, a: Tensor) -> Any:
    primal, tangent = unpack_dual(a)
    values, vectors = op(primal)
    rotated = torch.linalg.solve_ex(vectors, tangent.to(vectors.dtype) @ vectors).result
    shifts, turns = _tangents(values, vectors, rotated)
    turns = turns - vectors * (vectors.conj() * turns).real.sum(-2, keepdim=True)  # keeps lengths
    return make_dual(values, shifts.clone()), make_dual(vectors, turns)


def _eigh_with_finite_tangents(a: Tensor, triangle: str) -> tuple[Tensor, Tensor]:
    primal, tangent = unpack_dual(a)
    values, vectors = aten._linalg_eigh.default(primal, triangle, True)
    if tangent is None:
        return values, vectors
    shifts, turns = _tangents(values, vectors, vectors.mH @ tangent @ vectors)
    return make_dual(values, shifts.real.clone()), make_dual(vectors, turns)


@declining_own_calls
def eigh(op: OpOverload, a: Tensor, triangle: str, compute_v: bool) -> Any:
    if not compute_v:
        return NotImplemented
    if "Grad" in transforms.kinds() or transforms.is_recorded(a):
        values, vectors = _eigh_with_finite_tangents(a, triangle)
    else:
        values, vectors = op(a, triangle, True)
    if not may_repeat(values):
        return values, vectors
    if has_lone_gradient(a):
        _refuse_second_backward("eigh", values, 0)
        return values, vectors
    fixed, basis, repeats = values.detach(), vectors.detach(), _repeats(values.detach())
    change = _in_double(basis.mH @ variation(a) @ basis)
    change = (change + change.mH) / 2
    if (direction := _known_direction(change)) is None:
        fixed = _apart(fixed, _exact_repeats(fixed))
    shifts, columns = _perturbed(fixed.double(), repeats, change, direction)
    values = fixed + shifts.to(fixed.dtype)
    if direction is None:
        _refuse_if_used("eigh", values, repeats)
    vectors = _replaced(vectors, _in_double(basis) @ columns, _stands_alone(repeats))
    # Torch's derivatives differ from these along a tangent that is not Hermitian, so a matrix with
    # no repeats keeps torch's, whatever the other examples are.
    awkward = repeats.any(-1, keepdim=True)
    harmless = torch.arange(a.shape[-1], device=a.device).diag().to(a.dtype)
    ordinary = _eigh_with_finite_tangents(harmless.where(awkward[..., None], a), triangle)
    columns = vectors.mT.where(awkward[..., None], ordinary[1].mT).contiguous().mT
    return values.where(awkward, ordinary[0]), columns


def _replaced(vectors: Tensor, moved: Tensor, chosen: Tensor) -> Tensor:
    """Gives the chosen ones among the first columns of `vectors` the derivatives of `moved`."""
    first, others = vectors.tensor_split([moved.shape[-1]], -1)
    first = (first.detach() + variation(moved).to(first.dtype)).where(chosen, first)
    joined = torch.cat([first.mT, others.mT], -2).mT
    return joined if vectors.mT.is_contiguous() else joined.contiguous()


@declining_own_calls
def svd(
    op: OpOverload, a: Tensor, full_matrices: bool, compute_uv: bool, *, driver: str | None
) -> Any:
    if not compute_uv:
        return NotImplemented
    u, values, vh = op(a, full_matrices, True, driver=driver)
    if has_lone_gradient(a):
        if may_repeat(values):
            _refuse_second_backward("svd", values, 1)
        return u, values, vh
    # For a matrix that is not square, torch divides by the values too.
    can_divide = a.shape[-2] == a.shape[-1] or holds_everywhere(lambda x: x != 0, values)
    if a.numel() == 0 or (can_divide and not may_repeat(values)):
        return u, values, vh
    if a.shape[-2] >= a.shape[-1]:
        u, values, v = _moved_svd(u, values.detach(), vh.mH, variation(a))
    else:
        v, values, u = _moved_svd(vh.mH, values.detach(), u, variation(a).mH)
    return u, values, v.mH.resolve_conj()


def _moved_svd(u: Tensor, values: Tensor, v: Tensor, e: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the SVD of a tall A with the derivatives of its change `e`.

    It perturbs -AᴴA, whose ascending eigenvalues are in the order of the singular values.
    """
    left, right = (_in_double(x.detach()[..., : values.shape[-1]]) for x in (u, v))
    e, repeats, is_positive = _in_double(e) @ right, _repeats(values), values > _rounding(values)
    direction, ascending = _known_direction(e), values.flip(-1)
    # An even function's gradients near zero differ by as much as their size, and need no cluster.
    apart = _apart(ascending, (ascending == 0) | _exact_repeats(ascending)).flip(-1)
    fixed = apart if direction is None else values.where(is_positive, apart)
    sizes = fixed.double()

    def first_order(e: Tensor) -> Tensor:
        cross = sizes.unsqueeze(-1) * (left.mH @ e)
        return -(cross + cross.mH)

    shifts, columns = _perturbed(
        -sizes.square(),
        repeats & is_positive[..., 1:],
        first_order(e) - e.mH @ e,
        None if direction is None else first_order(direction),
    )
    moved = (sizes.square() - shifts).sqrt()
    values = fixed + variation(moved).to(fixed.dtype)
    if direction is None:
        _refuse_if_used("svd", values, repeats)
    alone = _stands_alone(repeats) & is_positive.unsqueeze(-2)
    images = (left * sizes.unsqueeze(-2) + e) @ columns / moved.unsqueeze(-2)
    return _replaced(u, images, alone), values, _replaced(v, right @ columns, alone)


_WHEN = SECOND_ORDER | Taken.AUTOGRAD_OVER_REVERSE

RULES = {
    aten.linalg_eig.default: differentiate_as(eig, Taken.OVER_FORWARD),
    aten._linalg_eigh.default: differentiate_as(eigh, _WHEN),
    aten._linalg_svd.default: differentiate_as(svd, _WHEN),
}
