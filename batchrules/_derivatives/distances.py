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
from batchrules._core.plumbing import declining_own_calls, differentiate_as
from batchrules._core.tables import aten
from batchrules._derivatives._formulas import (
    Rule,
    constant,
    formula,
    holds_everywhere,
    require_everywhere,
    variation,
    widened,
)
from batchrules._derivatives._orders import (
    BEYOND_GRADIENT,
    SECOND_ORDER,
    has_lone_tangent,
    highest_order,
    is_only_reverse,
    is_reverse,
)

_REFUSAL = (
    "a distance or a norm is 0, and the derivatives that are asked of it would be wrong. Take "
    "second derivatives with torch.func.hessian, or write its square as (a - b).square().sum()."
)


def _refuse_parting(equal: Tensor, gaps_of: Callable[[], Tensor]) -> Tensor | int:
    """Returns zeros. A second backward pass through them raises if it parts an equal pair.

    `gaps_of` gives each pair's difference along one axis.
    """
    if transforms.derivative_kinds().count("Grad") < 2:
        return 0
    gaps = gaps_of().where(equal, 0)
    tracked = transforms.tracked_by_level(gaps)

    def check(change: Tensor | None) -> None:
        if change is not None:
            require_everywhere(change == 0, _REFUSAL)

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
    """Returns the distances of equal pairs, which are 0 but grow along the tangent of `points`.

    `product` takes two tensors like `points`, and gives the inner product of each pair's
    differences in the two.
    """
    tangent = None if has_lone_tangent(points) else transforms.tangent_of(points)
    if tangent is None or holds_everywhere(torch.logical_not, equal):
        return 0
    squares = product(tangent, tangent)
    parts = equal & (squares > 0)
    if highest_order() > 3:
        require_everywhere(~parts, _REFUSAL)
        return 0
    if holds_everywhere(torch.logical_not, parts):
        return 0
    lengths = (variation(product(points, tangent)) / squares.where(parts, 1).sqrt()).where(parts, 0)
    if is_reverse(points) and lengths.requires_grad:  # the gradient itself stays 0, as torch's is
        lengths.register_hook(lambda grad: None if grad is None else variation(grad))
    return lengths


def _roots(squares: Tensor, equal: Tensor, at_zero: Tensor | int) -> Tensor:
    return squares.masked_fill(equal, 1).sqrt().where(~equal, at_zero)


def _inner_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b.conj()).real.sum(-1)


def _projected(x: Tensor) -> Tensor:
    """Projects onto an axis that no usual difference of points is perpendicular to."""
    axis = torch.arange(1, x.shape[-1] + 1, dtype=x.dtype, device=x.device).cos()
    return (x * axis).sum(-1)


def _lengths(differences: Tensor, p: float) -> Tensor:
    if differences.shape[-1] == 0:
        return differences.sum(-1)
    if p == 2 or (p > 0 and differences.shape[-1] == 1):
        squares = differences.square().sum(-1)
        equal = squares == 0
        at_zero = _along_tangent(equal, differences, _inner_products)
        at_zero = at_zero + _refuse_parting(equal, lambda: _projected(differences))
        return _roots(squares, equal, at_zero)
    # The square of another norm has a kink too, so every derivative at 0 is 0.
    apart = (differences != 0).any(-1)
    return torch.linalg.vector_norm(differences.where(apart[..., None], 1), p, -1).where(apart, 0)


@formula
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


@formula
def pdist(self: Tensor, p: float) -> Tensor:
    i, j = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return _lengths(self[i] - self[j], p)


