"""Checks on the arguments of attention that hold for every backend."""

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def is_well_typed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether the dtypes, devices and ranks are valid, and no tensor is nested."""
    dtype, device = query.dtype, query.device
    if mask is not None and (
        mask.dtype not in (torch.bool, torch.float32, dtype) or mask.device != device
    ):
        return False
    return dtype in _DTYPES and all(
        x.dtype == dtype and x.device == device and not x.is_nested and x.dim() >= 2
        for x in (query, key, value)
    )
