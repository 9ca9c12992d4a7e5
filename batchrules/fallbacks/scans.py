"""Derivatives of cumulative products and sums of exponentials.

Each rule scans by doubling: after the step with shift k, an element has met the 2k - 1 before it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batchrules._core.plumbing import differentiate_as
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._derivatives import (
    BEYOND_GRADIENT,
    SECOND_ORDER,
    has_lone_tangent,
    highest_order,
    holds_everywhere,
    in_place,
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
    primal, tangent = forward_ad.unpack_dual(x) if has_lone_tangent(x) else (x.detach(), None)
    totals = primal.logcumsumexp(dim)
    dim = dim % x.dim() - x.dim()  # from the end, which holds for all examples together too
    reach = math.log(torch.finfo(x.dtype).max) / (highest_order() + 1)
    is_narrow = lambda totals: totals.select(dim, -1) - totals.select(dim, 0) < reach
    if not x.is_complex() and holds_everywhere(is_narrow, totals):
        last = totals.narrow(dim, -1, 1)  # one scale serves every sum
        if tangent is not None:
            shares = (primal - last).exp()
            slopes = (shares * tangent).cumsum(dim) / shares.cumsum(dim)
            return forward_ad.make_dual(totals, slopes).to(self.dtype)
        logs = (x - last).exp().cumsum(dim).log()
        return (totals + (logs - logs.detach())).to(self.dtype)
    x, totals = x.movedim(dim, 0), totals.movedim(dim, 0)
    sums = _share(x.detach(), totals) * variation(x).exp()  # each relative to its own total
    for shift in _shifts(len(x)):
        earlier = sums[:-shift] * _share(totals[:-shift], totals[shift:])
        sums = torch.cat([sums[:shift], sums[shift:] + earlier])
    result = totals + variation(sums.where(totals.isfinite(), 1).log())
    return result.movedim(0, dim).to(self.dtype).contiguous()


_CUMPROD = differentiate_as(cumprod, SECOND_ORDER)

DERIVATIVES = {
    aten.cumprod.default: _CUMPROD,
    aten.cumprod_.default: in_place(_CUMPROD),
    aten.logcumsumexp.default: differentiate_as(logcumsumexp, BEYOND_GRADIENT),
}
