"""Type promotion as one example sees it."""

import functools
from collections.abc import Sequence

import torch

from batchrules._core.plumbing import Batched


def result_type(tensors: Sequence[Batched]) -> torch.dtype:
    """Returns the dtype that `torch.result_type` gives for one example.

    A tensor with no dims affects the result only if it is of a higher kind than the others, as a
    float is higher than an integer.
    """
    ranked = [tensor.value.dtype for tensor in tensors if tensor.rank]
    everything = functools.reduce(torch.promote_types, (tensor.value.dtype for tensor in tensors))
    dtype = functools.reduce(torch.promote_types, ranked) if ranked else everything
    if torch.can_cast(everything, dtype):
        return dtype
    return dtype.to_complex() if dtype.is_floating_point else everything
