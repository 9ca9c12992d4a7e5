"""The walk of `grad_dots` over its two batches."""

from typing import Any

import torch
from torch import Tensor

from batchrules._control_flow.arguments import Arguments, Rows
from batchrules._control_flow.draws import Draws
from batchrules._core import transforms
from batchrules._per_sample import dots, sinks
from batchrules._per_sample.clipping import norm_dtype
from batchrules._per_sample.factors.factored import Factored
from batchrules._per_sample.inputs import Params
from batchrules._per_sample.job import Job, recording
from batchrules._per_sample.measuring import Gradients, Totals, redone, some_of


def all_products(job: Job, params: Params, streamed: Arguments, held: Arguments) -> Tensor:
    """A row for each example of `streamed`, and a column for each of `held`."""
    like = params.leaves[0].new_zeros((), dtype=norm_dtype(params.leaves))
    if held.size == 0:
        return like.new_zeros(streamed.size, 0)
    kept: list[tuple[Rows, Gradients]] = []

    def keep(grads: Gradients, rows: Rows) -> Tensor:
        grads = [x.kept() if isinstance(x, Factored) else x for x in grads]
        kept.extend(_precise_parts(params, grads, rows))
        return like.expand(len(rows))

    def multiply(parts: list[tuple[Rows, Gradients]]) -> Tensor:
        table = [
            torch.cat([dots.inner_products(a, b, like.expand(len(i), len(j))) for j, b in kept], 1)
            for i, a in parts
        ]
        return _in_order(_in_order(torch.cat(table), 0, parts), 1, kept)

    draws = Draws(job.randomness, params.leaves + streamed.leaves + held.leaves)
    job.run(params, held, sinks.Reduced(job.name, held.size, params.leaves, keep), draws)
    is_one_batch = len(streamed.leaves) == len(held.leaves) and all(
        a is b for a, b in zip(streamed.leaves, held.leaves, strict=True)
    )
    if is_one_batch and streamed.structure == held.structure:
        with recording(), transforms.without_autocast():
            return multiply(kept)
    reduce = lambda grads, rows: multiply(_precise_parts(params, grads, rows))
    sink = sinks.Reduced(job.name, streamed.size, params.leaves, reduce)
    job.run(params, streamed, sink, draws)
    return sink.rest.result()[0]


def _precise_parts(params: Params, grads: Gradients, rows: Rows) -> list[tuple[Rows, Gradients]]:
    """An example whose positions nearly cancel becomes a part of its own, formed in float64."""
    # One position cannot cancel, and measuring would form a gradient that is cheaper formed.
    risky: Gradients = [x if isinstance(x, Factored) and x.may_cancel else None for x in grads]
    if not any(risky):
        return [(rows, grads)]
    trusted = Totals(params.leaves, None).measure(risky, len(rows))[1]
    if trusted is None:
        return [(rows, grads)]
    parts: list[tuple[Rows, Any]] = [(rows[at], exact) for at, exact in redone(grads, trusted)]
    if len(places := trusted.nonzero()[:, 0]):
        others = [None if grad is None else some_of(grad, places) for grad in grads]
        parts.append(([rows[place] for place in places.tolist()], others))
    return parts


def _in_order(table: Tensor, dim: int, parts: list[tuple[Rows, Gradients]]) -> Tensor:
    rows = [row for each, _ in parts for row in each]
    if rows == sorted(rows):
        return table
    return table.index_select(dim, torch.tensor(rows, device=table.device).argsort())
