"""Wrong rules, which the differential test must find."""

import torch
from differential import runs

from batchrules import fallbacks

aten = torch.ops.aten


def _flip(spoil):
    def rule(op, x, dims):
        if x.rank < 2:
            return NotImplemented
        return spoil(x.front().flip([dim % x.rank + 1 for dim in dims]))

    return "flip", aten.flip.default, rule, 30


def _refuse(op, *args):
    raise RuntimeError("vmap: this would write in-place to a tensor that is not batched")


def _bincount(op, x, weights, minlength):
    if weights is not None:
        return NotImplemented
    return torch.stack([op(row, None, minlength) for row in x.front()]) + 1


# Each has the name of the draws, the op, its rule, and the number of seeds to try.
FAULTS = {
    "drops NaN": _flip(torch.nan_to_num),
    "loses the layout": _flip(lambda y: y.mT.contiguous().mT),
    "has no derivative": _flip(torch.detach),
    "refuses to work in place": ("tril", aten.tril_.default, _refuse, 30),
    "is wrong for an op in the ledger": ("bincount", aten.bincount.default, _bincount, 10),
}


def check(fault, keys):
    _, op, rule, _ = FAULTS[fault]
    with fallbacks.register(op, rule):
        return runs.in_worker("check", keys)
