"""The walk of `grad_dots` over its two batches."""

from typing import Any

import torch
from torch import Tensor

from batchrules._control_flow.arguments import Arguments, Rows
from batchrules._core import transforms
from batchrules._per_sample import dots, sinks
from batchrules._per_sample.clipping import norm_dtype
from batchrules._per_sample.factors.factored import Factored
from batchrules._per_sample.job import Walk
from batchrules._per_sample.measuring import Gradients, redone

Part = tuple[Rows, Gradients]  # some of a batch's examples


def all_products(walk: Walk, first: Arguments, second: Arguments) -> Tensor:
    """A row for each example of `first`, and a column for each of `second`."""
    # The batch that is held runs first.
    if first.size < second.size or walk.is_in_order:
        return _products(walk, second, first).T.contiguous()
    return _products(walk, first, second)


def _products(walk: Walk, streamed: Arguments, held: Arguments) -> Tensor:
    """A row for each example of `streamed`, and a column for each of `held`."""
    job, params = walk.job, walk.params
    like = params.leaves[0].new_zeros((), dtype=norm_dtype(params.leaves))
    if held.size == 0:
        return like.new_zeros(streamed.size, 0)
    kept: list[Part] = []
    checked: set[int] = set()  # the parameters whose factors in `kept` are known not to cancel

    def keep(grads: Gradients, rows: Rows) -> Tensor:
        kept.append((rows, [x.kept() if isinstance(x, Factored) else x for x in grads]))
        return like.expand(len(rows))

    def multiply(parts: list[Part]) -> Tensor:
        factored = {i for _, a in parts for _, b in kept for i in dots.cheaper_by_factors(a, b)}
        kept[:] = _precise_parts(kept, factored - checked)
        checked.update(factored)
        parts = parts if parts is kept else _precise_parts(parts, factored)

        def block(a: Part, b: Part) -> Tensor:
            return dots.inner_products(a[1], b[1], like.expand(len(a[0]), len(b[0])), factored)

        table = torch.cat([torch.cat([block(a, b) for b in kept], 1) for a in parts])
        return _in_order(_in_order(table, 0, parts), 1, kept)

    walk.over(held, sinks.Reduced(job.name, held.size, params.leaves, keep))
    is_one_batch = len(streamed.leaves) == len(held.leaves) and all(
        a is b for a, b in zip(streamed.leaves, held.leaves, strict=True)
    )
    would_repeat = job.randomness != "different" and not walk.is_in_order
    if would_repeat and is_one_batch and streamed.structure == held.structure:
        with transforms.without_autocast():
            return multiply(kept)
    reduce = lambda grads, rows: multiply([(rows, grads)])
    sink = sinks.Reduced(job.name, streamed.size, params.leaves, reduce)
    walk.over(streamed, sink)
    return sink.rest.result()[0]


def _precise_parts(parts: list[Part], among: set[int]) -> list[Part]:
    """Sets apart the examples whose factors cannot be multiplied as they are.

    Those with huge or tiny factors get float64. One whose positions nearly cancel is also formed.
    Only the parameters `among` count. The others' gradients will be formed, which is safe.
    """
    return [part for rows, grads in parts for part in _split(rows, grads, among)]


def _split(rows: Rows, grads: Gradients, among: set[int]) -> list[Part]:
    factored = [x for i in among if isinstance(x := grads[i], Factored) and x.pieces]
    if not factored or (precise := dots.are_precise(factored)).all():
        return [(rows, grads)]

    def part(chosen: Tensor) -> Part:
        places = chosen.nonzero()[:, 0]
        return [rows[place] for place in places.tolist()], dots.some_of_each(grads, places)

    others: list[tuple[Rows, Any]]
    if factored[0].dtype == torch.float64:
        others = [(rows[at], formed) for at, formed in redone(grads, precise)]
    else:
        other_rows, narrow = part(~precise)
        others = _split(other_rows, [dots.in_dtype(x, torch.float64) for x in narrow], among)
    return [*others, part(precise)] if precise.any() else others


def _in_order(table: Tensor, dim: int, parts: list[Part]) -> Tensor:
    rows = [row for each, _ in parts for row in each]
    if rows == sorted(rows):
        return table
    return table.index_select(dim, torch.tensor(rows, device=table.device).argsort())
