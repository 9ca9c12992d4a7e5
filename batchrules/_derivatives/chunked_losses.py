"""`F.linear_cross_entropy` in chunks, under `grad` and `jvp`.

Torch's op raises under `grad`, and its tangent is silently zero. Here all the logits are formed.
"""

import contextlib
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._core import transforms
from batchrules._core.plumbing import intercept

# This module defines the ops, in the versions of torch that have them.
with contextlib.suppress(ImportError):
    importlib.import_module("torch.nn.modules.linear_cross_entropy")


def _loss(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, classes: Any, **options: Any
) -> Tensor:
    logits = F.linear(x, weight, bias)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    target = target.to(dtype) if target.is_floating_point() else target
    classes = None if classes is None else classes.to(dtype)
    return F.cross_entropy(logits.to(dtype), target, classes, **options).to(x.dtype)


def reduced(*args: Any) -> Any:
    """The op's other results are gradients that only its own backward reads."""
    if not transforms.is_differentiated():
        return NotImplemented
    reduction, ignored, smoothing = args[5:8]
    loss = _loss(*args[:5], reduction=reduction, ignore_index=ignored, label_smoothing=smoothing)
    return loss, *(loss.new_empty(0) for _ in range(3))


def unreduced(*args: Any) -> Any:
    if not transforms.is_differentiated():
        return NotImplemented
    return _loss(*args[:5], reduction="none", ignore_index=args[5])


RULES = {
    op.default: intercept(fn)
    for suffix, fn in [("", reduced), ("_no_reduction", unreduced)]
    if (op := getattr(torch.ops.torch_nn, f"_linear_cross_entropy_batch_chunked{suffix}", None))
}
