"""Batch, instance, group, layer and weight norm.

Stock's rules run each kernel without its weight and bias, and add passes over the data for those.
Here the kernels keep them: with the batch folded into the channels, a kernel's sum for each channel
is already a gradient for each example.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, Entry, decompose, intercept, only_if
from batchrules._core.tables import aten
from batchrules._core.transforms import is_constant
from batchrules.fallbacks._composites import composites
from batchrules.fallbacks._dims import fold, unfold

# In a batch with fewer elements, stock's extra passes cost less than Python: "layer_norm" in
# benchmarks/layer_cases.py.
_MIN_ELEMENTS = 1 << 17


def _all_shared(*args: Batched | None) -> bool:
    return all(arg is None or arg.bdim is None for arg in args)


def _values(*args: Batched | None) -> list[Tensor | None]:
    return [None if arg is None else arg.value for arg in args]


def _into_channels(arg: Batched) -> Tensor:
    """Reshapes (batch, N, C, ...) to (N, batch * C, ...), which is a view when N is 1."""
    return arg.front().transpose(0, 1).flatten(1, 2)


def _from_channels(tensor: Tensor | None, like: Batched) -> Batched | None:
    if tensor is None:
        return None
    return Batched(tensor.unflatten(1, (like.batch_size, like.shape[1])), 1)


def _per_channel(*args: Batched | None) -> list[Tensor | None]:
    """Reshapes each (batch, C) to (batch * C,)."""
    return [None if arg is None else arg.front().flatten().contiguous() for arg in args]


def _per_example(tensor: Tensor | None, batch: int) -> Tensor | None:
    return None if tensor is None else tensor.view(batch, tensor.shape[0] // batch)


def _has_channels(x: Batched, *vectors: Batched | None) -> bool:
    """Whether each vector has one entry for each channel. If not, stock raises its own error."""
    return x.rank >= 2 and all(v is None or v.shape == x.shape[1:2] for v in vectors)


def batch_norm(
    op: OpOverload,
    x: Batched,
    weight: Batched | None,
    bias: Batched | None,
    mean: Batched | None,
    var: Batched | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    running = [arg for arg in (mean, var) if arg is not None]
    if training and any(map(_all_shared, running)) and not _all_shared(x, *running):
        return NotImplemented  # examples cannot share an update: stock refuses, with advice
    if not _has_channels(x, weight, bias, mean, var):
        return NotImplemented
    if _all_shared(x, mean, var):
        return NotImplemented  # stock normalises once for the whole batch
    if not training and _all_shared(weight, bias, mean, var):
        y, *saved = op(fold(x), *_values(weight, bias, mean, var), False, momentum, eps)
        return unfold(y, x), *(Batched(each, None) for each in saved)
    vectors = _per_channel(weight, bias, mean, var)
    y, *saved = op(_into_channels(x), *vectors, training, momentum, eps)
    for arg, updated in zip((mean, var), vectors[2:], strict=True):
        if training and arg is not None and updated is not None and not arg.front().is_contiguous():
            arg.front().detach().copy_(updated.view_as(arg.front()).detach())
    return _from_channels(y, x), *(_per_example(each, x.batch_size) for each in saved)


def batch_norm_backward(op: OpOverload, grad: Batched, x: Batched, *args: Any) -> Any:
    *vectors, training, eps, mask = args
    if grad.value.dtype != x.value.dtype or (vectors[0] is None and not x.value.is_cpu):
        return NotImplemented
    grad_x, *grads = op(
        _into_channels(grad), _into_channels(x), *_per_channel(*vectors), training, eps, mask
    )
    return _from_channels(grad_x, x), *(_per_example(each, x.batch_size) for each in grads)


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


def group_norm(
    op: OpOverload,
    x: Batched,
    weight: Batched | None,
    bias: Batched | None,
    n: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Any:
    if x.bdim is None or not _has_channels(x, weight, bias):
        return NotImplemented
    batch = x.batch_size
    if _all_shared(weight, bias):
        images = fold(x).contiguous()
        results = op(images, *_values(weight, bias), batch * n, channels, area, groups, eps)
        return tuple(unfold(each, x) for each in results)
    images, affine = _into_channels(x).contiguous(), _per_channel(weight, bias)
    y, *saved = op(images, *affine, n, batch * channels, area, batch * groups, eps)
    saved = [each.view(n, batch, groups).transpose(0, 1).contiguous() for each in saved]
    return y.unflatten(1, (batch, channels)).transpose(0, 1).contiguous(), *saved


def group_norm_backward(
    op: OpOverload,
    grad: Batched,
    x: Batched,
    mean: Batched,
    rstd: Batched,
    weight: Batched | None,
    n: int,
    channels: int,
    area: int,
    groups: int,
    mask: list[bool],
) -> Any:
    if grad.value.dtype != x.value.dtype:
        return NotImplemented
    batch = x.batch_size
    tensors = [_into_channels(each).contiguous() for each in (grad, x, mean, rstd)]
    grad_x, *grads = op(
        *tensors, *_per_channel(weight), n, batch * channels, area, batch * groups, mask
    )
    return _from_channels(grad_x, x), *(_per_example(each, batch) for each in grads)


def _normalised(x: Tensor, rstd: Tensor) -> Tensor:
    """Returns layer norm's output before its weight and bias.

    The saved `rstd` has no derivative. The last factor, whose value is 1, supplies it.
    """
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return centred * rstd * (1 + rstd.square() * (variance - variance.detach())).rsqrt()


def layer_norm_backward(
    op: OpOverload,
    grad: Batched,
    x: Batched,
    shape: list[int],
    mean: Batched,
    rstd: Batched,
    weight: Batched | None,
    bias: Batched | None,
    mask: list[bool],
) -> Any:
    """Stock's weight gradient has a wrong derivative for a transform outside the vmap."""
    batch, count, width = x.batch_size, math.prod(x.shape[: -len(shape)]), math.prod(shape)
    if grad.shape != x.shape or count * width == 0:
        return NotImplemented

    def rows(arg: Batched, size: int) -> Tensor:
        return arg.aligned().reshape(1 if arg.bdim is None else batch, count, size).contiguous()

    grad_x = grad_weight = grad_bias = None
    grads = rows(grad, width)
    if mask[2] and bias is not None:
        grad_bias = grads.sum(1, dtype=bias.value.dtype).expand(batch, width).unflatten(1, shape)
    if not (mask[0] or mask[1]):
        return None, None, grad_bias
    xs, means, rstds = rows(x, width), rows(mean, 1), rows(rstd, 1)
    if mask[0]:
        scaled, shared = grads, None
        if weight is not None and weight.bdim is None:
            shared = weight.value.reshape(width)
        elif weight is not None:
            scaled = grads * weight.flat().unsqueeze(1)
        operands = scaled.to(xs.dtype), xs, means, rstds
        g, v, m, r = (each.expand(batch, -1, -1).contiguous() for each in operands)
        if shared is None and xs.is_cpu:
            # The CPU kernel accepts statistics wider than the input only if the weight is as wide.
            shared = None if m.dtype == v.dtype else m.new_ones(width)
        grad_x = op(g, v, [width], m, r, shared, None, [True, False, False])[0]
        grad_x = grad_x.view(batch, *x.shape)
    if mask[1] and weight is not None:
        if x.bdim is not None and is_constant(grads, xs):
            sums = (xs - means).mul_(rstds).mul_(grads).sum(1)
        else:
            sums = (_normalised(xs.to(rstds.dtype), rstds) * grads).sum(1)
        grad_weight = sums.to(weight.value.dtype).expand(batch, width).unflatten(1, shape)
    return grad_x, grad_weight, grad_bias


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


