"""Turns autocast off for a block, or lets it cast an op's arguments before a Python rule runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from batchrules._core import schemas
from batchrules._core.plumbing import tensors_in

_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}

without_autocast = torch._C._DisableAutocast


def autocast_first(op: OpOverload, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `run`, so that autocast first casts the arguments and calls the op again.

    csrc/stages/autocast.cpp does the same for our own rules, whose ops are known in advance.
    """

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(args) if torch._C._is_any_autocast_enabled() else []
        device = tensors[0].device.type if tensors else None
        if not (
            device in _KEYS
            and torch.is_autocast_enabled(device)
            and schemas.has_kernel(op.name(), _KEYS[device].name)
        ):
            return run(*args, **kwargs)
        # A cast made here may be wrapped by a transform, and must not outlive it in the cache.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return op._op_dk(_KEYS[device], *args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(cached)

    return kernel
