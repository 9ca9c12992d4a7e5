"""Rule shapes for the ops of neural network layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from batchrules._core.plumbing import Batched

Rule = Callable[..., Any]


def fold(arg: Batched) -> Tensor:
    """(batch, N, ...) as (batch * N, ...)."""
    return arg.front().flatten(0, 1)


def unfold(tensor: Tensor, like: Batched) -> Tensor:
    """The inverse of `fold(like)`."""
    return tensor.unflatten(0, (like.batch_size, like.shape[0]))


def is_constant(*tensors: Tensor) -> bool:
    """Whether no transform and no autograd watches these, so that any arithmetic will do."""
    return not any(
        _functorch.is_functorch_wrapped_tensor(tensor)
        or (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad._current_level >= 0
        for tensor in tensors
    )
