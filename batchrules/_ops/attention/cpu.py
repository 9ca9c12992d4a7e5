"""The CPU backend: `batchrules::attention`, the fused kernel with derivatives of any order."""

import torch
from torch import Tensor

from batchrules._ops.attention.masks import as_additive


def can_run(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, gqa: bool
) -> bool:
    """True wherever stock fuses on the CPU, and also for other ranks and strides."""
    q, k = query.shape, key.shape
    if len(q) != len(k) or k != value.shape or q[:-3] != k[:-3] or q[-1] != k[-1]:
        return False
    if 0 in q or 0 in k:
        return False
    if gqa and (len(q) < 3 or q[-3] % k[-3] != 0):
        return False
    if (not gqa and q[:-2] != k[:-2]) or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (k[-2], *reversed(q[:-1])), strict=False)
    if mask.dim() > len(q) or any(size != full and size != 1 for size, full in sizes):
        return False
    # Where stock does not fuse, it refuses a mask together with is_causal, and it gives a float
    # mask a gradient. Those calls must behave the same here.
    return (mask.dtype == torch.bool and not is_causal) or _stock_fuses(query, key, value, mask)


def _stock_fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether stock would use its fused kernel too, given arguments that ours can run."""
    dense = query.stride(-1) == 1 and key.stride(-1) == 1 and value.stride(-1) == 1
    plain_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
    return query.dim() == 4 and dense and plain_mask


def run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    def four_dims(x: Tensor) -> Tensor:
        if query.dim() > 4 and x.dim() > 3:
            return x.expand(*query.shape[:-3], *x.shape[-3:]).flatten(0, -4)
        return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]

    stock_fuses = _stock_fuses(query, key, value, mask)
    if is_causal and scale is not None and scale <= 0:  # the kernel would scale -inf to NaN
        query, scale = query * scale, 1.0
    additive = as_additive(mask, query.dtype)
    out, _ = torch.ops.batchrules.attention.default(
        *map(four_dims, (query, key, value)),
        None if additive is None else four_dims(additive),
        is_causal,
        scale,
    )
    if stock_fuses:
        return out
    # Stock's unfused result is contiguous and may be edited in place before backward. Match that.
    return out.clone(memory_format=torch.contiguous_format).view(query.shape)
