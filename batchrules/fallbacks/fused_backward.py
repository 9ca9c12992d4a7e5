"""Keeps the fused backward kernels of group norm, SiLU and Mish under `torch.func.grad`.

`grad` always records a graph of its own backward pass. That makes these ops trade their kernel for
a differentiable formula, which passes over the data about six times. When nothing can differentiate
that graph, we stop the recording for the one node.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._functorch.eager_transforms import _autograd_grad
from torch._ops import OpOverload
from torch.autograd import forward_ad

from batchrules._plumbing import intercept
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._layers import batch_levels, caller

_FRONT = DispatchKey.FuncTorchDynamicLayerFrontMode


def _is_watched(tensors: tuple[Any, ...], own_levels: int) -> bool:
    """Whether anything but vmap and the transform that owns the node may see these tensors."""
    stack = _functorch.get_interpreter_stack() or []
    levels = sum(each.key() != _functorch.TransformType.Vmap for each in stack)
    if levels != own_levels or forward_ad._current_level >= 0:
        return True
    for tensor in tensors:
        while isinstance(tensor, Tensor) and _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        if isinstance(tensor, Tensor) and (tensor.requires_grad or type(tensor) is not Tensor):
            return True
    return False


def fused_backward(op: OpOverload) -> intercept:
    stock = torch.library.get_kernel(op, _FRONT)

    def run(x: Tensor, *args: Any) -> Any:
        # The fused path asks for the input's memory format, and vmap knows only the plain one.
        channels_last = (
            op is aten.group_norm.default and x.dim() > 3 and x.stride(1) <= x.stride(-1)
        )
        if not x.is_cpu or channels_last or _is_watched((x, *args), own_levels=1):
            return NotImplemented
        y = stock.call_boxed(DispatchKeySet(_FRONT), x, *args)
        if y.grad_fn is None:
            return y
        witness = y.new_empty(0)  # dies with the transform; `y` itself would make a cycle
        was_recording = True

        def stop_recording(grads: tuple[Tensor | None, ...]) -> None:
            nonlocal was_recording
            was_recording = torch.is_grad_enabled()
            # A function's own call of autograd.grad may want the graph. torch.func's never does.
            by_torch_func = caller(skipping="torch.autograd").f_code is _autograd_grad.__code__
            finished = _functorch.is_dead_tensor_wrapper(witness)  # type: ignore[attr-defined]
            if (
                by_torch_func
                and len(prehook.hooks_dict_ref()) == 1  # a user's would run unrecorded
                and any(each is not None and batch_levels(each) for each in (witness, *grads))
                and not _is_watched(grads, own_levels=0 if finished else 1)
            ):
                torch._C._set_grad_enabled(False)

        def resume_recording(*_: Any) -> None:
            # The engine next adds the node's results to other gradients, which may be watched.
            torch._C._set_grad_enabled(was_recording)

        prehook = y.grad_fn.register_prehook(stop_recording)
        y.grad_fn.register_hook(resume_recording)
        return y

    return intercept(run)


RULES = {
    op.default: fused_backward(op.default)
    for op in (aten.group_norm, aten.silu, aten.silu_, aten.mish, aten.mish_)
}
