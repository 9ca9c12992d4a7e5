"""Wrong rules for `flip`, which the differential test must find."""

import torch
from differential import runs

from batchrules import fallbacks


def _flip(x, dims):
    return x.front().flip([dim % x.rank + 1 for dim in dims])


FAULTS = {
    "drops NaN": lambda x, dims: _flip(x, dims).nan_to_num(),
    "loses the layout": lambda x, dims: _flip(x, dims).mT.contiguous().mT,
    "has no derivative": lambda x, dims: _flip(x, dims).detach(),
}


def check(fault, keys):
    def rule(op, x, dims):
        return FAULTS[fault](x, dims) if x.rank > 1 else NotImplemented

    with fallbacks.register(torch.ops.aten.flip.default, rule):
        return runs.in_worker("check", keys)
