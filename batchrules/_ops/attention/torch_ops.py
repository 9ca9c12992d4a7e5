"""The backend for any device and any call: attention in ordinary ops, which all have rules."""

import torch
from torch import Tensor

from batchrules._core import transforms
from batchrules._ops.attention.masks import as_additive


def is_enabled() -> bool:
    """False if `sdpa_kernel` has ruled it out."""
    return torch.backends.cuda.math_sdp_enabled()  # despite its name, for every device


def run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    mask, attends = as_additive(mask, query.dtype), None
    if mask is not None and "Jvp" in transforms.kinds():
        # The tangent of a row that is masked throughout has NaN for its own derivative. So unmask
        # such a row, and zero its result instead.
        attends = (mask != -torch.inf).any(-1, keepdim=True)
        mask = mask.where(attends, 0)
    out = torch.ops.aten._scaled_dot_product_attention_math.default(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]
    return out if attends is None else out * attends
