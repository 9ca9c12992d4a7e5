"""What csrc/stages/autocast.cpp does for our rules, for the rule of a user, on any op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from batchrules._core import schemas

_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}


def autocast_first(op: OpOverload, run: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that lets autocast cast the arguments, and call the op again, before it runs."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        devices = (x.device.type for x in pytree.tree_leaves(args) if isinstance(x, Tensor))
        device = next(devices, None) if torch._C._is_any_autocast_enabled() else None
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
