"""The arguments that every batchrules::ctc_* op ends with. csrc/ops/ctc/ops.h defines them."""

import torch
from torch import Tensor

ARGUMENT_COUNT = 9


class Call:
    """One call, and the sizes that follow from it. `operands` are the op's other tensors."""

    def __init__(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        blank: int,
        reduction: int,
        zero_infinity: bool,
        stock_gradient: bool,
        vmap_dims: int,
        *,
        operands: tuple[Tensor, ...],
    ) -> None:
        self.log_probs, self.targets = log_probs, targets
        self.input_lengths, self.target_lengths = input_lengths, target_lengths
        self.blank, self.reduction, self.vmap_dims = blank, reduction, vmap_dims
        self.zero_infinity, self.stock_gradient = zero_infinity, stock_gradient

        tensors = log_probs, targets, input_lengths, target_lengths, *operands
        self.vmap_shape = torch.broadcast_shapes(*(t.shape[:vmap_dims] for t in tensors))
        self.batched = log_probs.dim() == vmap_dims + 3  # whether log_probs has the dim N
        self.n = log_probs.shape[-2] if self.batched else 1
        self.frames, self.classes = log_probs.shape[vmap_dims], log_probs.shape[-1]
        self.slots = min(targets.shape[-1] + 1, self.classes)
        self.occupancy_shape = (*self.vmap_shape, self.n, self.frames + 1, self.slots)
