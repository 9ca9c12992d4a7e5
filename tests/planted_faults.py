"""Runs the OpInfo harness on an op whose results are spoilt under vmap. It runs in the worker."""

import importlib
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from batchrules._core import registry, transforms


def _refuse(message):
    def spoil(y):
        raise RuntimeError(message)

    return spoil


FAULTS = {
    "wrong values": lambda y: y + 1,
    "wrong vectors": lambda y: y + 1 if y.dim() == 1 else y,
    "NaN": lambda y: y * torch.nan,
    "a wrong shape": lambda y: y[None][:0],
    "a wrong dtype": lambda y: y.to(torch.complex64),
    "a wrong layout": lambda y: y.mT.contiguous().mT,
    "a dynamic shape error": _refuse("vmap: an operator can output dynamic shape"),
    "a randomness error": _refuse("vmap: called random operation"),
    "a data pointer error": _refuse("Cannot access data pointer of Tensor"),
}


def check(name, transform, fault):
    """The findings on a few samples."""
    opinfo = importlib.import_module("batchrules.testing._opinfo")
    entry = opinfo._ENTRIES[name]
    op = entry.op

    def spoilt(*args, **kwargs):
        result = op(*args, **kwargs)
        if not (registry.is_enabled() and "Vmap" in transforms.kinds()):
            return result
        return tree_map_only(torch.Tensor, FAULTS[fault], result)

    with (
        mock.patch.multiple(entry, op=spoilt, inplace_variant=None),
        mock.patch.multiple(opinfo, _SAMPLES=4, _VARIANT_SAMPLES=0, _harder=lambda *_, **__: []),
    ):
        return opinfo.check(name, [transform])