def _if_large_or_unusual(rule: Entry) -> only_if:
    return only_if(rule, min_elements=_MIN_ELEMENTS, stock_fails="unusual_norm")


RULES = {
    **composites(aten.norm_except_dim.default, aten._weight_norm.default),
    aten._weight_norm_interface.default: decompose(weight_norm),
    aten.native_batch_norm.default: _if_large_or_unusual(batch_norm),
    aten._native_batch_norm_legit.default: _if_large_or_unusual(batch_norm),
    aten.native_batch_norm_backward.default: _if_large_or_unusual(batch_norm_backward),
    aten._batch_norm_with_update.default: decompose(batch_norm_with_update),
    aten._batch_norm_no_update.default: decompose(batch_norm_no_update),
    aten._native_batch_norm_legit_no_training.default: decompose(batch_norm_no_training),
    aten._native_batch_norm_legit_functional.default: decompose(batch_norm_functional),
    aten.batch_norm_backward.default: decompose(batch_norm_backward_with_reserve),
    aten.cudnn_batch_norm.default: decompose(_with_reserve),
    aten.cudnn_batch_norm_backward.default: decompose(cudnn_batch_norm_backward),
    aten._fused_rms_norm_backward.default: decompose(rms_norm_backward),
    aten.native_group_norm.default: _if_large_or_unusual(group_norm),
    aten.native_group_norm_backward.default: _if_large_or_unusual(group_norm_backward),
    aten.native_layer_norm_backward.default: _if_large_or_unusual(layer_norm_backward),
    aten._weight_norm_interface_backward.default: decompose(weight_norm_backward),
    aten._weight_norm_differentiable_backward.default: intercept(weight_norm_backward),
}
