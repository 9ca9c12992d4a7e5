"""Forward mode and second derivatives of distances and norms.

A distance has a kink where two points are equal, but a kernel such as exp(-d²) is smooth there. Its
second derivative comes out right if the distance is taken to grow along one of the two directions,
and forward mode tells us one direction in advance. Reverse mode alone does not, so it refuses to
move equal points apart. A point and itself, as on the diagonal of `cdist(x, x)`, never part.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core import transforms
from batchrules._core.plumbing import differentiate_as
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._derivatives import (
    BEYOND_GRADIENT,
    SECOND_ORDER,
    constant,
    formula,
    formulas,
    has_lone_tangent,
    highest_order,
    holds_everywhere,
    is_only_reverse,
    refuse_unless,
    unless,
    variation,
    widened,
)

_EUCLIDEAN = aten._euclidean_dist.default
_REFUSAL = (
    "a distance or a norm is 0, and the derivatives that are asked of it would be wrong. Take "
    "second derivatives with torch.func.hessian, or write its square as (a - b).square().sum()."
)


def _refuse_parting(gaps: Tensor) -> Tensor:
    """Returns zeros. A second backward pass through them raises if it changes one of `gaps`."""
    gaps = gaps.clone()
    tracked = transforms.tracked_by_level(gaps)

    def check(change: Tensor | None) -> None:
        if change is not None:
            refuse_unless(change == 0, _REFUSAL)

    def watch(level: int, grad: Tensor | None) -> None:
        for outer, seen in ({} if grad is None else transforms.tracked_by_level(grad)).items():
            if outer < level and outer in tracked:
                seen.register_hook(check)

    for level, seen in tracked.items():
        seen.register_hook(partial(watch, level))
    return 0 * gaps


def _along_tangent(
    equal: Tensor, points: Tensor, product: Callable[[Tensor, Tensor], Tensor]
) -> Tensor | int:
    """The distances of equal pairs, as they grow along the tangent of `points`.

    `product` takes two tensors like `points`, and gives the inner product of each pair's
    differences in the two.
    """
    tangent = None if has_lone_tangent(points) else transforms.tangent_of(points)
    if tangent is None:
        return 0
    squares = product(tangent, tangent)
    parts = equal & (squares > 0)
    if highest_order() > 3:
        refuse_unless(~parts, _REFUSAL)
        return 0
    if holds_everywhere(torch.logical_not, parts):
        return 0
    lengths = (product(variation(points), tangent) / squares.where(parts, 1).sqrt()).where(parts, 0)
    if lengths.requires_grad:  # the gradient itself stays 0, as torch's is
        lengths.register_hook(lambda grad: None if grad is None else variation(grad))
    return lengths


def _inner_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b.conj()).real.sum(-1)


def _lengths(differences: Tensor, p: float) -> Tensor:
    if differences.shape[-1] == 0:
        return differences.sum(-1)
    equal = (differences == 0).all(-1)
    apart = differences.masked_fill(equal[..., None], 1)
    # `vector_norm` would meet the rule below again.
    lengths = (
        _inner_products(apart, apart).sqrt() if p == 2 else torch.linalg.vector_norm(apart, p, -1)
    )
    # The square of another norm has a kink too.
    is_euclidean = p == 2 or (p > 0 and differences.shape[-1] == 1)
    if not is_euclidean or holds_everywhere(torch.logical_not, equal):
        return lengths.masked_fill(equal, 0)
    at_zero = _along_tangent(equal, differences, _inner_products)
    if _is_reversed_twice():
        at_zero = at_zero + _refuse_parting(differences.where(equal[..., None], 0)).real.sum(-1)
    return lengths.where(~equal, at_zero)


def _is_reversed_twice() -> bool:
    return transforms.derivative_kinds().count("Grad") > 1


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


def pdist(self: Tensor, p: float) -> Tensor:
    i, j = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return _lengths(self[i] - self[j], p)


def _pair_sums(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.sum(-1).unsqueeze(-1) + columns.sum(-1).unsqueeze(-2)


def _pair_products(count: int, a: Tensor, b: Tensor) -> Tensor:
    """For `_along_tangent`. Each of the first `count` points is paired with each of the others."""
    (a1, a2), (b1, b2) = (x.tensor_split([count], -2) for x in (a, b))
    own = _pair_sums(a1 * b1, a2 * b2)
    products = own - a1 @ b2.mT - b1 @ a2.mT
    if a is not b:
        return products
    return products.where(products > 4 * torch.finfo(a.dtype).eps * own, 0)  # less is rounding


def euclidean_dist(x1: Tensor, x2: Tensor) -> Tensor:
    """By a matrix product, as the op is, which takes no memory for each pair's differences."""
    found = constant(_EUCLIDEAN, x1, x2)
    norms = _pair_sums(x1.square(), x2.square())
    # The op leaves some rounding error between equal points, but not between their projections.
    axis = torch.arange(1, x1.shape[-1] + 1, dtype=x1.dtype, device=x1.device).cos()
    gaps = _pair_sums(x1 * axis, x2 * -axis)
    is_tiny = found.square() <= 8 * torch.finfo(found.dtype).eps * norms
    equal = (found == 0) | (is_tiny & (gaps == 0))
    # The result's derivatives must divide by the same distances that the op has returned.
    squares = found.square() + variation(norms - 2 * x1 @ x2.mT)
    batches = (x.expand(*found.shape[:-2], *x.shape[-2:]) for x in (x1, x2))
    product = partial(_pair_products, x1.shape[-2])
    at_zero = _along_tangent(equal, torch.cat(list(batches), -2), product)
    if _is_reversed_twice():
        at_zero = at_zero + _refuse_parting(gaps.where(equal, 0))
    return squares.masked_fill(equal, 1).sqrt().where(~equal, at_zero)


