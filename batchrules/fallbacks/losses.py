"""The losses of torch.nn.functional that stock vmap loops over or refuses."""

import math
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched
from batchrules._core.tables import aten
from batchrules.fallbacks._bounds import require_range
from batchrules.fallbacks._composites import composites

NONE, MEAN, SUM = range(3)


def _reduce(losses: Tensor, reduction: int, shape: tuple[int, ...]) -> Tensor:
    """Reduces (batch, terms) losses. `shape` is that of one example's unreduced loss."""
    if reduction == NONE:
        return losses.reshape(losses.shape[0], *shape)
    return losses.mean(1) if reduction == MEAN else losses.sum(1)


def _grad_of_each_term(grad: Batched, reduction: int, terms: int) -> Tensor:
    """Returns the gradient of each term of the loss, as (batch, terms)."""
    scaled = grad.flat() / terms if reduction == MEAN else grad.flat()
    return scaled.expand(grad.batch_size, terms)


def soft_margin(op: OpOverload, scores: Batched, target: Batched, reduction: int) -> Tensor:
    losses = op(scores.front(), target.aligned(scores.rank), NONE)
    return _reduce(
        losses.reshape(scores.batch_size, math.prod(scores.shape)), reduction, scores.shape
    )


def soft_margin_backward(
    op: OpOverload, grad: Batched, scores: Batched, target: Batched, reduction: int
) -> Tensor:
    grads = grad.aligned(scores.rank)
    if reduction == MEAN:
        grads = grads / math.prod(scores.shape)
    return op(grads, scores.front(), target.aligned(scores.rank), NONE)


def _frames(scores: Batched) -> tuple[int, int]:
    """The margin losses see an example as (frames, classes)."""
    frames, classes = (1, 1, *scores.shape)[-2:]
    return frames, classes


def _rows(arg: Batched) -> Tensor:
    frames, classes = _frames(arg)
    return arg.front().reshape(arg.batch_size * frames, classes)


def _fits_multi_margin(scores: Batched, target: Batched, weight: Batched | None) -> bool:
    """Whether the shapes are valid. If not, the rule declines and stock raises its own error."""
    frames, classes = _frames(scores)
    return (
        scores.rank <= 2
        and target.shape in ((frames,), () if frames == 1 else None)
        and (weight is None or _frames(weight) == (1, classes))
    )


def _class_weights(weight: Batched, target: Batched) -> Tensor:
    """Returns each frame's weight, as (batch, frames). The kernel would take only shared ones."""
    return weight.flat().gather(1, target.flat())


def multi_margin(
    op: OpOverload,
    scores: Batched,
    target: Batched,
    p: int,
    margin: float,
    weight: Batched | None,
    reduction: int,
) -> Any:
    if not _fits_multi_margin(scores, target, weight):
        return NotImplemented
    frames, classes = _frames(scores)
    require_range(target, 0, classes, "multi_margin_loss: target")
    losses = op(_rows(scores), target.front().flatten(), p, margin, None, NONE)
    losses = losses.view(scores.batch_size, frames)
    if weight is not None:
        losses = losses * _class_weights(weight, target)
    return _reduce(losses, reduction, target.shape)


def multi_margin_backward(
    op: OpOverload,
    grad: Batched,
    scores: Batched,
    target: Batched,
    p: int,
    margin: float,
    weight: Batched | None,
    reduction: int,
) -> Any:
    if not _fits_multi_margin(scores, target, weight):
        return NotImplemented
    grads = _grad_of_each_term(grad, reduction, _frames(scores)[0])
    if weight is not None:
        grads = grads * _class_weights(weight, target)
    rows = op(grads.flatten(), _rows(scores), target.front().flatten(), p, margin, None, NONE)
    return rows.view(scores.batch_size, *scores.shape)


def multilabel_margin(op: OpOverload, scores: Batched, target: Batched, reduction: int) -> Any:
    if (
        scores.rank > 2
        or scores.shape[:-1] != target.shape[:-1]
        or _frames(scores) != _frames(target)
    ):
        return NotImplemented
    frames, classes = _frames(scores)
    require_range(target, -1, classes, "multilabel_margin_loss: target")
    losses, is_target = op(_rows(scores), _rows(target), NONE)
    return (
        _reduce(losses.view(scores.batch_size, frames), reduction, scores.shape[:-1]),
        is_target.view(scores.batch_size, *target.shape),
    )


def multilabel_margin_backward(
    op: OpOverload,
    grad: Batched,
    scores: Batched,
    target: Batched,
    reduction: int,
    is_target: Batched,
) -> Tensor:
    grads = _grad_of_each_term(grad, reduction, _frames(scores)[0]).flatten()
    rows = op(grads, _rows(scores), _rows(target), NONE, _rows(is_target))
    return rows.view(scores.batch_size, *scores.shape)


RULES = {
    **composites(
        aten.multilabel_margin_loss.default,
        aten.kl_div.default,
        aten.margin_ranking_loss.default,
        aten.triplet_margin_loss.default,
    ),
    aten.soft_margin_loss.default: soft_margin,
    aten.soft_margin_loss_backward.default: soft_margin_backward,
    aten.multi_margin_loss.default: multi_margin,
    aten.multi_margin_loss_backward.default: multi_margin_backward,
    aten.multilabel_margin_loss_forward.default: multilabel_margin,
    aten.multilabel_margin_loss_backward.default: multilabel_margin_backward,
}
