"""Checks for backends written in Python.

They borrow the checks of the C++ kernels, so that each device gives the same errors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._build import loader  # noqa: F401 (defines the ops)


def check_shapes(function: str, op: str, args: Sequence[Any]) -> Any:
    """Checks layouts, and returns the results of the op's meta kernel, which checks the rest."""
    for arg in args:
        if isinstance(arg, Tensor) and arg.layout != torch.strided:
            raise NotImplementedError(f"{function}: tensors must be dense, but one is {arg.layout}")
    return getattr(torch.ops.batchrules, op).default(
        *(arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args)
    )


def check_values(function: str, args: Sequence[Any]) -> list[Tensor]:
    """Checks the labels, the lengths and the size of a call, in one copy to the CPU.

    `args` are the scores, the targets, both lengths and the options. Returns the copies of the
    targets and both lengths.
    """
    scores, integers, options = args[0], args[1:4], args[4:]
    # An expanded tensor may be too large to copy whole.
    parts = [t[tuple(slice(None if step else 1) for step in t.stride())] for t in integers]
    joined = torch.cat([part.long().flatten() for part in parts]).cpu()
    pieces = joined.split([part.numel() for part in parts])
    copies = [
        piece.view(part.shape).expand(whole.shape)
        for piece, part, whole in zip(pieces, parts, integers, strict=True)
    ]
    zeros = torch.zeros((), device="cpu").expand(scores.shape)
    getattr(torch.ops._batchrules, f"check_{function}")(zeros, *copies, *options)
    return copies
