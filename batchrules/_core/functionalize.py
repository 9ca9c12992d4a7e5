"""Corrects `functionalize(..., remove="mutations_and_views")`, where a view is a contiguous copy.

Autograd finds a view in its base by the view's strides, which then point to other elements. So it
is told to repeat the ops that made the view instead. And `contiguous` or `reshape` finds nothing
to copy, so that an edit of its result would reach the original. A mode makes that copy.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import eager_transforms
from torch._ops import OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from batchrules._core import overrides, storages, transforms
from batchrules._core.patches import patch
from batchrules._core.plumbing import tensors_in

_C: Any = torch._C  # its stubs lack some of the names used here


def _storage(tensor: Tensor) -> int | None:
    """Identifies the memory that `functionalize` gives a tensor, or returns None if it has none."""
    while transforms.is_wrapped(tensor):
        if _functorch.is_functionaltensor(tensor):
            return storages.storage_id(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return None


@functools.cache
def _changes_layout(name: str) -> bool:
    """Returns whether this names an in-place view, such as `t_`."""
    op = getattr(torch.ops.aten, name.partition(".")[0], None)
    return isinstance(op, OpOverloadPacket) and any(
        torch.Tag.inplace_view in getattr(op, overload).tags for overload in op.overloads()
    )


class _EagerLayouts(TorchFunctionMode):
    """Follows the strides that tensors would have outside the transform, on meta tensors."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self.level, self.block = level, contextlib.ExitStack()  # The transform's end closes it.
        self._metas = WeakIdKeyDictionary()  # It holds only tensors whose own strides differ.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tensors_in(args)
        if inputs and _changes_layout(getattr(func, "__name__", "")):
            self._metas[inputs[0]] = self._as_meta(inputs[0])  # The call overwrites its layout.
        result = func(*args, **kwargs or {})
        results = tensors_in(result)
        if not (results and inputs):
            return result
        storage = _storage(inputs[0])
        is_alias = storage is not None and _storage(results[0]) == storage
        is_new_view = is_alias and results[0] is not inputs[0]
        if not (is_new_view or any(x in self._metas for x in inputs)):
            return result
        with overrides.without_overrides():
            metas, would_alias = self._on_meta(func, args, kwargs or {})
        if is_alias and not would_alias and isinstance(result, Tensor):
            results = [result := result.clone()]
        for x, meta in zip(results, metas, strict=False):
            if x.layout == torch.strided and x.stride() != meta.stride():
                self._metas[x] = meta
            else:
                self._metas.pop(x, None)
        return result

    def _as_meta(self, x: Tensor) -> Tensor:
        like = self._metas.get(x, x)
        with _C._DisableTorchDispatch(), transforms.outside_transforms():
            return torch.empty_strided(like.shape, like.stride(), dtype=x.dtype, device="meta")

    def _on_meta(self, func: Any, args: Any, kwargs: Any) -> tuple[list[Tensor], bool]:
        """Returns the call's results, and whether they may share memory with its first tensor."""
        with _C._DisableTorchDispatch(), transforms.outside_transforms():
            try:
                args, kwargs = pytree.tree_map_only(Tensor, self._as_meta, (args, kwargs))
                metas = tensors_in(func(*args, **kwargs))
                if all(meta.is_meta for meta in metas):
                    return metas, storages.share_memory(metas[0], tensors_in(args)[0])
            except Exception:  # The function needs values.
                pass
            return [], True


def _enter(stock: Callable[[bool], int], keeps_views: bool) -> int:
    level = stock(keeps_views)
    if not keeps_views:
        mode = _EagerLayouts(level)
        mode.block.enter_context(torch.autograd._force_original_view_tracking(True))
        mode.block.enter_context(mode)
    return level


def _exit(stock: Callable[[], int]) -> int:
    level = stock()
    for mode in overrides.function_modes():
        if isinstance(mode, _EagerLayouts) and mode.level == level:
            mode.block.close()
    return level


patch(eager_transforms, "_func_increment_nesting", _enter)
patch(eager_transforms, "_func_decrement_nesting", _exit)
