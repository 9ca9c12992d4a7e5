"""The reducer of `grad_norms` and `clipped_grad`: each example's norm, and the clipped sum."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batchrules._control_flow.arguments import Arguments
from batchrules._per_sample import arithmetic, costs
from batchrules._per_sample.arithmetic import Limit
from batchrules._per_sample.gradients import Formed, Grad, Gradients
from batchrules._per_sample.run import Run

_BUNDLE = -1  # This stands for the index of the small parameters, once they are joined.
_split_into_copies: Any = torch.split_with_sizes_copy  # Its stub says that it returns None.


def clipped(
    run: Run, examples: Arguments, limit: Limit | None
) -> tuple[dict[int, Tensor], Tensor, Tensor, Any]:
    """Returns the clipped sums if there is a `limit`, the norms, the losses and the aux."""
    totals = Totals(run.params.leaves, limit, run.params.dtype, run.can_read_values)
    (norms,), losses, aux = run.over(examples, lambda grads: [totals.add(grads)])
    return totals.sums(), norms, losses, aux


class Totals:
    """Measures one group after another. With a `limit`, it adds up their clipped gradients.

    Examples whose norms cannot be trusted in `dtype` are done again together in float64. One that
    cannot be trusted there either is formed, and goes to `add_carefully`.
    """

    def __init__(
        self, params: list[Tensor], limit: Limit | None, dtype: torch.dtype, can_read_values: bool
    ) -> None:
        self._params, self._limit, self._dtype = params, limit, dtype
        self._can_read_values, self._device = can_read_values, params[0].device
        self._sums: dict[int, Tensor] = {}
        self._in_float64: Totals | None = None
        # Each op costs more than the arithmetic on a small gradient, so those are joined.
        self._small = {
            i: x
            for i, x in enumerate(params)
            if 0 < x.numel() <= costs.SMALL and x.dtype == dtype and x.device == self._device
        }

    def sums(self) -> dict[int, Tensor]:
        """Ends the work, and returns the sums by index. One that is missing is zero."""
        if (bundle := self._sums.pop(_BUNDLE, None)) is not None:
            parts = _split_into_copies(bundle, [x.numel() for x in self._small.values()])
            pairs = zip(self._small.items(), parts, strict=True)
            self._add_sums({i: part.view_as(param) for (i, param), part in pairs})
        if self._in_float64:
            self._add_sums(self._in_float64.sums())
        return self._sums

    def add(self, grads: Gradients) -> Tensor:
        """Adds a group to the sums, and returns its examples' norms."""
        if not grads.present:
            return torch.zeros(len(grads), dtype=self._dtype, device=self._device)
        if not self._can_read_values:
            return self.add_carefully(grads)
        norms, trusted = self._add_trusted(self._bundled(grads), len(grads))
        if all(trusted):
            return norms
        doubtful = torch.tensor(trusted).logical_not().nonzero()
        if self._dtype == torch.float64:
            for place in doubtful:
                norms[place] = self.add_carefully(grads.some(place))
        else:
            wide = self._in_float64 or Totals(self._params, self._limit, torch.float64, True)
            self._in_float64, places = wide, doubtful[:, 0]
            norms[places] = self._narrowed(wide.add(grads.some(places, torch.float64)))
        return norms

    def add_carefully(self, grads: Gradients) -> Tensor:
        """Does what `add` does by forming the gradients. It is right for any values."""
        formed = [grad.formed() for grad in grads.present.values()]
        sums, norms = arithmetic.clip_and_sum(formed, self._limit_of(grads.present))
        self._add_sums(dict(zip(grads.present, sums, strict=False)))
        return self._narrowed(norms)

    def _add_sums(self, parts: dict[int, Tensor]) -> None:
        """Adds out of place, as an enclosing vmap may batch one group's sum and not another's."""
        for i, part in parts.items():
            part = part.to(torch.promote_types(self._params[i].dtype, self._dtype))
            self._sums[i] = self._sums[i] + part if i in self._sums else part

    def _narrowed(self, norms: Tensor) -> Tensor:
        """Converts norms to our dtype, in which a finite one stays finite."""
        largest = min(torch.finfo(self._dtype).max, torch.finfo(norms.dtype).max)
        return norms.where(~norms.isfinite(), norms.clamp(max=largest)).to(self._dtype)

    def _limit_of(self, grads: Mapping[int, Grad]) -> Limit | None:
        return [self._limit[i] for i in grads] if isinstance(self._limit, list) else self._limit

    def _bundled(self, grads: Gradients) -> dict[int, Grad]:
        parts = [x.tensor for i in self._small if isinstance(x := grads.present.get(i), Formed)]
        if len(parts) < max(len(self._small), 2) or isinstance(self._limit, list):
            return grads.present
        bundle = Formed(torch.cat([x.reshape(len(grads), -1) for x in parts], 1), self._dtype)
        return {i: x for i, x in grads.present.items() if i not in self._small} | {_BUNDLE: bundle}

    def _add_trusted(self, grads: dict[int, Grad], count: int) -> tuple[Tensor, list[bool]]:
        """Returns each example's norm and whether it is trusted, and adds the trusted examples.

        Gradients that are cheaper formed are formed, measured and added a few examples at a time.
        """
        to_form = {i: grad for i, grad in grads.items() if grad.is_cheaper_formed}
        others = {i: grad for i, grad in grads.items() if i not in to_form}
        known, limit = [grad.squares for grad in others.values()], self._limit_of(to_form | others)
        size = sum(self._params[i].numel() for i in to_form) * self._dtype.itemsize
        norms, scales, trusted = [], [], []
        for rows in arithmetic.in_blocks(count, costs.formed_at_once(size) if size else count):
            formed = {i: Formed(grad.formed(rows), self._dtype) for i, grad in to_form.items()}
            each = [grad.squares for grad in formed.values()] + [
                x[:, rows] if size else x for x in known
            ]
            norm, scale, trust = self._measure(each, limit, grads, rows)
            self._add_scaled(formed, scale, trust)
            del formed
            norms.append(norm)
            scales.append(scale[len(to_form) :])
            trusted += trust
        joined = [arithmetic.cat(each, 0) for each in zip(*scales, strict=True)]
        self._add_scaled(others, joined, trusted)
        return arithmetic.cat(norms, 0), trusted

    def _measure(
        self, each: list[Tensor], limit: Limit | None, grads: dict[int, Grad], rows: slice
    ) -> tuple[Tensor, list[Tensor], list[bool]]:
        """Takes each parameter's `squares` for these `rows` of `grads`.

        Returns the norms, each parameter's scales that clip it, and which examples to trust.
        """
        limits = torch.finfo(self._dtype)
        least = limits.tiny**0.5  # a smaller squared norm or scale may lose terms to underflow
        stacked = torch.stack([x.to(self._device) for x in each])
        total, size = stacked.sum(0).unbind()
        norms, trusted = total.sqrt(), arithmetic.is_precise(total, size, self._dtype, least)
        if isinstance(limit, list):
            bounds, (squares, sizes) = stacked.new_tensor(limit)[:, None], stacked.unbind(1)
            scales = (bounds / squares.clamp(min=0).sqrt()).clamp(max=1)
            # A parameter's own norm need not be precise if it is far below its limit.
            decisive = torch.maximum(squares, bounds.square())
            is_precise = arithmetic.is_precise(decisive, sizes, self._dtype, least)
            trusted &= (is_precise & (scales > least)).all(0)
        else:
            scales = torch.div(limit or math.inf, norms).clamp_(max=1)
            trusted &= scales > least
        trust = [True] * len(total)
        if not trusted.all():
            if (may_be_zero := (size < limits.max) & (total == 0)).any():
                zero = (grad.is_zero()[rows].to(self._device) for grad in grads.values())
                trusted |= functools.reduce(torch.logical_and, zero, may_be_zero)
            trust = trusted.tolist()
        norms, scales = norms.to(self._dtype), scales.to(self._dtype)
        return norms, list(scales) if scales.dim() > 1 else [scales] * len(each), trust

    def _add_scaled(
        self, grads: Mapping[int, Grad], scales: list[Tensor], trusted: list[bool]
    ) -> None:
        """Adds the trusted examples. `scales` starts with a tensor for each of `grads`."""
        if self._limit is None or not grads or not any(trusted):
            return
        # The others must be left out, since a scale of 0 would not remove a NaN.
        places = None if all(trusted) else torch.tensor(trusted).nonzero()[:, 0]
        for (i, grad), scale in zip(grads.items(), scales, strict=False):
            if places is not None:
                grad, scale = grad.some(places), scale[places]
            self._sums[i] = grad.added_to(self._sums.get(i), scale)
