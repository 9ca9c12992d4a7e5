"""Ops that make a new tensor from tensor arguments, such as the ends of a range."""

from typing import Any

import torch
from torch import Tensor

from batchrules._core.plumbing import decompose, only_if
from batchrules.fallbacks._aten import aten


def linspace(start: Any, end: Any, steps: int, *, dtype: Any, device: Any, **_: Any) -> Any:
    """Stock takes its steps in float32, whatever the dtype."""
    ends = [each for each in (start, end) if isinstance(each, Tensor)]
    if dtype not in (torch.float64, torch.complex128) or steps < 2 or any(t.dim() for t in ends):
        return NotImplemented
    if any(each.is_complex() for each in ends) and not dtype.is_complex:
        return NotImplemented
    weights = torch.linspace(0, 1, steps, dtype=dtype, device=device)
    start, end = (torch.as_tensor(x, dtype=dtype, device=weights.device) for x in (start, end))
    return torch.lerp(start, end, weights)


def logspace(start: Any, end: Any, steps: int, base: float, **options: Any) -> Any:
    exponents = linspace(start, end, steps, **options)
    return exponents if exponents is NotImplemented else torch.pow(base, exponents)


_TENSOR_ENDS = "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"


RULES = {
    **{
        getattr(aten.linspace, ends): only_if(decompose(linspace), any_of=("dtype",))
        for ends in _TENSOR_ENDS
    },
    **{
        getattr(aten.logspace, ends): only_if(decompose(logspace), any_of=("dtype",))
        for ends in _TENSOR_ENDS
    },
}
