"""Convolutions."""

import torch.nn.functional as F
from torch import Tensor

from batchrules._plumbing import decompose, intercept
from batchrules.fallbacks._aten import aten


def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    """`x` is (time, N, in) and `weight` (kernel, in, out)."""
    y = F.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return y.permute(2, 0, 1).contiguous()


def conv_tbc_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, pad: int
) -> tuple[Tensor, Tensor, Tensor]:
    operands = grad.permute(1, 2, 0), x.permute(1, 2, 0), weight.permute(2, 1, 0)
    grad_x, grad_weight, grad_bias = aten.convolution_backward.default(
        *operands, bias.shape, [1], [pad], [1], False, [0], 1, [True] * 3
    )
    return grad_x.permute(2, 0, 1), grad_weight.permute(2, 1, 0), grad_bias


RULES = {
    aten.conv_tbc.default: intercept(conv_tbc),  # its own backward accumulates in place
    aten.conv_tbc_backward.default: decompose(conv_tbc_backward),
}