def _are_all_apart(x1: Tensor, x2: Tensor) -> bool:
    """Then torch's gradient, which divides by the distances, can be differentiated in reverse."""
    if not (is_only_reverse() and x1.numel() and x2.numel()):
        return False
    norms = sum(x.detach().square().sum(-1).amax() for x in (x1, x2))
    least = constant(_EUCLIDEAN, x1, x2).amin().square()
    return holds_everywhere(lambda gap: gap > 0, least - 4 * torch.finfo(x1.dtype).eps * norms)


def _rows(x: Tensor, dims: list[int] | None) -> Tensor:
    """Joins the dims that are reduced into one, the last."""
    x = torch.atleast_1d(x)
    reduced = tuple(dims or range(x.dim()))
    return x.movedim(reduced, tuple(range(-len(reduced), 0))).flatten(-len(reduced))


def _norm_rows(x: Tensor, p: float | None, dims: list[int] | None, *_: Any, **__: Any) -> Any:
    return _rows(x, dims) if p in (2, None) else None


def _dist_rows(a: Tensor, b: Tensor, p: float) -> Any:
    return _norm_rows(a - b, p, None)


def _std_rows(x: Tensor, dims: list[int] | None, *, correction: float | None, **_: Any) -> Tensor:
    rows = _rows(x, dims)
    freedom = rows.shape[-1] - (1 if correction is None else correction)
    return (rows - rows.mean(-1, keepdim=True)) / torch.sym_max(freedom, 0) ** 0.5


def _as_lengths(op: OpOverload, rows_of: Callable[..., Any], test: str = "") -> differentiate_as:
    """For an op that returns the lengths of some rows, or is left alone if `rows_of` gives None.

    At a length of 0, torch's second derivatives with forward mode are NaN or silently 0. Those in
    reverse mode alone stay as they are in plain autograd.
    """

    def fn(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.numel() == 0 or highest_order() < 3 or is_only_reverse():
            return NotImplemented
        value = constant(op, x, *args, **kwargs)
        has_no_zero = holds_everywhere(lambda lengths: lengths != 0, value)
        if has_no_zero or (rows := rows_of(x, *args, **kwargs)) is None:
            return NotImplemented
        rows = rows.to(torch.promote_types(rows.dtype, widened(value).dtype))
        rows = rows.where(value.reshape(*rows.shape[:-1], 1) != 0, variation(rows))
        return value + variation(_lengths(rows, 2)).reshape(value.shape).to(value.dtype)

    return differentiate_as(fn, SECOND_ORDER, test)


_STD = _as_lengths(aten.std.correction, _std_rows)


def std_mean(x: Tensor, dims: list[int] | None, *, correction: float | None, keepdim: bool) -> Any:
    std = _STD.fn(x, dims, correction=correction, keepdim=keepdim)
    return std if std is NotImplemented else (std, x.mean(dims, keepdim))


DERIVATIVES = {
    **formulas(
        (aten._cdist_forward.default, cdist, BEYOND_GRADIENT),
        (aten._pdist_forward.default, pdist, BEYOND_GRADIENT),
    ),
    _EUCLIDEAN: unless(_are_all_apart, formula(_EUCLIDEAN, euclidean_dist, BEYOND_GRADIENT)),
    **{
        op: _as_lengths(op, _norm_rows, "has_zero")
        for op in (aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim)
    },
    aten.dist.default: _as_lengths(aten.dist.default, _dist_rows),
    aten.std.correction: _STD,
    aten.std_mean.correction: differentiate_as(std_mean, SECOND_ORDER),
}
