"""The backend for any device and any call: attention in ordinary ops, which all have rules."""

import torch
from torch import Tensor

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
    return torch.ops.aten._scaled_dot_product_attention_math.default(
        *(query, key, value, as_additive(mask, query.dtype), dropout_p, is_causal),
        scale=scale,
        enable_gqa=enable_gqa,
    )[0]
