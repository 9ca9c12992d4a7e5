"""Tells whether plain tensors share memory."""

from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C  # its stubs lack some of the names used here


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Returns whether the two have one storage, even if they have no element in common."""
    return bool(_C._is_alias_of(first, second))


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Returns whether the two have the same elements of one storage."""
    geometry = lambda x: (x.storage_offset(), x.size(), x.stride(), x.dtype)
    return share_memory(first, second) and geometry(first) == geometry(second)


def storage_id(tensor: Tensor) -> int:
    return int(_C._storage_id(tensor))
