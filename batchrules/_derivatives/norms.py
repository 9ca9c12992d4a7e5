"""Derivatives of batch, group, layer and weight norm."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Taken, differentiate_as
from batchrules._core.schemas import argument_names
from batchrules._core.tables import aten
from batchrules._core.transforms import derivative_kinds
from batchrules._derivatives._formulas import constant, formula, widened, with_derivatives
from batchrules._derivatives._orders import BEYOND_GRADIENT


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    """Torch's formulas use the saved mean and variance, which have no derivative."""
    centred = widened(x) - widened(x).mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


@formula
def layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _affine(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias, shape)


def batch_norm(
    op: OpOverload, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> Any:
    """Serves every form of the op, and leaves the running statistics to torch's kernel."""
    if derivative_kinds() == ["Grad", "Grad"]:  # torch's double backward is right, and quicker
        return NotImplemented
    results = constant(op, x, weight, bias, *rest)
    given, eps = dict(zip(argument_names(op)[3:], rest, strict=True)), rest[-1]
    shape = [x.shape[1]] + [1] * (x.dim() - 2)
    if given.get("training", op is aten._batch_norm_with_update.default):
        y = _standardised(x, [0, *range(2, x.dim())], eps)
    else:
        mean, var = given["running_mean"], given["running_var"]
        y = (x - mean.view(shape)) * (var.view(shape) + eps).rsqrt()
    return with_derivatives(results, _affine(y, weight, bias, shape))


def group_norm_backward(
    op: OpOverload,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *sizes: Any,
) -> tuple[Tensor | None, ...]:
    """`hessian` meets this op under no_grad. The saved statistics do have tangents."""
    n, channels, area, groups, mask = sizes
    by_channel, by_group = (n, channels, area), (n, groups, channels // groups * area)
    grad, rstd = grad.reshape(by_channel), rstd.unsqueeze(2)
    y = (x.reshape(by_group) - mean.unsqueeze(2)) * rstd
    g = _affine(grad, weight, None, [channels, 1]).reshape(by_group)
    grad_x = rstd * (g - g.mean(2, keepdim=True) - y * (g * y).mean(2, keepdim=True))
    sums = (grad * y.view(by_channel)).sum((0, 2)), grad.sum((0, 2), dtype=mean.dtype)
    results = grad_x.to(x.dtype).reshape(x.shape), *sums
    return tuple(each if wanted else None for each, wanted in zip(results, mask, strict=True))


@formula
def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    norms = torch.norm_except_dim(widened(v), 2, dim)
    return v * (g.reshape(norms.shape) / norms)


_BATCH_NORMS = [
    aten._batch_norm_no_update.default,
    aten._batch_norm_with_update.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_no_training.default,
    aten.cudnn_batch_norm.default,
    aten.native_batch_norm.default,
]

RULES = {
    **dict.fromkeys(
        _BATCH_NORMS, differentiate_as(batch_norm, BEYOND_GRADIENT, "second_order_or_moving_data")
    ),
    aten._weight_norm_interface.default: differentiate_as(weight_norm, Taken.FORWARD),
    aten.native_group_norm_backward.default: differentiate_as(group_norm_backward, Taken.FORWARD),
    aten.native_layer_norm.default: differentiate_as(
        layer_norm, Taken.OVER_FORWARD | Taken.THIRD_ORDER
    ),
}
