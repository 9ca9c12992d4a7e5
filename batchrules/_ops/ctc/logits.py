"""The batchrules::ctc_logits_* ops on devices other than the CPU.

Each takes a `log_softmax` and calls the batchrules::ctc_* op of the same name, whose backend checks
the arguments. Stock's gradient in the log-probabilities, `exp(log_probs) - occupancy`, is the true
one in the logits. So no backward pass goes through the `log_softmax`, which would spread a NaN in a
padded frame, and its result need not be kept.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from batchrules._ops.ctc.problem import PARTS

_ARGUMENT_COUNT = 8


def _computing_dtype(logits: Tensor) -> torch.dtype:
    return torch.float32 if logits.dtype in (torch.float16, torch.bfloat16) else logits.dtype


def _log_softmax(logits: Tensor) -> Tensor:
    """Copies neither a dim that is only expanded, nor logits that are batch-first in memory."""
    if not logits.is_floating_point() or logits.dim() < 2:
        return logits  # the op says what is wrong with them
    distinct = logits[tuple(slice(None if step else 1) for step in logits.stride()[:-1])]
    if logits.dim() > 2 and distinct.transpose(-3, -2).is_contiguous():
        return _log_softmax_of_rows(distinct.transpose(-3, -2)).transpose(-3, -2).expand_as(logits)
    return _log_softmax_of_rows(distinct).expand_as(logits)


def _log_softmax_of_rows(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=_computing_dtype(logits))


def _tangent(log_probs: Tensor, direction: Tensor) -> Tensor:
    """The derivative of the log-softmax. A class of probability 0 may have any direction."""
    probs = log_probs.exp()
    return direction - (probs * direction).where(probs != 0, 0).sum(-1, keepdim=True)


def _laid_out_as(logits: Tensor, gradient: Tensor, vmap_dims: int) -> Tensor:
    """Returns the gradient with the dtype and strides of `empty_gradient` in csrc/ops/ctc."""
    gradient = gradient.to(logits.dtype)
    if logits.dim() == vmap_dims + 3 and logits.stride(-3) == logits.shape[-1]:
        return gradient.transpose(-3, -2).contiguous().transpose(-3, -2)
    return gradient


def _kernel(part: str, *args: Any) -> Tensor:
    operands = list(args[:-_ARGUMENT_COUNT])
    logits, *shared, vmap_dims = args[-_ARGUMENT_COUNT:]
    if part == "_forward":  # which reads only the occupancy
        log_probs = logits.new_empty((), dtype=_computing_dtype(logits)).expand_as(logits)
    else:
        log_probs = _log_softmax(logits)
    if part in ("_jvp", "_hvp"):
        operands[-2] = _tangent(log_probs, operands[-2])
    is_gradient = part in ("_backward", "_hvp")
    op = getattr(torch.ops.batchrules, f"ctc_loss{part}").default
    result: Tensor = op(*operands, log_probs, *shared, is_gradient, vmap_dims)
    return _laid_out_as(logits, result, vmap_dims) if is_gradient else result


KERNELS = {f"ctc_logits_loss{part}": functools.partial(_kernel, part) for part in PARTS}
