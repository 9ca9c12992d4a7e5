"""Convolutions. Stock's rules are right, so these take only the calls on which they are slow."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, intercept, only_if
from batchrules._core.tables import aten
from batchrules.fallbacks._dims import fold, unfold

# Each threshold names the case in benchmarks/layer_cases.py that measures it.
# oneDNN's depthwise kernels are slow with more padding or more taps in a row: "conv1d, depthwise".
_MAX_DEPTHWISE_REACH = 3
# oneDNN unrolls a filter's row, so a longer one is too slow: "conv1d, long depthwise".
_MAX_FILTER_ROW = 2048
# From this many taps in a row, copying columns tap by tap is quickest: "conv1d, 11 taps".
_MIN_TAPS_TO_COPY_ALONG = 8
# A grouped convolution has these costs for each element of its weight and of its data, in units of
# one copied element: "conv2d, wide" takes columns and "conv2d, large" does not.
_GROUPED_WEIGHT_COST = 4
_GROUPED_DATA_COST_PERCENT = 80
# Copying rows as short as this costs several times more for each element: "conv2d, wide", large.
_MAX_SHORT_ROW = 4
_SHORT_ROW_COST = 3
# If no tensor has this many elements in the batch, stock's is quicker: "conv2d, small". The forward
# rule saves less, and needs twice as many.
_MIN_ELEMENTS = 1 << 16


class Geometry(NamedTuple):
    """The arguments that a convolution and its backward have in common."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def is_tuned(self, x: Batched, weight: Batched) -> bool:
        """Whether this is a well-formed call on the CPU with a shared weight."""
        return (
            x.value.is_cpu
            and weight.bdim is None
            and x.rank == weight.rank == len(self.stride) + 2
            and len(self.stride) == len(self.padding) == len(self.dilation)
            and 0 not in x.shape
        )

    def is_depthwise(self, weight: Batched) -> bool:
        return not self.transposed and self.groups > 1 and weight.shape[:2] == (self.groups, 1)


def convolution(
    op: OpOverload, x: Batched, weight: Batched, bias: Batched | None, *options: Any
) -> Any:
    geometry = Geometry(*options)
    if not geometry.is_tuned(x, weight) or (bias is not None and bias.bdim is not None):
        return NotImplemented
    depthwise_1d = x.rank == 3 and geometry.is_depthwise(weight)
    if not (depthwise_1d and geometry.padding[0] > _MAX_DEPTHWISE_REACH):
        return unfold(op(fold(x), weight.value, bias and bias.value, *geometry), x)
    # oneDNN's depthwise kernel limits padding along the width only. Make time the height instead.
    stride, padding, dilation = (each[0] for each in geometry[:3])
    upright = Geometry([stride, 1], [padding, 0], [dilation, 1], False, [0, 0], geometry.groups)
    y = op(fold(x).unsqueeze(3), weight.value.unsqueeze(3), bias and bias.value, *upright)
    return unfold(y.squeeze(3).contiguous(), x)


def _padded(images: Tensor, padding: list[int]) -> Tensor:
    sides = [amount for amount in reversed(padding) for _ in range(2)]
    return F.pad(images, sides) if any(sides) else images


