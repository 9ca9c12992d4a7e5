"""Derivatives of batch, group, layer and weight norm."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import (
    Taken,
    differentiate_as,
)
from batchrules._core.tables import aten
from batchrules._core.transforms import derivative_kinds
from batchrules._derivatives._parts import BEYOND_GRADIENT, formula, formulas, widened


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    """Torch's formulas use the saved mean and variance, which have no derivative."""
    centred = widened(x) - widened(x).mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def layer_norm_formula(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _affine(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias, shape)


def batch_norm_formula(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """It leaves the running statistics to torch's kernel."""
    shape = [x.shape[1]] + [1] * (x.dim() - 2)
    if training:
        y = _standardised(x, [0, *range(2, x.dim())], eps)
    else:
        y = (x - mean.view(shape)) * (var.view(shape) + eps).rsqrt()
    return _affine(y, weight, bias, shape)


def _batch_norm_rule(op: OpOverload, position: int = 0, *missing: Any) -> differentiate_as:
    """The op may lack some arguments of `native_batch_norm`, which then go in at `position`."""

    def fn(*args: Any) -> Tensor:
        return batch_norm_formula(*args[:position], *missing, *args[position:])

    replaced = formula(op, fn, BEYOND_GRADIENT).fn

    def unless_stock_is_right(*args: Any) -> Any:
        is_reverse_twice = derivative_kinds() == ["Grad", "Grad"]
        return NotImplemented if is_reverse_twice else replaced(*args)

    return differentiate_as(unless_stock_is_right, BEYOND_GRADIENT, "second_order_or_moving_data")


def group_norm_gradients(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *sizes: Any
) -> tuple[Tensor | None, ...]:
    """`hessian` meets the op under no_grad. The saved statistics have tangents."""
    n, channels, area, groups, mask = sizes
    by_channel, by_group = (n, channels, area), (n, groups, channels // groups * area)
    grad, rstd = grad.reshape(by_channel), rstd.unsqueeze(2)
    y = (x.reshape(by_group) - mean.unsqueeze(2)) * rstd
    g = _affine(grad, weight, None, [channels, 1]).reshape(by_group)
    grad_x = rstd * (g - g.mean(2, keepdim=True) - y * (g * y).mean(2, keepdim=True))
    sums = (grad * y.view(by_channel)).sum((0, 2)), grad.sum((0, 2), dtype=mean.dtype)
    results = grad_x.to(x.dtype).reshape(x.shape), *sums
    return tuple(each if wanted else None for each, wanted in zip(results, mask, strict=True))


def weight_norm_formula(v: Tensor, g: Tensor, dim: int) -> Tensor:
    norms = torch.norm_except_dim(widened(v), 2, dim)
    return v * (g.reshape(norms.shape) / norms)


_BATCH_NORMS: dict[OpOverload, tuple[Any, ...]] = {
    aten.native_batch_norm.default: (),
    aten.cudnn_batch_norm.default: (),
    aten._native_batch_norm_legit.default: (),
    aten._native_batch_norm_legit.no_stats: (3, None, None),
    aten._native_batch_norm_legit_no_training.default: (5, False),
    aten._batch_norm_with_update.default: (5, True),
    aten._batch_norm_no_update.default: (5, False),
}


RULES = {
    aten.native_group_norm_backward.default: differentiate_as(group_norm_gradients, Taken.FORWARD),
    **formulas(
        (
            aten.native_layer_norm.default,
            layer_norm_formula,
            Taken.OVER_FORWARD | Taken.THIRD_ORDER,
        ),
        (aten._weight_norm_interface.default, weight_norm_formula, Taken.FORWARD),
    ),
    **{op: _batch_norm_rule(op, *missing) for op, missing in _BATCH_NORMS.items()},
}
