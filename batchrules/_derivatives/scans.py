"""Derivatives of cumulative products and sums of exponentials.

Each rule scans by doubling: after the step with shift k, an element has met the 2k - 1 before it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batchrules._core.plumbing import differentiate_as
from batchrules._core.tables import aten
from batchrules._derivatives._parts import (
    BEYOND_GRADIENT,
    SECOND_ORDER,
    highest_order,
    holds_everywhere,
    in_place,
    is_reverse,
    unless,
    variation,
    widened,
)


def _shifts(length: int) -> Iterator[int]:
    return (1 << step for step in range((length - 1).bit_length()))


def cumprod(self: Tensor, dim: int, *, dtype: torch.dtype | None) -> Any:
    """Torch's formulas divide by the input, so their own derivatives are wrong at a zero."""
    if self.numel() <= 1:
        return self.to(dtype or self.dtype, copy=True)
    x = widened(self.to(dtype or self.dtype)).movedim(dim, 0)
    for shift in _shifts(len(x)):
        x = torch.cat([x[:shift], x[shift:] * x[:-shift]])
    return x.movedim(0, dim).to(dtype or self.dtype, copy=True).contiguous()


def _is_far_from_zero(self: Tensor, dim: int, *, dtype: torch.dtype | None) -> bool:
    """Then torch's tangent keeps enough digits for one more derivative. Its gradient is slow."""
    if is_reverse(self) or highest_order() > 3 or dtype is not None:
        return False
    least = torch.finfo(self.dtype).eps ** (1 / 3)
    return holds_everywhere(lambda x: x.abs() > least, self)


def _starts_near_its_peak(self: Tensor, dim: int) -> bool:
    """Then torch's tangent is right: it adds 1e-13 to sums in which the largest term is 1."""
    if self.numel() <= 1 or self.element_size() < 4 or is_reverse(self):
        return False
    dim = dim % self.dim() - self.dim()
    reach = math.log(max(torch.finfo(self.dtype).eps, 1e-10) / 1e-13)
    return holds_everywhere(lambda x: x.amax(dim) - x.select(dim, 0) < reach, self)


def _share(part: Tensor, whole: Tensor) -> Tensor:
    """From logarithms. A share of nothing is 0."""
    return (part - whole).exp().where(whole.isfinite(), 0)


def logcumsumexp(self: Tensor, dim: int) -> Any:
    """Torch's tangent scales every sum by the largest score of all, and so loses the early sums.

    Its gradient takes the logarithm of the cotangent, whose derivative is NaN at a zero.
    """
    if self.numel() <= 1:
        return self.clone()
    x = widened(self)
    totals = x.detach().logcumsumexp(dim)
    dim = dim % x.dim() - x.dim()  # from the end, which holds for all examples together too
    reach = math.log(torch.finfo(x.dtype).max) / (highest_order() + 1)
    is_narrow = lambda totals: totals.select(dim, -1) - totals.select(dim, 0) < reach
    is_moderate = not x.is_complex() and holds_everywhere(lambda x: x.abs() < reach, totals)
    if is_moderate or (not x.is_complex() and holds_everywhere(is_narrow, totals)):
        scaled = x if is_moderate else x - totals.narrow(dim, -1, 1)  # one scale serves every sum
        logs = scaled.exp().cumsum(dim).log()
        return (logs + (totals - logs.detach())).to(self.dtype)
    x, totals = x.movedim(dim, 0), totals.movedim(dim, 0)
    sums = _share(x.detach(), totals) * variation(x).exp()  # each relative to its own total
    for shift in _shifts(len(x)):
        earlier = sums[:-shift] * _share(totals[:-shift], totals[shift:])
        sums = torch.cat([sums[:shift], sums[shift:] + earlier])
    result = totals + variation(sums.where(totals.isfinite(), 1).log())
    return result.movedim(0, dim).to(self.dtype).contiguous()


_CUMPROD = unless(_is_far_from_zero, differentiate_as(cumprod, SECOND_ORDER))

RULES = {
    aten.cumprod.default: _CUMPROD,
    aten.cumprod_.default: in_place(_CUMPROD),
    aten.logcumsumexp.default: unless(
        _starts_near_its_peak, differentiate_as(logcumsumexp, BEYOND_GRADIENT, "scores_far_apart")
    ),
}