def _by_columns(grad: Tensor, x: Tensor, kernel: tuple[int, ...], geometry: Geometry) -> Tensor:
    """Computes the weight's gradients by one matrix product for each example and group.

    `grad` is (batch, N, out, *positions) and `x` (batch, N, in, *sizes).
    """
    (batch, n, outputs, *positions), groups, dims = grad.shape, geometry.groups, len(kernel)
    windows = _padded(x, geometry.padding).unflatten(2, (groups, x.shape[2] // groups))
    for i, (size, step, gap) in enumerate(
        zip(kernel, geometry.stride, geometry.dilation, strict=True)
    ):
        windows = windows.unfold(4 + i, (size - 1) * gap + 1, step)[..., ::gap]
        windows = windows.narrow(4 + i, 0, positions[i])  # output_padding can leave more
    places, taps = range(4, 4 + dims), range(4 + dims, 4 + 2 * dims)
    count, width = n * math.prod(positions), windows.shape[3] * math.prod(kernel)
    # The copy is quickest with its inner loop on a long run of adjacent elements.
    if kernel[-1] >= _MIN_TAPS_TO_COPY_ALONG and geometry.dilation[-1] == 1:
        columns = windows.permute(0, 2, 1, *places, 3, *taps).reshape(batch * groups, count, width)
    else:
        columns = (
            windows.permute(0, 2, 3, *taps, 1, *places).reshape(batch * groups, width, count).mT
        )
    rows = grad.movedim(1, 2).reshape(batch * groups, outputs // groups, count)
    return rows.bmm(columns).view(batch, outputs, windows.shape[3], *kernel)


def _columns_pay(grad: Batched, x: Batched, weight: Batched, groups: int) -> bool:
    """Whether copying the input once for each tap beats a convolution with a group per example.

    That convolution copies its operands and its result to another layout, and the result is the
    slowest.
    """
    if x.value.dtype not in (torch.float32, torch.float64):
        return False
    if math.prod(weight.shape[2:]) == 1:
        return True
    columns = math.prod(grad.shape) // (weight.shape[0] // groups) * math.prod(weight.shape[1:])
    if grad.shape[-1] <= _MAX_SHORT_ROW and weight.shape[-1] < _MIN_TAPS_TO_COPY_ALONG:
        columns *= _SHORT_ROW_COST
    data = math.prod(grad.shape) + math.prod(x.shape)
    cost = _GROUPED_WEIGHT_COST * math.prod(weight.shape) + _GROUPED_DATA_COST_PERCENT * data // 100
    return columns <= cost


def _by_correlation(grad: Tensor, x: Tensor, kernel: tuple[int, ...], geometry: Geometry) -> Tensor:
    """Computes a depthwise layer's gradients, with each channel of `grad` as a filter for `x`."""
    planes, filters = _padded(x, geometry.padding).flatten(0, 2), grad.flatten(0, 2)
    swapped = geometry._replace(
        stride=geometry.dilation,
        dilation=geometry.stride,
        padding=[0] * len(kernel),
        groups=planes.shape[0],
    )
    taps = aten.convolution.default(planes.unsqueeze(0), filters.unsqueeze(1), None, *swapped)[0]
    for i, size in enumerate(kernel):
        taps = taps.narrow(1 + i, 0, size)
    return taps.unflatten(0, grad.shape[:3]).sum(1).unsqueeze(2)


def _by_groups(grad: Tensor, x: Tensor, shape: tuple[int, ...], geometry: Geometry) -> Tensor:
    """Computes the gradients of a weight of this `shape`, with groups for each example."""
    batch = x.shape[0]
    operands = (each.transpose(0, 1).flatten(1, 2) for each in (grad, x))
    unread = x.new_empty(batch * shape[0], *shape[1:])
    grouped = geometry._replace(groups=batch * geometry.groups)
    only_weight = [False, True, False]
    grads = aten.convolution_backward.default(*operands, unread, None, *grouped, only_weight)[1]
    return grads.unflatten(0, (batch, shape[0]))


def _weight_grads(grad: Batched, x: Batched, weight: Batched, geometry: Geometry) -> Tensor:
    kernel = weight.shape[2:]
    long_rows = kernel[-1] > _MAX_DEPTHWISE_REACH and grad.shape[-1] <= _MAX_FILTER_ROW
    if geometry.is_depthwise(weight) and long_rows and x.value.dtype != torch.float64:
        return _by_correlation(grad.front(), x.front(), kernel, geometry)
    small, large = (x, grad) if geometry.transposed else (grad, x)
    already_quick = geometry.transposed and x.value.dtype == torch.float32
    if not already_quick and _columns_pay(small, large, weight, geometry.groups):
        return _by_columns(small.front(), large.front(), kernel, geometry)
    return _by_groups(grad.front(), x.front(), weight.shape, geometry)


def convolution_backward(
    op: OpOverload, grad: Batched, x: Batched, weight: Batched, bias_sizes: Any, *options: Any
) -> Any:
    """Computes per-sample gradients of a shared weight."""
    geometry, (wants_x, wants_weight, wants_bias) = Geometry(*options[:-1]), options[-1]
    if grad.bdim is None or x.bdim is None or not geometry.is_tuned(x, weight):
        return NotImplemented
    if wants_x or wants_weight:  # each would otherwise make its own contiguous copies
        grad, x = (Batched(each.front().contiguous(), 0, x.batch_size) for each in (grad, x))
    grad_x = grad_weight = grad_bias = None
    if wants_x:
        only_x = [True, False, False]
        grad_x = unfold(op(fold(grad), fold(x), weight.value, None, *geometry, only_x)[0], x)
    if wants_weight:
        grad_weight = _weight_grads(grad, x, weight, geometry)
    if wants_bias:
        grad_bias = grad.front().sum([1, *range(3, grad.rank + 1)])
    return grad_x, grad_weight, grad_bias


def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Any:
    """`x` is (time, N, in) and `weight` (kernel, in, out). The op's backward adds in place."""
    if (x.dim(), weight.dim(), bias.dim()) != (3, 3, 1):
        return NotImplemented
    length = len(x) + 2 * pad - len(weight) + 1
    if pad < 0 or length <= 0 or not len(weight):
        return NotImplemented
    x, weight = (each.flatten().view_as(each) for each in (x, weight))  # for contiguous gradients
    # As in the op, no weight is multiplied by the padding, where an infinite one would give NaN.
    y = bias.to(x.dtype)
    for shift, tap in enumerate(weight.unbind(), -pad):
        start, stop = max(shift, 0), min(len(x), length + shift)
        if start < stop:
            y = y + F.pad(x[start:stop] @ tap, (0, 0, 0, 0, start - shift, length + shift - stop))
    return y.expand(length, x.shape[1], weight.shape[2]).contiguous()


def conv_tbc_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, pad: int
) -> tuple[Tensor, Tensor, Tensor]:
    operands = grad.permute(1, 2, 0), x.permute(1, 2, 0), weight.permute(2, 1, 0)
    grad_x, grad_weight, grad_bias = aten.convolution_backward.default(
        *operands, bias.shape, *Geometry([1], [pad], [1], False, [0], 1), [True] * 3
    )
    return grad_x.permute(2, 0, 1), grad_weight.permute(2, 1, 0), grad_bias


RULES = {
    aten.convolution.default: only_if(convolution, min_elements=2 * _MIN_ELEMENTS),
    aten.convolution_backward.default: only_if(convolution_backward, min_elements=_MIN_ELEMENTS),
    aten.conv_tbc.default: only_if(intercept(conv_tbc), stock_fails="beyond_plain_gradient"),
    aten.conv_tbc_backward.default: only_if(
        intercept(conv_tbc_backward), any_of=("self", "input", "weight")
    ),
}
