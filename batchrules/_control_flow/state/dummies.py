"""Made-up examples, which show whether an edit of state depends on the example.

Once Python has read one of an example's values, any later edit may follow from it, and no op shows
that. So the function also runs on these. An edit that they all make as well reveals nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# The scale of the floats; the value of the integers, of which 0 and 1 are most often valid; and
# whether each `if` on the dummy's values takes the other side.
_DUMMIES = (0.0, 0, False), (1.0, 1, False), (1.0, 1, True)
_LARGE_DUMMIES = (1e3, 1, False), (-1e3, 0, False)


class Dummy(NamedTuple):
    tensors: list[Tensor]
    contradicts: bool = False


def dummies_like(example: list[Tensor]) -> Iterator[Dummy]:
    has_floats = any(x.is_floating_point() or x.is_complex() for x in example)
    for scale, integer, contradicts in _DUMMIES + _LARGE_DUMMIES * has_floats:
        yield Dummy([_filled(tensor.detach(), scale, integer) for tensor in example], contradicts)


def _filled(like: Tensor, scale: float, integer: int) -> Tensor:
    if like.layout != torch.strided or like.is_nested:
        return like * scale
    if like.is_floating_point() or like.is_complex():
        ramp = torch.linspace(scale / 2, scale, like.numel(), device=like.device)
        return torch.empty_like(like).copy_(ramp.view(like.shape))
    if like.is_cpu or not like.numel():
        return torch.full_like(like, integer)
    # On a GPU an index that is out of range would end the process's use of the device.
    return torch.empty_like(like).copy_(like.amax().long().clamp(0, integer))
