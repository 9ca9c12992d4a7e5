"""Derivatives of reductions."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Taken, differentiate_as
from batchrules._core.tables import aten
from batchrules._core.transforms import make_dual, unpack_dual
from batchrules._derivatives._formulas import formula
from batchrules._derivatives._orders import BEYOND_GRADIENT, SECOND_ORDER
from batchrules._derivatives.indexed_products import scattered_product


@formula
def segments(
    data: Tensor, reduce: str, *, lengths: Any, offsets: Any, axis: int, initial: Any, **_: Any
) -> Tensor:
    """Scatters the data, with a spare segment at each end for what lies in no segment."""
    axis %= data.dim()
    bounds = torch.constant_pad_nd(lengths.cumsum(-1), (1, 0)) if offsets is None else offsets
    places = torch.arange(data.shape[axis], device=data.device)
    index = (bounds.unsqueeze(-2) <= places.unsqueeze(-1)).sum(-1)
    index = index.view(*index.shape, *[1] * (data.dim() - axis - 1)).expand_as(data)
    count = bounds.shape[-1] - 1
    start = data.new_full((*data.shape[:axis], count + 2, *data.shape[axis + 1 :]), initial or 0)
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    counts_start = initial is not None and reduce != "mean"
    if how == "prod":  # the intercept for products of zeros does not meet a call that is made here
        result = scattered_product(start, axis, index, data, counts_start)
    else:
        result = start.scatter_reduce(axis, index, data, how, include_self=counts_start)
    return result.narrow(axis, 1, count)


@formula
def renorm(self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Torch's formulas differentiate the norm of a slice of zeros too, which gives NaN."""
    others = [each for each in range(self.dim()) if each != dim % self.dim()]
    norms = lambda x: torch.linalg.vector_norm(x, p, others, keepdim=True)
    shrinks = norms(self.detach()) > maxnorm
    return self * (maxnorm / (norms(self.where(shrinks, 1)) + 1e-7)).where(shrinks, 1)


def safe_softmax(op: OpOverload, self: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """Torch's tangent has a gradient of NaN if a whole row is masked."""
    x, tangent = unpack_dual(self)
    shares = op(x, dim, dtype)
    moved = shares * tangent.to(shares.dtype).masked_fill(x == -torch.inf, 0)
    return make_dual(shares, moved - shares * moved.sum(dim, keepdim=True))


def real_product(op: OpOverload, self: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """Torch's tangent keeps the imaginary parts that a real `dtype` discards."""
    if dtype is None or dtype.is_complex or not self.is_complex():
        return NotImplemented
    return op(self.real, *args, dtype=dtype)


RULES = {
    aten._safe_softmax.default: differentiate_as(safe_softmax, Taken.OVER_FORWARD),
    aten.prod.default: differentiate_as(real_product, Taken.OVER_FORWARD),
    aten.prod.dim_int: differentiate_as(real_product, Taken.OVER_FORWARD),
    aten.renorm.default: differentiate_as(renorm, SECOND_ORDER, "has_zero"),
    aten.segment_reduce.default: differentiate_as(segments, BEYOND_GRADIENT),
}
