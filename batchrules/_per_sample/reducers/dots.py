"""The reducer of `grad_dots`: it holds one batch's gradients, and streams the other's past them."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from batchrules._control_flow.arguments import Arguments
from batchrules._core import transforms
from batchrules._per_sample.factors import products
from batchrules._per_sample.factors.factored import MOST_CANCELLATION, Factored
from batchrules._per_sample.gradients import Formed, Grad, Gradients
from batchrules._per_sample.run import Run

_SMALL_GROUP = 8  # for fewer examples, the Python of a product takes longer than its arithmetic


def all_products(run: Run, first: Arguments, second: Arguments) -> Tensor:
    """Returns a row for each example of `first`, and a column for each of `second`."""
    # The batch that is held runs first.
    if first.size < second.size or run.is_in_order:
        return _products(run, second, first).T.contiguous()
    return _products(run, first, second)


def _products(run: Run, streamed: Arguments, held: Arguments) -> Tensor:
    like = run.params.leaves[0].new_zeros((), dtype=run.params.dtype)
    if held.size == 0:
        return like.new_zeros(streamed.size, held.size)
    kept: list[Gradients] = []
    checked: set[int] = set()  # the parameters whose factors in `kept` are known not to cancel

    def keep(grads: Gradients) -> list[Tensor]:
        each = {i: x.kept() if isinstance(x, Factored) else x for i, x in grads.present.items()}
        kept.append(Gradients(grads.rows, each))
        return []

    def multiply(parts: list[Gradients]) -> Tensor:
        factored = {i for a in parts for b in kept for i in _cheaper_by_factors(a, b)}
        kept[:] = [part for grads in kept for part in _precise_parts(grads, factored - checked)]
        checked.update(factored)
        if parts is not kept:
            parts = [part for grads in parts for part in _precise_parts(grads, factored)]
        blocks = [torch.cat([_block(a, b, like, factored) for b in kept], 1) for a in parts]
        return _in_order(_in_order(torch.cat(blocks), 0, parts), 1, kept)

    run.over(held, keep)
    with transforms.without_autocast():
        kept[:] = _with_small_groups_joined(kept)
    is_one_batch = len(streamed.leaves) == len(held.leaves) and all(
        a is b for a, b in zip(streamed.leaves, held.leaves, strict=True)
    )
    would_repeat = run.options.randomness != "different" and not run.is_in_order
    if would_repeat and is_one_batch and streamed.structure == held.structure:
        with transforms.without_autocast():
            return multiply(kept)
    (table,), _, _ = run.over(streamed, lambda grads: [multiply([grads])])
    return table


def _with_small_groups_joined(parts: list[Gradients]) -> list[Gradients]:
    """Joins those of similar shapes, or else looped examples would take a call for each pair."""
    small = [part for part in parts if len(part) < _SMALL_GROUP]
    if len(small) < 2:
        return parts
    alike = defaultdict(list)
    for part in small:
        part.present = {i: _compact(grad) for i, grad in part.present.items()}
        alike[tuple((i, _kind(grad)) for i, grad in part.present.items())].append(part)
    return [*(x for x in parts if len(x) >= _SMALL_GROUP), *map(_joined, alike.values())]


def _compact(grad: Grad) -> Grad:
    """Forms a gradient that is smaller than its factors would be once they are joined."""
    if isinstance(grad, Formed) or grad.pieces is None:
        return grad
    size = sum(x.place.sizes[0] * x.steps * sum(x.place.sizes[1:]) for x in grad.pieces)
    return Formed(grad.formed(), grad.dtype) if size > grad.param.numel() else grad


def _kind(grad: Grad) -> Hashable:
    """Gradients of one kind can be joined, and padding at most doubles their size."""
    if isinstance(grad, Formed):
        return grad.tensor.dtype
    if grad.pieces is None or grad.penalties:
        return id(grad)
    return tuple((x.place, x.steps.bit_length(), x.lookups.bit_length()) for x in grad.pieces)


def _joined(parts: list[Gradients]) -> Gradients:
    def join(grads: list[Any]) -> Grad:
        if isinstance(grads[0], Factored):
            return Factored.joined(grads)
        return Formed(torch.cat([grad.tensor for grad in grads]), grads[0].dtype)

    if len(parts) == 1:
        return parts[0]
    present = {i: join([part.present[i] for part in parts]) for i in parts[0].present}
    return Gradients([row for part in parts for row in part.rows], present)


def _cheaper_by_factors(a: Gradients, b: Gradients) -> list[int]:
    """The positions of the parameters whose gradients are better not formed."""
    shared = a.present.keys() & b.present.keys()
    return [i for i in shared if products.is_cheaper_by_factors(a.present[i], b.present[i])]


def _precise_parts(grads: Gradients, among: set[int]) -> list[Gradients]:
    """Sets apart the examples whose factors cannot be multiplied as they are.

    Those with huge or tiny factors get float64. One whose positions nearly cancel is also formed.
    Only the parameters `among` count. The others' gradients will be formed, which is safe.
    """
    factored = [
        x for i in among if isinstance(x := grads.present.get(i), Factored) and x.pieces is not None
    ]
    if not factored or (precise := _are_precise(factored)).all():
        return [grads]
    good, bad = precise.nonzero()[:, 0], (~precise).nonzero()[:, 0]
    if factored[0].dtype == torch.float64:
        others = [grads.formed_alone(place) for place in bad.tolist()]
    else:
        others = _precise_parts(grads.some(bad, torch.float64), among)
    return [*others, grads.some(good)] if len(good) else others


def _are_precise(grads: list[Factored]) -> Tensor:
    """For each example: whether products of its factors neither cancel nor leave their range.

    If that holds for each of two examples with itself, it holds for the two together.
    """
    device, limits = grads[0].param.device, torch.finfo(grads[0].dtype)
    pairs = [torch.stack(grad.squares()).to(device) for grad in grads]
    squares, sizes = functools.reduce(torch.add, pairs)
    most = (MOST_CANCELLATION * squares).clamp_(max=limits.max)
    precise = sizes.clamp(min=limits.tiny / limits.eps) <= most
    if precise.all():
        return precise
    return precise | torch.stack([grad.is_zero().to(device) for grad in grads]).all(0)


def _block(a: Gradients, b: Gradients, like: Tensor, among: set[int]) -> Tensor:
    """Returns the products of two groups, with the dtype and device of `like`.

    Only the parameters `among` may go without being formed, and `_are_precise` must hold for them.
    """
    table, limits = _summed(a, b, like, among), torch.finfo(like.dtype)
    if like.dtype == torch.float64 or transforms.is_transformed() or transforms.is_traced():
        return table
    # A sum that is not finite, or is tiny, may have had terms that were out of range.
    sizes = table.abs()
    doubtful = (sizes.clamp(limits.tiny / limits.eps, limits.max) != sizes) & (sizes != 0)
    if not doubtful.any():
        return table
    rows, columns = (doubtful.any(dim).nonzero()[:, 0] for dim in (1, 0))
    again = _summed(a.some(rows), b.some(columns), like.double(), among)
    return table.index_put((rows[:, None], columns), again.to(table.dtype))


def _summed(a: Gradients, b: Gradients, like: Tensor, among: set[int]) -> Tensor:
    total = like.expand(len(a), len(b))
    for i, x in a.present.items():
        if (y := b.present.get(i)) is not None:
            is_wide = any(isinstance(z, Factored) and z.dtype == torch.float64 for z in (x, y))
            dtype = torch.float64 if is_wide else like.dtype
            total = total + products.inner_products(x, y, dtype, i in among).to(like.device)
    return total.to(like.dtype)


def _in_order(table: Tensor, dim: int, parts: list[Gradients]) -> Tensor:
    rows = [row for part in parts for row in part.rows]
    if rows == sorted(rows):
        return table
    return table.index_select(dim, torch.tensor(rows, device=table.device).argsort())
