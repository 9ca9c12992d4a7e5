"""Attention masks."""

import torch
from torch import Tensor


def as_additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A boolean mask becomes 0 where attention is allowed and -inf elsewhere."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.full((), -torch.inf, dtype=dtype, device=mask.device))
