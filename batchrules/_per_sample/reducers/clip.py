"""The reducer of `grad_norms` and `clipped_grad`: each example's norm, and the clipped sum."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._control_flow.arguments import Arguments
from batchrules._per_sample import arithmetic, costs
from batchrules._per_sample.arithmetic import Limit
from batchrules._per_sample.factors.factored import MOST_CANCELLATION
from batchrules._per_sample.gradients import Formed, Grad, Gradients
from batchrules._per_sample.run import Run

SMALL = 4096  # elements of a parameter; from the table of benchmarks/clipping.py

_split_into_copies: Any = torch.split_with_sizes_copy  # its stub says that it returns None


class _Measured(NamedTuple):
    norms: Tensor  # (examples,)
    scales: Tensor  # (examples,), or (parameters, examples) if each has its own limit
    trusted: Tensor | None  # (examples,), or None if all are


def clipped(
    run: Run, examples: Arguments, limit: Limit | None
) -> tuple[list[Tensor | None], Tensor, Tensor, Any]:
    """Returns the clipped sums if there is a `limit`, the norms, the losses and the aux."""
    params = run.params
    totals = Totals(params.leaves, limit, params.dtype)
    if examples.size == 0:
        empty = params.leaves[0].new_zeros(0, dtype=params.dtype)
        return totals.sums(), empty, empty.clone(), None
    add = totals.add if run.can_read_values else totals.add_carefully
    (norms,), losses, aux = run.over(examples, lambda grads: [add(grads)])
    return totals.sums(), norms, losses, aux


class Totals:
    """Measures one group after another. With a `limit`, it adds up their clipped gradients.

    Examples that cannot be measured in `dtype` are done again together in float64. One that still
    cannot is formed.
    """

    def __init__(self, params: list[Tensor], limit: Limit | None, dtype: torch.dtype) -> None:
        self._params, self._limit, self._dtype = params, limit, dtype
        self._in_float64: Totals | None = None
        self._sums: list[Tensor | None] = [None] * (len(params) + 1)  # the last is the bundle's
        # Each op costs more than the arithmetic on a small gradient, so these are joined.
        like = params[0].device, self._dtype
        small = [
            i
            for i, x in enumerate(params)
            if 0 < x.numel() <= SMALL and (x.device, x.dtype) == like
        ]
        self._small = small if len(small) > 1 and not isinstance(limit, list) else []

    def sums(self) -> list[Tensor | None]:
        """Returns each parameter's sum, in float32 at least. None stands for zeros."""
        *sums, bundle = self._sums
        if bundle is not None:
            sizes = [self._params[i].numel() for i in self._small]
            parts = _split_into_copies(bundle, sizes)
            for i, part in zip(self._small, parts, strict=True):
                part, other = part.view_as(self._params[i]), sums[i]
                sums[i] = part if other is None else part + other
        for i, part in enumerate(self._in_float64.sums() if self._in_float64 else ()):
            if part is not None:
                sums[i] = self._plus(sums[i], part, i)
        return sums

    def add(self, grads: Gradients) -> Tensor:
        """Returns the norms of these examples."""
        norms, _, trusted = self._measure(self._bundled(grads), len(grads))
        if trusted is None or not len(doubtful := (~trusted).nonzero()[:, 0]):
            return norms
        if self._dtype == torch.float64:
            for place in doubtful.tolist():
                norms[place : place + 1] = self.add_carefully(grads.formed_alone(place))
            return norms
        self._in_float64 = self._in_float64 or Totals(self._params, self._limit, torch.float64)
        norms[doubtful] = self._narrowed(self._in_float64.add(grads.some(doubtful, torch.float64)))
        return norms

    def add_carefully(self, grads: Gradients) -> Tensor:
        """Takes formed gradients of any size, finite or not, and looks at no value."""
        formed = [grad.formed() for grad in grads.present.values()]
        sums, norms = arithmetic.clip_and_sum(formed, self._limit_of([*grads.present]))
        for i, part in zip(grads.present, sums, strict=False):
            self._sums[i] = self._plus(self._sums[i], part, i)
        return self._narrowed(norms)

    def _plus(self, total: Tensor | None, part: Tensor, position: int) -> Tensor:
        """Adds out of place, as an enclosing vmap may batch one group's sum and not another's."""
        part = part.to(torch.promote_types(self._params[position].dtype, self._dtype))
        return part if total is None else total + part

    def _narrowed(self, norms: Tensor) -> Tensor:
        """A finite norm stays finite."""
        largest = torch.finfo(self._dtype if norms.itemsize > self._dtype.itemsize else norms.dtype)
        return norms.where(~norms.isfinite(), norms.clamp(max=largest.max)).to(self._dtype)

    def _bundled(self, grads: Gradients) -> dict[int, Grad]:
        parts = [x.tensor for i in self._small if isinstance(x := grads.present.get(i), Formed)]
        if not parts or len(parts) < len(self._small):
            return grads.present
        bundle = Formed(torch.cat([x.reshape(len(grads), -1) for x in parts], 1), self._dtype)
        bundled = {**grads.present, len(self._params): bundle}
        for i in self._small:
            del bundled[i]
        return bundled

    def _measure(self, grads: dict[int, Grad], count: int) -> _Measured:
        """Adds to the sums only the examples whose norms can be trusted."""
        if not grads:
            zeros = torch.zeros(count, dtype=self._dtype, device=self._params[0].device)
            return _Measured(zeros, zeros, None)
        later = {i: grad for i, grad in grads.items() if grad.is_cheaper_formed}
        now = {i: grad for i, grad in grads.items() if i not in later}
        known = [grad.squares() for grad in now.values()]
        size = sum(self._params[i].numel() for i in later) * self._dtype.itemsize
        step = costs.formed_at_once(size) if size else count
        outcomes = []
        for rows in arithmetic.in_blocks(count, step):
            formed = {i: Formed(grad.formed(rows), self._dtype) for i, grad in later.items()}
            pairs = known if step >= count else [(x[rows], y[rows]) for x, y in known]
            pairs = pairs + [grad.squares() for grad in formed.values()]
            outcomes.append(self._judge(pairs, [*now, *later], grads, rows))
            self._add_scaled(formed, outcomes[-1], first=len(now))
            del formed
        outcome = outcomes[0] if len(outcomes) == 1 else _joined(outcomes)
        self._add_scaled(now, outcome, first=0)
        return outcome

    def _limit_of(self, positions: list[int]) -> Limit | None:
        return [self._limit[i] for i in positions] if isinstance(self._limit, list) else self._limit

    def _judge(
        self,
        pairs: list[tuple[Tensor, Tensor]],
        order: list[int],
        grads: dict[int, Grad],
        rows: slice,
    ) -> _Measured:
        """`pairs` holds the results of `squares` for the parameters in `order`."""
        device, limits = self._params[0].device, torch.finfo(self._dtype)
        least = limits.tiny**0.5  # a smaller squared norm may have lost terms to underflow
        stacked = lambda xs: torch.stack([x if x.device == device else x.to(device) for x in xs])
        sizes = squares = stacked(x for x, _ in pairs)
        size = total = squares.sum(0)
        # A total that is NaN or out of range fails this test.
        trusted = total.clamp(least, limits.max) == total
        if any(x is not y for x, y in pairs):
            size = (sizes := stacked(y for _, y in pairs)).sum(0)
            trusted &= size <= (MOST_CANCELLATION * total).clamp_(max=limits.max)
        norms, limit = total.sqrt(), self._limit_of(order)
        if isinstance(limit, list):
            bounds = squares.new_tensor(limit)[:, None]
            decisive = torch.maximum(squares, bounds.square())
            scales = (bounds / squares.clamp(min=0).sqrt()).clamp(max=1)
            is_precise = (sizes <= MOST_CANCELLATION * decisive) & (decisive > least)
            trusted &= (is_precise & (scales > least)).all(0)
        else:
            scales = torch.div(limit or math.inf, norms).clamp_(max=1)
            trusted &= scales > least
        norms, scales = norms.to(self._dtype), scales.to(self._dtype)
        if trusted.all():
            return _Measured(norms, scales, None)
        if (may_be_zero := (size < limits.max) & (total == 0)).any():
            zero = (grad.is_zero()[rows].to(device) for grad in grads.values())
            trusted |= functools.reduce(torch.logical_and, zero, may_be_zero)
        return _Measured(norms, scales, trusted)

    def _add_scaled(self, grads: Mapping[int, Grad], measured: _Measured, first: int) -> None:
        """`first` is the place of the first of these parameters among those that were judged."""
        if self._limit is None or not grads:
            return
        _, scales, trusted = measured
        # A scale of 0 would not remove a NaN.
        rows = None if trusted is None else trusted.nonzero()[:, 0]
        if rows is not None and not len(rows):
            return
        scales = scales if rows is None else scales[..., rows]
        for place, (i, grad) in enumerate(grads.items(), first):
            grad = grad if rows is None else grad.some(rows)
            scale = scales if scales.dim() == 1 else scales[place]
            self._sums[i] = grad.added_to(self._sums[i], scale)


def _joined(blocks: list[_Measured]) -> _Measured:
    norms, scales, trusted = zip(*blocks, strict=True)
    if all(x is None for x in trusted):
        return _Measured(torch.cat(norms), torch.cat(scales, -1), None)
    pairs = zip(norms, trusted, strict=True)
    masks = [torch.ones_like(x, dtype=torch.bool) if mask is None else mask for x, mask in pairs]
    return _Measured(torch.cat(norms), torch.cat(scales, -1), torch.cat(masks))
