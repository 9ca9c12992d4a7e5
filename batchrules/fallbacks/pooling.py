"""Pooling and unpooling."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from batchrules._core.plumbing import Batched, intercept, only_if
from batchrules._core.tables import aten
from batchrules._core.transforms import is_constant, may_need_gradient
from batchrules.fallbacks._bounds import require_range

# Pooling in channels-last order pays for its two copies from this many channels, and this many
# elements in the batch. The cases "max_pool2d" of benchmarks/rules.py measure both.
_MIN_CHANNELS = 8
_MIN_ELEMENTS = 1 << 17


def max_pool(op: OpOverload, x: Batched, *options: Any) -> Any:
    """The CPU kernel is vectorised only in channels-last order, so copy to that and back."""
    dims = 2 if op is aten.max_pool2d_with_indices.default else 3
    if not (
        x.rank - dims in (1, 2)
        and x.shape[-dims - 1] >= _MIN_CHANNELS
        and x.value.is_cpu
        and x.value.is_floating_point()
        and is_constant(x.value)
        and x.front().is_contiguous()
    ):
        return NotImplemented
    layout = torch.channels_last if dims == 2 else torch.channels_last_3d
    results = op(_images(x, dims).contiguous(memory_format=layout), *options)
    leading = x.batch_size, *x.shape[:-dims]
    return tuple(each.contiguous().view(*leading, *each.shape[2:]) for each in results)


def _images(arg: Batched, dims: int) -> Tensor:
    """Reshapes a batch to (batch * N, C, *dims), whether or not an example has an N."""
    return arg.front(dims + 2).flatten(0, 1)


def fractional(
    op: OpOverload, x: Batched, kernel: list[int], size: list[int], samples: Batched
) -> Any:
    dims = len(size)
    count = x.shape[0] if x.rank == dims + 2 else 1
    if x.rank - dims not in (1, 2) or samples.rank != 3 or samples.shape[0] < count:
        return NotImplemented
    results = op(_images(x, dims), kernel, size, samples.front()[:, :count].flatten(0, 1))
    return tuple(each.view(x.batch_size, *x.shape[:-dims], *size) for each in results)


def fractional_backward(
    op: OpOverload, grad: Batched, x: Batched, kernel: list[int], size: list[int], indices: Batched
) -> Tensor:
    return _scatter_planes(grad.front(), indices.front(), x.shape[-len(size) :], accumulate=True)


def _scatter_planes(
    values: Tensor, indices: Tensor, size: tuple[int, ...], accumulate: bool
) -> Tensor:
    """Puts `values` at their `indices` in planes of zeros, which have this `size`."""
    first = values.dim() - len(size)
    zeros = values.new_zeros(()).expand(*values.shape[:first], math.prod(size))
    scatter = torch.scatter_add if accumulate else torch.scatter
    planes = scatter(zeros, first, indices.flatten(first), values.flatten(first))
    return planes.unflatten(first, size)


def unpool(x: Tensor, indices: Tensor, size: list[int], *window: list[int]) -> Any:
    """This is an intercept because vmap cannot run the op's backward on channels-last indices."""
    if not (
        x.shape == indices.shape
        and x.dim() - len(size) in (1, 2)
        and len(size) == (3 if window else 2)
        and indices.dtype == torch.long
        and x.is_floating_point()
        and all(each > 0 for each in (*x.shape[1:], *size, *(window[0] if window else ())))
    ):
        return NotImplemented
    require_range(indices, 0, math.prod(size), "max_unpool: indices")
    if window or x.is_contiguous() or suggest_memory_format(x) != torch.channels_last:
        return _scatter_planes(x, indices, tuple(size), accumulate=False)
    if may_need_gradient(x):  # the result keeps channels last, but the gradient is contiguous
        planes = _scatter_planes(x, indices, tuple(size), accumulate=False)
        return planes.movedim(1, -1).contiguous().movedim(-1, 1)
    values, places = (each.movedim(1, -1).flatten(1, 2) for each in (x, indices))
    zeros = x.new_zeros(()).expand(x.shape[0], math.prod(size), x.shape[1])
    return zeros.scatter(1, places, values).unflatten(1, size).movedim(-1, 1)


RULES = {
    aten.max_pool2d_with_indices.default: only_if(max_pool, min_elements=_MIN_ELEMENTS),
    aten.max_pool3d_with_indices.default: only_if(max_pool, min_elements=_MIN_ELEMENTS),
    aten.fractional_max_pool2d.default: fractional,
    aten.fractional_max_pool3d.default: fractional,
    aten.fractional_max_pool2d_backward.default: fractional_backward,
    aten.fractional_max_pool3d_backward.default: fractional_backward,
    aten.max_unpool2d.default: intercept(unpool),
    aten.max_unpool3d.default: intercept(unpool),
}
