"""Derivatives of cumulative products and sums of exponentials.

Each rule scans by doubling: after the step with shift k, an element has met the 2k - 1 before it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import differentiate_as
from batchrules._core.tables import aten
from batchrules._derivatives._formulas import holds_everywhere, in_place, variation, widened
from batchrules._derivatives._orders import BEYOND_GRADIENT, SECOND_ORDER, highest_order, is_reverse


def _shifts(length: int) -> Iterator[int]:
    return (1 << step for step in range((length - 1).bit_length()))


def cumprod(op: OpOverload, self: Tensor, dim: int, *, dtype: torch.dtype | None) -> Any:
    """Torch's formulas divide by the input, so their own derivatives are wrong at a zero."""
    if self.is_cpu and self.is_floating_point() and not (dtype or is_reverse(self)):
        # Far from zero, torch's tangent keeps enough digits for one more derivative.
        least = torch.finfo(self.dtype).eps ** (1 / 3)
        if highest_order() <= 3 and holds_everywhere(lambda x: x.abs() > least, self):
            return NotImplemented
    if self.numel() <= 1:
        return self.to(dtype or self.dtype, copy=True)
    x = widened(self.to(dtype or self.dtype)).movedim(dim, 0)
    for shift in _shifts(len(x)):
        x = torch.cat([x[:shift], x[shift:] * x[:-shift]])
    return x.movedim(0, dim).to(dtype or self.dtype, copy=True).contiguous()


def _starts_near_its_peak(self: Tensor, dim: int) -> bool:
    """Whether torch's tangent is right. It adds 1e-13 to sums in which the largest term is 1."""
    if not self.is_cpu or self.dtype not in (torch.float32, torch.float64) or is_reverse(self):
        return False
    reach = math.log(max(torch.finfo(self.dtype).eps, 1e-10) / 1e-13)
    return holds_everywhere(lambda x: x.amax(dim) - x.select(dim, 0) < reach, self)


def _share(part: Tensor, whole: Tensor) -> Tensor:
    """Divides two numbers, given their logarithms. A share of nothing is 0."""
    return (part - whole).exp().where(whole.isfinite(), 0)


def logcumsumexp(op: OpOverload, self: Tensor, dim: int) -> Any:
    """Torch's tangent scales every sum by the largest score of all, and so loses the early sums.

    Its gradient takes the logarithm of the cotangent, whose derivative is NaN at a zero.
    """
    if self.numel() <= 1:
        return self.clone()
    from_end = dim % self.dim() - self.dim()  # this is the same dim in the whole batch
    if _starts_near_its_peak(self, from_end):
        return NotImplemented
    x = widened(self)
    totals = x.detach().logcumsumexp(dim)
    reach = math.log(torch.finfo(x.dtype).max) / (highest_order() + 1)
    is_narrow = lambda totals: totals.select(from_end, -1) - totals.select(from_end, 0) < reach
    if not x.is_complex() and holds_everywhere(is_narrow, totals):  # one scale serves every sum
        logs = (x - totals.narrow(dim, -1, 1)).exp().cumsum(dim).log()
        return (logs + (totals - logs.detach())).to(self.dtype)
    x, totals = x.movedim(dim, 0), totals.movedim(dim, 0)
    sums = _share(x.detach(), totals) * variation(x).exp()  # each is relative to its own total
    for shift in _shifts(len(x)):
        earlier = sums[:-shift] * _share(totals[:-shift], totals[shift:])
        sums = torch.cat([sums[:shift], sums[shift:] + earlier])
    result = totals + variation(sums.where(totals.isfinite(), 1).log())
    return result.movedim(0, dim).to(self.dtype).contiguous()


RULES = {
    aten.cumprod.default: differentiate_as(cumprod, SECOND_ORDER),
    aten.cumprod_.default: differentiate_as(in_place(aten.cumprod.default, cumprod), SECOND_ORDER),
    aten.logcumsumexp.default: differentiate_as(logcumsumexp, BEYOND_GRADIENT),
}
