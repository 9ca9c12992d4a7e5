"""Forward mode and second derivatives of losses."""

import torch
from torch import Tensor

from batchrules._core.plumbing import Taken
from batchrules._core.tables import aten
from batchrules._derivatives._parts import (
    BEYOND_GRADIENT,
    formula,
    formulas,
    holds_everywhere,
    is_fixed,
    is_only_reverse,
    safe_exponent,
    unless,
    widened,
    with_tangent,
)

NONE, MEAN, SUM = range(3)


def _reduce(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def soft_margin_formula(scores: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce(-torch.nn.functional.logsigmoid(scores * target), reduction)


def soft_margin_tangent(
    _: Tensor, tangent: Tensor, scores: Tensor, target: Tensor, reduction: int
) -> Tensor:
    signs = -target
    return _reduce((scores * signs).sigmoid() * (tangent * signs), reduction)


def _has_moderate_margins(scores: Tensor, target: Tensor, _: int) -> bool:
    if not (is_only_reverse() and is_fixed(target)):
        return False
    reach = safe_exponent(scores.dtype)
    return holds_everywhere(lambda margins: margins > -reach, scores.detach() * target)


def multi_margin_formula(
    scores: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    rows, labels = torch.atleast_2d(scores), target.reshape(-1, 1)
    hinges = (margin - rows.gather(1, labels) + rows).relu()
    is_label = labels == torch.arange(rows.shape[1], device=rows.device)
    losses = (hinges if p == 1 else hinges.square()).where(~is_label, 0).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1).gather(0, labels[:, 0])
    return _reduce(losses, reduction)


def multilabel_margin_formula(scores: Tensor, target: Tensor, reduction: int) -> Tensor:
    rows, labels = torch.atleast_2d(scores, target)
    listed = (labels < 0).cumsum(1) == 0  # a row's labels end at its first negative one
    counts = torch.zeros_like(labels).scatter_add(1, labels * listed, listed.long())
    margins = 1 - rows[:, :, None] + rows[:, None, :]
    violated = (margins > 0) & (counts > 0)[:, :, None] & (counts == 0)[:, None, :]
    losses = (margins.where(violated, 0) * counts[:, :, None]).sum(1).mean(1)
    return _reduce(losses, reduction)


def binary_cross_entropy_formula(
    probs: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    def log(x: Tensor) -> Tensor:
        """As the op's, it is at least -100. As in its gradient, the slope is at most 1e12."""
        steep = x < 1e-12
        line = x.detach().log().clamp(min=-100) + (x - x.detach()) * 1e12
        return line.where(steep, x.where(~steep, 1).log())

    losses = -target * log(probs) - (1 - target) * log(1 - probs)
    return _reduce(losses if weight is None else losses * weight, reduction)


def binary_cross_entropy_tangent(
    _: Tensor, tangent: Tensor, probs: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    p, steps = widened(probs), tangent if weight is None else tangent * weight
    slopes = (1 - target) / (1 - p).clamp(min=1e-12) - target / p.clamp(min=1e-12)
    return _reduce(slopes * steps, reduction)


def binary_cross_entropy_with_logits_formula(
    scores: Tensor, target: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    log_sigmoid = torch.nn.functional.logsigmoid
    positives = target if positive is None else target * positive
    losses = -positives * log_sigmoid(scores) - (1 - target) * log_sigmoid(-scores)
    return _reduce(losses if weight is None else losses * weight, reduction)


def nll_formula(
    scores: Tensor, target: Tensor, weight: Tensor, reduction: int, ignore_index: int
) -> Tensor:
    counted = target != ignore_index
    labels, dim = target.long() * counted, min(scores.dim() - 1, 1)
    shares = weight.reshape(-1).take(labels).where(counted, 0)
    chosen = scores.gather(dim, labels.unsqueeze(dim) if dim else labels.view(1)).view(labels.shape)
    losses = -shares * chosen.where(counted, 0)
    return losses.sum() / shares.sum() if reduction == MEAN else _reduce(losses, reduction)


def huber_gradient_formula(
    grad: Tensor, scores: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    slopes = grad * (scores - target).clamp(-delta, delta)
    return slopes / scores.numel() if reduction == MEAN else slopes


_SOFT_MARGIN, _BCE = aten.soft_margin_loss.default, aten.binary_cross_entropy.default


RULES = {
    _SOFT_MARGIN: with_tangent(
        _SOFT_MARGIN,
        soft_margin_tangent,
        unless(
            _has_moderate_margins,
            formula(
                _SOFT_MARGIN, soft_margin_formula, BEYOND_GRADIENT, "second_order_or_moving_data"
            ),
        ),
    ),
    _BCE: with_tangent(
        _BCE,
        binary_cross_entropy_tangent,
        formula(_BCE, binary_cross_entropy_formula, BEYOND_GRADIENT, "moving_weights_or_tangent"),
    ),
} | formulas(
    (aten.multi_margin_loss.default, multi_margin_formula, BEYOND_GRADIENT),
    (aten.multilabel_margin_loss_forward.default, multilabel_margin_formula, BEYOND_GRADIENT),
    (
        aten.binary_cross_entropy_with_logits.default,
        binary_cross_entropy_with_logits_formula,
        BEYOND_GRADIENT,
        "moving_weights",
    ),
    (aten.nll_loss_forward.default, nll_formula, BEYOND_GRADIENT, "moving_weights"),
    (aten.nll_loss2d_forward.default, nll_formula, BEYOND_GRADIENT, "moving_weights"),
    (aten.huber_loss_backward.default, huber_gradient_formula, Taken.FORWARD),
)
