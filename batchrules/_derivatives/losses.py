"""Forward mode and second derivatives of losses.

Torch's forward mode silently drops the tangent of a loss's weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Taken, differentiate_as
from batchrules._core.tables import aten
from batchrules._core.transforms import make_dual, unpack_dual
from batchrules._derivatives._formulas import constant, formula, widened, with_derivatives
from batchrules._derivatives._orders import BEYOND_GRADIENT, is_fixed

NONE, MEAN, SUM = range(3)


def _reduce(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    if weight is not None:
        losses = losses * weight
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def soft_margin(op: OpOverload, scores: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Torch's gradient overflows at a large margin, and has no forward mode."""
    x, tangent = unpack_dual(scores)
    if tangent is not None and is_fixed(target):  # the formula is far slower for this
        value, signs = op(x, target, reduction), -target
        slope = _reduce((x * signs).sigmoid() * (tangent * signs), reduction)
        return make_dual(value, slope.to(value.dtype))
    value = constant(op, scores, target, reduction)
    return with_derivatives(value, _reduce(-F.logsigmoid(scores * target), reduction))


@formula
def multi_margin(
    scores: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    rows, labels = torch.atleast_2d(scores), target.reshape(-1, 1)
    hinges = (margin - rows.gather(1, labels) + rows).relu()
    is_label = labels == torch.arange(rows.shape[1], device=rows.device)
    losses = (hinges if p == 1 else hinges.square()).where(~is_label, 0).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1).gather(0, labels[:, 0])
    return _reduce(losses, reduction)


@formula
def multilabel_margin(scores: Tensor, target: Tensor, reduction: int) -> Tensor:
    rows, labels = torch.atleast_2d(scores, target)
    listed = (labels < 0).cumsum(1) == 0  # a row's labels end at its first negative one
    counts = torch.zeros_like(labels).scatter_add(1, labels * listed, listed.long())
    margins = 1 - rows[:, :, None] + rows[:, None, :]
    violated = (margins > 0) & (counts > 0)[:, :, None] & (counts == 0)[:, None, :]
    losses = (margins.where(violated, 0) * counts[:, :, None]).sum(1).mean(1)
    return _reduce(losses, reduction)


def _bounded_log(x: Tensor) -> Tensor:
    """As in torch's kernels, the logarithm is at least -100 and its slope is at most 1e12."""
    steep = x < 1e-12
    line = x.detach().log().clamp(min=-100) + (x - x.detach()) * 1e12
    return line.where(steep, x.where(~steep, 1).log())


def binary_cross_entropy(
    op: OpOverload, probs: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """The derivatives of torch's tangent are NaN at probabilities of 0 and 1."""
    x, tangent = unpack_dual(probs)
    if tangent is not None and is_fixed(target, weight):  # the formula is far slower for this
        value, p = op(x, target, weight, reduction), widened(x)
        slopes = (1 - target) / (1 - p).clamp(min=1e-12) - target / p.clamp(min=1e-12)
        return make_dual(value, _reduce(slopes * tangent, reduction, weight).to(value.dtype))
    value = constant(op, probs, target, weight, reduction)
    losses = -target * _bounded_log(probs) - (1 - target) * _bounded_log(1 - probs)
    return with_derivatives(value, _reduce(losses, reduction, weight))


@formula
def with_logits(
    scores: Tensor, target: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    positives = target if positive is None else target * positive
    losses = -positives * F.logsigmoid(scores) - (1 - target) * F.logsigmoid(-scores)
    return _reduce(losses, reduction, weight)


@formula
def nll(
    scores: Tensor, target: Tensor, weight: Tensor, reduction: int, ignore_index: int
) -> Tensor:
    counted = target != ignore_index
    labels, dim = target.long() * counted, min(scores.dim() - 1, 1)
    shares = weight.reshape(-1).take(labels).where(counted, 0)
    chosen = scores.gather(dim, labels.unsqueeze(dim) if dim else labels.view(1)).view(labels.shape)
    losses = -shares * chosen.where(counted, 0)
    return losses.sum() / shares.sum() if reduction == MEAN else _reduce(losses, reduction)


@formula
def huber_backward(
    grad: Tensor, scores: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    slopes = grad * (scores - target).clamp(-delta, delta)
    return slopes / scores.numel() if reduction == MEAN else slopes


RULES = {
    aten.binary_cross_entropy.default: differentiate_as(
        binary_cross_entropy, BEYOND_GRADIENT, "moving_weights_or_tangent"
    ),
    aten.binary_cross_entropy_with_logits.default: differentiate_as(
        with_logits, BEYOND_GRADIENT, "moving_weights"
    ),
    aten.huber_loss_backward.default: differentiate_as(huber_backward, Taken.FORWARD),
    aten.multi_margin_loss.default: differentiate_as(multi_margin, BEYOND_GRADIENT),
    aten.multilabel_margin_loss_forward.default: differentiate_as(
        multilabel_margin, BEYOND_GRADIENT
    ),
    aten.nll_loss_forward.default: differentiate_as(nll, BEYOND_GRADIENT, "moving_weights"),
    aten.nll_loss2d_forward.default: differentiate_as(nll, BEYOND_GRADIENT, "moving_weights"),
    aten.soft_margin_loss.default: differentiate_as(
        soft_margin, BEYOND_GRADIENT, "second_order_or_moving_data"
    ),
}
