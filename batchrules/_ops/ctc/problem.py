"""The arguments that every batchrules::ctc_* op ends with. csrc/ops/ctc/ops.h defines them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ARGUMENT_COUNT = 9


class Problem:
    """Reads them from an op's arguments, and works out the sizes that follow."""

    def __init__(self, op_args: Sequence[Any]) -> None:
        self.operands, self.args = op_args[:-ARGUMENT_COUNT], op_args[-ARGUMENT_COUNT:]
        log_probs, targets, self.input_lengths, self.target_lengths, *options = self.args
        self.blank, self.reduction, self.zero_infinity, self.stock_gradient, vmap_dims = options
        self.log_probs: Tensor = log_probs
        self.targets: Tensor = targets
        self.vmap_dims: int = vmap_dims

        tensors = log_probs, targets, self.input_lengths, self.target_lengths, *self.operands
        self.vmap_shape = torch.broadcast_shapes(*(t.shape[:vmap_dims] for t in tensors))
        self.batched = log_probs.dim() == vmap_dims + 3  # whether log_probs has the dim N
        self.n = log_probs.shape[-2] if self.batched else 1
        self.frames, self.classes = log_probs.shape[vmap_dims], log_probs.shape[-1]
        self.slots = min(targets.shape[-1] + 1, self.classes)
        self.occupancy_shape = (*self.vmap_shape, self.n, self.frames + 1, self.slots)
