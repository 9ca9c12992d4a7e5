"""The subclasses and modes that override torch's functions or its ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C  # its stubs lack some of the names used here

# Returns the active `TorchFunctionMode`s, from the outermost in.
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
# In this block no mode and no subclass sees a call through `__torch_function__`.
without_overrides = _C.DisableTorchFunction


def overrides_functions(kind: type[Tensor]) -> bool:
    """Returns whether a subclass has a `__torch_function__`, which `Parameter` does not."""
    return kind.__torch_function__ is not _C._disabled_torch_function_impl


def overrides_ops(kind: type[Tensor]) -> bool:
    """Returns whether a subclass has a `__torch_dispatch__`."""
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def opaque_tensor(cls: Any, like: Tensor) -> Any:
    """Makes an instance of a subclass with no data. Even C++ must ask the subclass its shape."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, dtype=like.dtype, device=like.device, dispatch_sizes_strides_policy="sizes"
    )
