"""The arguments that every batchrules::ctc_* op ends with. csrc/ops/ctc/ops.h defines them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

ARGUMENT_COUNT = 9
NONE, MEAN = 0, 1  # torch's numbers for these reductions
PARTS = "", "_occupancy", "_forward", "_backward", "_jvp", "_hvp"  # each op's name ends with one

Kernel = Callable[..., Tensor]


def kernels(run: Kernel, *parts: Kernel) -> dict[str, Kernel]:
    """Makes a backend from a function for each of PARTS. An op calls `run(name, part, *args)`."""
    names = (f"ctc_loss{part}" for part in PARTS)
    return {x: functools.partial(run, x, part) for x, part in zip(names, parts, strict=True)}


class Problem:
    """Reads those arguments, and works out the sizes that follow."""

    def __init__(self, op_args: Sequence[Any]) -> None:
        self.operands, self.args = op_args[:-ARGUMENT_COUNT], op_args[-ARGUMENT_COUNT:]
        log_probs, targets, self.input_lengths, self.target_lengths, *options = self.args
        self.blank, self.reduction, self.zero_infinity, self.stock_gradient, vmap_dims = options
        self.log_probs: Tensor = log_probs
        self.targets: Tensor = targets
        self.vmap_dims: int = vmap_dims

        tensors = log_probs, targets, self.input_lengths, self.target_lengths, *self.operands
        self.vmap = torch.broadcast_shapes(*(t.shape[:vmap_dims] for t in tensors))
        self.batched = log_probs.dim() == vmap_dims + 3  # whether log_probs has the dim N
        self.n = log_probs.shape[-2] if self.batched else 1
        self.frames, self.classes = log_probs.shape[vmap_dims], log_probs.shape[-1]
        self.slots = min(targets.shape[-1] + 1, self.classes)
        self.occupancy_shape = (*self.vmap, self.n, self.frames + 1, self.slots)
