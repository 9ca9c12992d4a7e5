"""The norms of a group's gradients, some formed and some factored, and their clipped sum."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._per_sample import clipping
from batchrules._per_sample.clipping import Limit
from batchrules._per_sample.factors.factored import Factored

Grad = Tensor | Factored | None  # with the examples in dim 0; None stands for zeros
Gradients = list[Grad]  # one for each parameter

# A squared norm from Gram matrices errs by a few roundings of its terms. It is trusted while they
# add up to no more than this many times the result; other examples are formed in float64.
MOST_CANCELLATION = 32
SMALL = 4096  # elements of a parameter; from the table of benchmarks/clipping.py
FORMED_BYTES = 16 << 20  # at a time, or else one example's; from benchmarks/clipping.py

_split_into_copies: Any = torch.split_with_sizes_copy  # its stub says that it returns None


class _Measured(NamedTuple):
    norms: Tensor  # (examples,)
    scales: Tensor  # (examples,), or (parameters, examples) if each has its own limit
    trusted: Tensor | None  # (examples,), or None if all are


class Totals:
    """Measures one group after another. With a `limit`, it adds up their clipped gradients."""

    def __init__(self, params: list[Tensor], limit: Limit | None) -> None:
        self._params, self._limit = params, limit
        self._dtype = clipping.norm_dtype(params)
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
        """For each parameter, in float32 at least. None stands for zeros."""
        *sums, bundle = self._sums
        if bundle is not None:
            sizes = [self._params[i].numel() for i in self._small]
            parts = _split_into_copies(bundle, sizes)
            for i, part in zip(self._small, parts, strict=True):
                part, other = part.view_as(self._params[i]), sums[i]
                sums[i] = part if other is None else part + other
        return sums

    def _bundled(self, grads: Gradients, count: int) -> Gradients:
        parts = [x for i in self._small if isinstance(x := grads[i], Tensor)]
        if not parts or len(parts) < len(self._small):
            return grads
        bundled = [*grads, torch.cat([x.reshape(count, -1) for x in parts], 1)]
        for i in self._small:
            bundled[i] = None
        return bundled

    def add(self, grads: Gradients, count: int) -> Tensor:
        """Returns the norms of these `count` examples."""
        norms, trusted = self._measure(self._bundled(grads, count), count)
        for rows, exact in () if trusted is None else redone(grads, trusted):
            norms[rows] = self.add_carefully(exact)
        return norms

    def add_carefully(self, grads: list[Tensor | None]) -> Tensor:
        """For formed gradients of any size, finite or not. It looks at no value."""
        present = [i for i, grad in enumerate(grads) if grad is not None]
        limit = self._limit_of(present)
        sums, norms = clipping.clip_and_sum([x for x in grads if x is not None], limit)
        for i, part in zip(present, sums, strict=False):
            part = part.to(clipping.sum_dtype(self._params[i], self._dtype))
            # Out of place, as an enclosing vmap may batch one group's sum and not another's.
            self._sums[i] = part if (total := self._sums[i]) is None else total + part
        return norms.where(~norms.isfinite(), norms.clamp(max=torch.finfo(self._dtype).max)).to(
            self._dtype
        )

    def _measure(self, grads: Gradients, count: int) -> tuple[Tensor, Tensor | None]:
        """The norms, and which of them can be trusted, or None for all. Only those are added."""
        device = self._params[0].device
        present = {i: grad for i, grad in enumerate(grads) if grad is not None}
        if not present:
            return torch.zeros(count, dtype=self._dtype, device=device), None
        later = {
            i: grad
            for i, grad in present.items()
            if isinstance(grad, Factored) and grad.is_cheaper_formed
        }
        now = {i: grad for i, grad in present.items() if i not in later}
        known = [self._squares(grad) for grad in now.values()]
        size = sum(x.param.numel() * x.dtype.itemsize for x in later.values())
        step = max(1, FORMED_BYTES // size) if size else count
        outcomes = []
        for rows in clipping.in_blocks(count, step):
            formed = {i: grad.formed(rows) for i, grad in later.items()}
            pairs = known if step >= count else [(x[rows], y[rows]) for x, y in known]
            pairs = pairs + [self._squares(grad) for grad in formed.values()]
            outcomes.append(self._judge(pairs, [*now, *later], present, rows))
            self._add_scaled(formed, outcomes[-1], first=len(now))
            del formed
        outcome = outcomes[0] if len(outcomes) == 1 else _joined(outcomes)
        self._add_scaled(now, outcome, first=0)
        return outcome.norms, outcome.trusted

    def _squares(self, grad: Tensor | Factored) -> tuple[Tensor, Tensor]:
        if isinstance(grad, Factored):
            return grad.squares()
        squares = clipping.squared_norms(grad, self._dtype)
        return squares, squares

    def _limit_of(self, positions: list[int]) -> Limit | None:
        return [self._limit[i] for i in positions] if isinstance(self._limit, list) else self._limit

    def _judge(
        self,
        pairs: list[tuple[Tensor, Tensor]],
        order: list[int],
        grads: dict[int, Tensor | Factored],
        rows: slice,
    ) -> _Measured:
        """From the results of `_squares` for the parameters in `order`."""
        device, limits = self._params[0].device, torch.finfo(self._dtype)
        least = limits.tiny**0.5  # a smaller squared norm may have lost terms to underflow
        stacked = lambda xs: torch.stack([x if x.device == device else x.to(device) for x in xs])
        sizes = squares = stacked(x for x, _ in pairs)
        size = total = squares.sum(0)
        # It stays the same if it is in range, and so not NaN.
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
            zero = (_is_zero(grad, rows).to(device) for grad in grads.values())
            trusted |= functools.reduce(torch.logical_and, zero, may_be_zero)
        return _Measured(norms, scales, trusted)

    def _add_scaled(
        self, grads: Mapping[int, Tensor | Factored], measured: _Measured, first: int
    ) -> None:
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
            grad = grad if rows is None else some_of(grad, rows)
            scale = scales if scales.dim() == 1 else scales[place]
            if isinstance(grad, Factored):
                self._sums[i] = grad.added_to(self._sums[i], scale)
            else:
                self._sums[i] = clipping.added_to(self._sums[i], grad, scale)


def _joined(blocks: list[_Measured]) -> _Measured:
    norms, scales, trusted = zip(*blocks, strict=True)
    if all(x is None for x in trusted):
        return _Measured(torch.cat(norms), torch.cat(scales, -1), None)
    pairs = zip(norms, trusted, strict=True)
    masks = [torch.ones_like(x, dtype=torch.bool) if mask is None else mask for x, mask in pairs]
    return _Measured(torch.cat(norms), torch.cat(scales, -1), torch.cat(masks))


def some_of(grad: Tensor | Factored, rows: Tensor) -> Tensor | Factored:
    if isinstance(grad, Factored):
        return grad.rows(rows.to(grad.param.device))
    return grad[rows.to(grad.device)]


def _is_zero(grad: Tensor | Factored, rows: slice) -> Tensor:
    if isinstance(grad, Factored):
        return grad.is_zero()[rows]
    return ~grad[rows, ..., None].flatten(1).any(1)


def redone(grads: Gradients, trusted: Tensor) -> Iterator[tuple[slice, list[Tensor | None]]]:
    """The gradients of each example that is not trusted, with factors multiplied in float64."""
    for row in (~trusted).nonzero()[:, 0].tolist():
        rows = slice(row, row + 1)
        yield rows, [_exactly(grad, rows) for grad in grads]


def _exactly(grad: Tensor | Factored | None, rows: slice) -> Tensor | None:
    if isinstance(grad, Factored):
        return grad.rows(rows, torch.float64).formed()
    return None if grad is None else grad[rows]