def _pair_sums(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.unsqueeze(-1) + columns.unsqueeze(-2)


def _pair_products(count: int, a: Tensor, b: Tensor) -> Tensor:
    """A `product` for `_along_tangent` that pairs the first `count` points with the others."""
    (a1, a2), (b1, b2) = (x.tensor_split([count], -2) for x in (a, b))
    own = _pair_sums(_inner_products(a1, b1), _inner_products(a2, b2))
    if a is not b:
        return own - a1 @ b2.mT - b1 @ a2.mT
    squares = own - 2 * a1 @ a2.mT
    return squares.where(squares > 4 * torch.finfo(a.dtype).eps * own, 0)  # any less is rounding


@declining_own_calls
def euclidean_dist(op: OpOverload, x1: Tensor, x2: Tensor) -> Tensor:
    """Works by a matrix product, as the op does, and so never stores the pairs' differences."""
    # Torch's gradient can be differentiated in reverse, but it has no forward mode.
    by_torch = is_only_reverse()
    lengths = op(x1, x2) if by_torch else constant(op, x1, x2)
    found = lengths.detach()
    rounding = 4 * torch.finfo(found.dtype).eps ** 0.5 * x1.detach().norm(dim=-1, keepdim=True)
    if by_torch and holds_everywhere(Tensor.all, found > rounding):
        return lengths
    # The op leaves some rounding error between equal points, but not between their projections.
    p1, p2 = _projected(x1), _projected(x2)
    equal = found <= rounding.where(p1.unsqueeze(-1) == p2.unsqueeze(-2), 0)
    at_zero = found + _refuse_parting(equal, lambda: _pair_sums(p1, -p2))
    if by_torch:
        return at_zero.where(equal, lengths)
    points = torch.cat([x.expand(*found.shape[:-2], *x.shape[-2:]) for x in (x1, x2)], -2)
    at_zero = at_zero + _along_tangent(equal, points, partial(_pair_products, x1.shape[-2]))
    moving = _pair_sums(x1.square().sum(-1), x2.square().sum(-1)) - 2 * x1 @ x2.mT
    # The derivatives must divide by the very distances that the op has returned.
    return _roots(found.square() + variation(moving), equal, at_zero)


def _rows(x: Tensor, dims: list[int] | None) -> Tensor:
    """Joins the dims that are reduced into one, the last."""
    x = torch.atleast_1d(x)
    reduced = tuple(dims or range(x.dim()))
    return x.movedim(reduced, tuple(range(-len(reduced), 0))).flatten(-len(reduced))


def _as_lengths(rows_of: Callable[..., Any]) -> Rule:
    """Makes the rule for an op that returns the lengths of the rows that `rows_of` gives.

    At a length of 0, torch's second derivatives with forward mode are NaN or silently 0. Those in
    reverse mode alone stay as they are in plain autograd, as do calls for which there are no rows.
    """

    @declining_own_calls
    def rule(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.numel() == 0 or highest_order() < 3 or is_only_reverse():
            return NotImplemented
        result = op(x, *args, **kwargs)
        has_no_zero = holds_everywhere(lambda lengths: lengths != 0, result)
        if has_no_zero or (rows := rows_of(x, *args, **kwargs)) is None:
            return result
        value = result.detach()
        rows = rows.to(torch.promote_types(rows.dtype, widened(value).dtype))
        is_zero = (value == 0).reshape(rows.shape[:-1])
        at_zero = _along_tangent(is_zero, rows, _inner_products)
        lengths = _roots(_inner_products(rows, rows), is_zero, at_zero)
        return value + variation(lengths).reshape(value.shape).to(value.dtype)

    return rule


@_as_lengths
def norm(x: Tensor, p: float | None, dims: list[int] | None, *_: Any, **__: Any) -> Any:
    return _rows(x, dims) if p in (2, None) else None


@_as_lengths
def dist(a: Tensor, b: Tensor, p: float) -> Any:
    return _rows(a - b, None) if p == 2 else None


@_as_lengths
def std(x: Tensor, dims: list[int] | None, *, correction: float | None, **_: Any) -> Tensor:
    rows = _rows(x, dims)
    freedom = rows.shape[-1] - (1 if correction is None else correction)
    return (rows - rows.mean(-1, keepdim=True)) / torch.sym_max(freedom, 0) ** 0.5


def std_mean(op: OpOverload, x: Tensor, dims: list[int] | None, **options: Any) -> Any:
    result = std(aten.std.correction, x, dims, **options)
    return result if result is NotImplemented else (result, x.mean(dims, options["keepdim"]))


RULES = {
    aten._cdist_forward.default: differentiate_as(cdist, BEYOND_GRADIENT),
    aten._euclidean_dist.default: differentiate_as(euclidean_dist, BEYOND_GRADIENT),
    aten._pdist_forward.default: differentiate_as(pdist, BEYOND_GRADIENT),
    aten.dist.default: differentiate_as(dist, SECOND_ORDER),
    aten.linalg_vector_norm.default: differentiate_as(norm, SECOND_ORDER, "has_zero"),
    aten.norm.ScalarOpt_dim: differentiate_as(norm, SECOND_ORDER, "has_zero"),
    aten.std.correction: differentiate_as(std, SECOND_ORDER),
    aten.std_mean.correction: differentiate_as(std_mean, SECOND_ORDER),
}
