"""The CPU backend: `batchrules::attention`, the fused kernel with derivatives of any order."""

import torch
from torch import Tensor

from batchrules._ops.attention.masks import as_additive


def can_run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    """True where stock fuses too, so that each call behaves as it does in a loop.

    The fused kernel differs from the math kernel on NaN, on large scores, in what it saves for
    backward and in the layout of its results.
    """
    q, k = query.shape, key.shape
    if len(q) != 4 or len(k) != 4 or k != value.shape or q[0] != k[0] or q[3] != k[3]:
        return False
    if 0 in q or 0 in k or (q[1] % k[1] != 0 if gqa else q[1] != k[1]):
        return False
    if query.stride(3) != 1 or key.stride(3) != 1 or value.stride(3) != 1:
        return False
    # An exported program is for other runtimes, which know only torch's own ops.
    if not torch.backends.cuda.flash_sdp_enabled() or torch.compiler.is_exporting():
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (k[2], *reversed(q[:3])), strict=False)
    broadcasts = all(size == full or size == 1 for size, full in sizes)
    return mask.dim() in (2, 4) and broadcasts and not mask.requires_grad


def run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    if is_causal and scale is not None and scale <= 0:  # the kernel would scale -inf to NaN
        query, scale = query * scale, 1.0
    mask = as_additive(mask, query.dtype)
    if mask is not None and mask.dim() == 2:
        mask = mask[None, None]
    return torch.ops.batchrules.attention.default(query, key, value, mask, is_causal, scale)[0]
