"""Gives batchrules::forced_align its kernel on devices other than the CPU.

It borrows the checks of csrc/ops/alignment, so that each device gives the same errors: if a call
looks wrong, the CPU's kernel says why.
"""

import math
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor

from batchrules._build import loader  # noqa: F401 (defines the op)
from batchrules._ops.alignment import torch_ops

# Taken at import, before a backend can replace it.
_CPU_KERNEL = torch.library.get_kernel("batchrules::forced_align", "CPU")
_MOST_FRAMES, _MOST_CELLS = 10**9, 10**12  # as in csrc/ops/alignment/ops.cpp
_MOST_CELLS_EACH = 2 * 10**10  # as in csrc/ops/ctc/checks.h


def _kernel(*args: Any) -> tuple[Tensor, Tensor]:
    *tensors, blank = args
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise NotImplementedError(
                f"forced_align: tensors must be dense, but one is {tensor.layout}"
            )
    torch.ops.batchrules.forced_align.default(*(t.to("meta") for t in tensors), blank)
    log_probs, *integers = tensors
    *batch, frames, classes = log_probs.shape
    count, width = math.prod(batch), integers[0].shape[-1]

    def explain(scores: Tensor) -> NoReturn:
        keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
        _CPU_KERNEL.call_boxed(keys, scores, *(t.cpu() for t in integers), blank)
        raise AssertionError("forced_align: the CPU accepts a call that this device refused")

    zeros = torch.zeros((), device="cpu").expand(log_probs.shape)
    if count * max(frames, width, 1) > _MOST_FRAMES:
        explain(zeros)
    targets = integers[0].long().reshape(count, width)
    input_lengths, target_lengths = (t.long().reshape(count) for t in integers[1:])
    if _looks_wrong(targets, input_lengths, target_lengths, frames, classes, blank):
        explain(zeros)
    results = torch_ops.align(log_probs, targets, input_lengths, target_lengths, blank)
    return results or explain(log_probs.cpu())


def _looks_wrong(
    targets: Tensor, inputs: Tensor, lengths: Tensor, frames: int, classes: int, blank: int
) -> Tensor:
    width = targets.shape[1]
    counted = torch.arange(width, device=targets.device) < lengths[:, None]
    repeats = (counted[:, 1:] & (targets[:, 1:] == targets[:, :-1])).sum(1)
    bad = (counted & ((targets < 0) | (targets >= classes) | (targets == blank))).any(1)
    bad |= (lengths < 0) | (lengths > width) | (inputs < lengths + repeats) | (inputs > frames)
    bad |= inputs * lengths > _MOST_CELLS_EACH
    return bad.any() | ((inputs * (lengths + 1)).sum() > _MOST_CELLS)


def register(key: str) -> torch.library.Library:
    """Use torch ops for a dispatch key, for as long as the returned library lives."""
    library = torch.library.Library("batchrules", "IMPL", key)
    with warnings.catch_warnings(action="ignore"):  # torch warns when a CPU kernel is replaced
        library.impl("forced_align", _kernel)
    return library


_library = register("CompositeExplicitAutograd")
