"""Weight norm, RMS norm and the rarer ops of batch norm. csrc/rules/norms.cpp has the rest."""

import math
from typing import Any

import torch
from torch import Tensor

from batchrules._core.plumbing import decompose, intercept
from batchrules._core.tables import aten
from batchrules.fallbacks._composites import composites


def _with_reserve(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Returns batch norm's results, and an empty workspace in the place of cuDNN's."""
    reserve = torch.empty(0, dtype=torch.uint8, device=x.device)
    return *aten.native_batch_norm.default(x, *args), reserve


def batch_norm_with_update(*args: Any) -> tuple[Tensor, ...]:
    return _with_reserve(*args[:5], True, *args[5:])


def batch_norm_no_update(*args: Any) -> tuple[Tensor, ...]:
    return _with_reserve(*args[:5], False, *args[5:])


def batch_norm_no_training(*args: Any) -> tuple[Tensor, ...]:
    return aten.native_batch_norm.default(*args[:5], False, *args[5:])


def batch_norm_functional(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    zero = x.new_zeros((), dtype=mean.dtype) + mean.new_zeros(()) + var.new_zeros(())
    mean, var = mean + zero, var + zero  # these copies are batched if any of the three is
    return *aten.native_batch_norm.default(x, weight, bias, mean, var, *options), mean, var


def batch_norm_backward_with_reserve(*args: Any) -> tuple[Tensor, ...]:
    return aten.native_batch_norm_backward.default(*args[:-1])


def cudnn_batch_norm_backward(
    x: Tensor, grad: Tensor, weight: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    """cuDNN's `save_var` is the inverse of the standard deviation, as the native kernel's is."""
    *statistics, eps, _reserve = args
    return aten.native_batch_norm_backward.default(
        grad, x, weight, *statistics, True, eps, [True] * 3
    )


def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, mask: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Only CUDA has this kernel. Its weight gradient would be summed over the examples."""
    rows = math.prod(x.shape[: -len(shape)]), math.prod(shape)
    grad, rstd = (
        grad.to(torch.promote_types(grad.dtype, torch.float32)).reshape(rows),
        rstd.reshape(rows[0], 1),
    )
    y = x.reshape(rows) * rstd
    grad_x = grad_weight = None
    if mask[0]:
        g = grad if weight is None else grad * weight.flatten()
        grad_x = (rstd * (g - y * (g * y).mean(1, keepdim=True))).to(x.dtype).reshape(x.shape)
    if mask[1] and weight is not None:
        grad_weight = (grad * y).sum(0).to(weight.dtype).reshape(shape)
    return grad_x, grad_weight


def _other_dims(v: Tensor, dim: int) -> list[int]:
    return [each for each in range(v.dim()) if each != dim]


def _slice_norms(v: Tensor, dim: int) -> Tensor:
    dtype = torch.promote_types(v.dtype, torch.float32)
    if v.dim() == 1:
        return v.abs().to(dtype)
    return torch.linalg.vector_norm(v, 2, _other_dims(v, dim), keepdim=True, dtype=dtype)


def weight_norm(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    norms = _slice_norms(v, dim)
    return (v * (g.reshape(norms.shape) / norms)).to(v.dtype), norms.reshape(g.shape)


def weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, saved_norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """The saved norms carry no derivative, which makes stock's second derivatives wrong."""
    norms = _slice_norms(v, dim).to(v.dtype)
    dots = grad * v if v.dim() == 1 else (grad * v).sum(_other_dims(v, dim), keepdim=True)
    grad_g, scale = dots / norms, g.reshape(norms.shape) / norms
    grad_v = (grad - v * (grad_g / norms)) * scale
    return grad_v, grad_g.reshape(g.shape)


RULES = {
    **composites(aten.norm_except_dim.default, aten._weight_norm.default),
    aten._weight_norm_interface.default: decompose(weight_norm),
    aten._batch_norm_with_update.default: decompose(batch_norm_with_update),
    aten._batch_norm_no_update.default: decompose(batch_norm_no_update),
    aten._native_batch_norm_legit_no_training.default: decompose(batch_norm_no_training),
    aten._native_batch_norm_legit_functional.default: decompose(batch_norm_functional),
    aten.batch_norm_backward.default: decompose(batch_norm_backward_with_reserve),
    aten.cudnn_batch_norm.default: decompose(_with_reserve),
    aten.cudnn_batch_norm_backward.default: decompose(cudnn_batch_norm_backward),
    aten._fused_rms_norm_backward.default: decompose(rms_norm_backward),
    aten._weight_norm_interface_backward.default: decompose(weight_norm_backward),
    aten._weight_norm_differentiable_backward.default: intercept(weight_norm_backward),
}
