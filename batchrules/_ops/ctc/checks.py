"""Checks on the arguments of the batchrules::ctc_* ops, for every backend written in Python.

They borrow the checks of csrc/ops/ctc, so that each device gives the same errors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._build import loader  # noqa: F401 (defines the ops)
from batchrules._ops.ctc.call import Call

# Taken at import, before a backend can replace it.
_CPU_FORWARD = torch.library.get_kernel("batchrules::ctc_loss_forward", "CPU")


def check_shapes(name: str, args: Sequence[Any]) -> None:
    """Checks layouts, and runs the op's meta kernel, which checks shapes and dtypes."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.layout != torch.strided:
            raise NotImplementedError(f"ctc_loss: tensors must be dense, but one is {arg.layout}")
    getattr(torch.ops.batchrules, name)(
        *(a.to("meta") if isinstance(a, Tensor) else a for a in args)
    )


def check_values(call: Call) -> tuple[Tensor, Tensor]:
    """Checks labels and lengths, in one copy to the CPU. Returns that of the two lengths.

    It runs the CPU's forward op on a dummy occupancy. That op then has next to nothing to compute.
    """
    tensors = call.targets, call.input_lengths, call.target_lengths
    pieces = (
        torch.cat([t.long().flatten() for t in tensors]).cpu().split([t.numel() for t in tensors])
    )
    targets, input_lengths, target_lengths = map(Tensor.view, pieces, (t.shape for t in tensors))
    scores = torch.zeros(call.classes, device="cpu").expand(call.log_probs.shape)
    occupancy = torch.zeros(call.slots, device="cpu").expand(call.occupancy_shape)
    _CPU_FORWARD.call_boxed(
        torch.DispatchKeySet(torch.DispatchKey.CPU),
        *(occupancy, scores, targets, input_lengths, target_lengths),
        *(call.blank, call.reduction, call.zero_infinity, call.stock_gradient, call.vmap_dims),
    )
    return input_lengths, target_lengths
