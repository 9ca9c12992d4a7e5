"""Checks on the arguments of the batchrules::rnnt_* ops, for every backend written in Python.

They borrow the checks of csrc/ops/rnnt, so that each device gives the same errors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._build import loader  # noqa: F401 (defines the ops)

# Taken at import, before a backend can replace it.
_CPU_LOSS = torch.library.get_kernel("batchrules::rnnt_loss", "CPU")
_MOST_NODES, _MOST_LOGITS = 2e8, 1e11  # as in csrc/ops/rnnt/cpu.cpp


def check_shapes(name: str, args: Sequence[Any]) -> Any:
    """Checks layouts, and returns the results of the op's meta kernel, which checks the rest."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.layout != torch.strided:
            raise NotImplementedError(f"rnnt_loss: tensors must be dense, but one is {arg.layout}")
    return getattr(torch.ops.batchrules, name)(
        *(arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args)
    )


def check_values(logits: Tensor, *rest: Any) -> None:
    """Brings one bool to the host. If a call looks bad or huge, the CPU kernel's checks say why."""
    targets, frames, lengths = (tensor.long() for tensor in rest[:3])
    most_frames, positions, classes = logits.shape[-3:]
    counted = torch.arange(targets.shape[-1], device=logits.device) < lengths[..., None]
    bad = (counted & ((targets < 0) | (targets >= classes))).any(-1)
    bad |= (frames < 1) | (frames > most_frames)
    bad |= (lengths < 0) | (lengths > min(targets.shape[-1], positions - 1))
    if most_frames * positions > _MOST_NODES or logits.numel() > _MOST_LOGITS or bad.any():
        zeros = torch.zeros((), device="cpu").expand(logits.shape)
        keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
        _CPU_LOSS.call_boxed(keys, zeros, targets.cpu(), frames.cpu(), lengths.cpu(), *rest[3:])
