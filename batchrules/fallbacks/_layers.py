"""Rule shapes for the ops of neural network layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload
from torch.autograd import forward_ad

from batchrules._core.plumbing import Batched

Rule = Callable[..., Any]


def or_empty(rule: Rule) -> Rule:
    """`rule`, or for a batch of size 0, which few kernels accept, none of one example's results.

    That example is the sum over the batch: zeros, which are valid indices and keep the graph whole.
    """

    def example(arg: Any) -> Any:
        if not isinstance(arg, Batched):
            return arg
        return arg.value if arg.bdim is None else arg.value.sum(arg.bdim, dtype=arg.value.dtype)

    def none_of(result: Tensor | None) -> Tensor | None:
        return None if result is None else result.unsqueeze(0)[:0].clone()

    @functools.wraps(rule)
    def run(op: OpOverload, first: Batched, *args: Any) -> Any:
        if first.batch_size != 0:
            return rule(op, first, *args)
        result = op(example(first), *map(example, args))
        return none_of(result) if isinstance(result, Tensor) else tuple(map(none_of, result))

    return run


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
