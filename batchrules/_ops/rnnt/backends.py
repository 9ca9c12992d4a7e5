"""Gives the batchrules::rnnt_* ops their kernels on devices other than the CPU.

A backend is a class. It is made from the arguments that all the ops share, already checked, and has
a method for each op, which gets the op's own arguments. The end of this file installs it.
"""

import functools
import os
import warnings
from typing import Any

import torch

from batchrules._ops.rnnt import checks, torch_ops

_SHARED_ARGUMENTS = 7
_METHODS = {
    "rnnt_loss": "loss",
    "rnnt_loss_backward": "backward",
    "rnnt_loss_jvp": "jvp",
    "rnnt_loss_hvp": "hvp",
}


def _checked(name: str, backend: type, *args: Any) -> Any:
    results = checks.check_shapes(name, args)
    own, shared = args[:-_SHARED_ARGUMENTS], args[-_SHARED_ARGUMENTS:]
    logits = shared[0]
    if 0 in logits.shape[:-3]:  # no utterance
        empty = functools.partial(torch.empty_like, device=logits.device)
        return empty(results) if own else tuple(map(empty, results))
    if name == "rnnt_loss":  # the other ops follow it, with the same values
        checks.check_values(*shared)
    return getattr(backend(*shared), _METHODS[name])(*own)


def register(key: str, backend: type) -> torch.library.Library:
    """Use a backend for a dispatch key, for as long as the returned library lives."""
    library = torch.library.Library("batchrules", "IMPL", key)
    with warnings.catch_warnings(action="ignore"):  # torch warns when a CPU kernel is replaced
        for name in _METHODS:
            library.impl(name, functools.partial(_checked, name, backend))
    return library


_libraries = [register("CompositeExplicitAutograd", torch_ops.Call)]
if os.environ.get("BATCHRULES_RNNT_TORCH_OPS") == "1":
    _libraries.append(register("CPU", torch_ops.Call))
