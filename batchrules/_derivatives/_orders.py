"""Tells a rule which derivatives are being taken of the call that it has met."""

import math
from typing import Any

import torch
from torch import Tensor

from batchrules._core import transforms
from batchrules._core.plumbing import Taken
from batchrules._core.transforms import unpack_dual

# An op that has neither forward mode nor a second derivative needs its rule for these.
BEYOND_GRADIENT = Taken.FORWARD | Taken.OVER_REVERSE
SECOND_ORDER = Taken.OVER_FORWARD | Taken.OVER_REVERSE


def highest_order() -> int:
    """How many times a result may be differentiated: by each transform, and by plain autograd."""
    return 1 + len(transforms.derivative_kinds())


def has_lone_tangent(x: Tensor) -> bool:
    """Whether one `jvp` is the only derivative that is taken of `x`."""
    return not (x.requires_grad or highest_order() > 2 or transforms.is_recorded(x))


def has_lone_gradient(x: Tensor) -> bool:
    """Whether one `grad` is the only transform that differentiates `x`.

    Plain autograd may follow it, but seldom does, so a rule must then cost little.
    """
    return highest_order() == 2 and unpack_dual(x).tangent is None


def is_reverse(*args: Any) -> bool:
    """Whether the innermost transform takes only the gradient of these arguments."""
    return transforms.derivative_kinds()[-1] == "Grad" and all(
        unpack_dual(x).tangent is None for x in args if isinstance(x, Tensor)
    )


def is_only_reverse() -> bool:
    """Whether no transform, inner or outer, is in forward mode."""
    return "Jvp" not in transforms.derivative_kinds()


def is_fixed(*args: Any) -> bool:
    """Whether no derivative is taken of any tensor among these."""
    return not any(
        transforms.may_need_gradient(x) or transforms.tangent_of(x) is not None
        for x in args
        if isinstance(x, Tensor)
    )


def safe_exponent(dtype: torch.dtype) -> float:
    """The largest x for which the powers of exp(x) in torch's derivatives do not overflow."""
    return math.log(torch.finfo(dtype).max) / (1 << highest_order())
