"""The product in a linear layer."""

from typing import Any

from torch._ops import OpOverload

from batchrules._plumbing import Batched
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._layers import fold, unfold


def addmm(op: OpOverload, bias: Batched, x: Batched, weight: Batched, **scales: Any) -> Any:
    """Stock takes the op apart, which costs two more tensors of the result's size."""
    if bias.bdim is not None or weight.bdim is not None or (bias.rank, x.rank) != (1, 2):
        return NotImplemented
    return unfold(op(bias.value, fold(x), weight.value, **scales), x)


RULES = {aten.addmm.default: addmm}
