"""The CTC backend for any device: one call of torch's native kernel, with torch ops around it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._ops.ctc.folded import Folded
from batchrules._ops.ctc.tangent import occupancy_tangent


def _align(call: Folded, want_occupancy: bool) -> tuple[Tensor, Tensor]:
    """The occupancy table and the losses. Without `want_occupancy`, only the losses are valid."""
    table = call.table(call.log_probs)
    if table.numel() == 0:
        return table, table.new_zeros(call.count).masked_fill(call.lengths > 0, math.inf)
    # The native gradient is exp(scores) - occupancy, so scores above 0 would swamp the occupancy.
    # And a frame far below 0 would swamp the other frames in the native kernel's sums of logs.
    shift = table.amax(2, keepdim=True).nan_to_num(0, neginf=0)
    scores = (table - shift).transpose(0, 1)

    # The native kernel sees the table's columns as classes. Each target position is labelled with
    # the first column that holds its class. So a label equal to the blank, which the native
    # backward gets wrong, has a column apart from the blank's.
    classes = call.columns[:, :-1]
    blank = classes.shape[1]
    position = torch.arange(blank, device=table.device).expand_as(classes)
    first = classes.new_zeros(call.count, call.classes)
    labels = first.scatter_reduce(1, classes, position, "amin", include_self=False).gather(
        1, classes
    )
    arguments = scores, labels, call.frame_list, call.length_list
    losses, log_alpha = torch.ops.aten._ctc_loss.default(*arguments, blank)
    if want_occupancy:
        ones = torch.ones_like(losses)
        gradient = torch.ops.aten._ctc_loss_backward(ones, *arguments, losses, log_alpha, blank)
        used = F.pad((labels == position) & (position < call.lengths[:, None]), (0, 1), value=True)
        visited = used[:, None] & call.valid & (table != -math.inf)
        table = (scores.exp() - gradient).transpose(0, 1).where(visited, 0)
    return table, losses - shift.sum((1, 2))


def _reduce_losses(call: Folded, losses: Tensor) -> Tensor:
    return call.reduce(losses.masked_fill(call.dropped(losses), 0))


def _loss(call: Folded) -> Tensor:
    return _reduce_losses(call, _align(call, want_occupancy=False)[1])


def _occupancy(call: Folded) -> Tensor:
    return call.pack(*_align(call, want_occupancy=True))


def _forward(call: Folded, occupancy: Tensor) -> Tensor:
    return _reduce_losses(call, call.losses(occupancy))


def _backward(call: Folded, grad: Tensor, occupancy: Tensor) -> Tensor:
    return call.weigh(grad, occupancy, call.derivative(occupancy, call.by_class(occupancy)))


def _jvp(call: Folded, direction: Tensor, occupancy: Tensor) -> Tensor:
    gradient = call.derivative(occupancy, call.by_class(occupancy))
    terms = gradient * call.by_utterance(direction).reshape(gradient.shape)
    return call.reduce(terms.where(call.counted(occupancy) & (gradient != 0), 0).sum((1, 2)))


def _hvp(call: Folded, grad: Tensor, direction: Tensor, occupancy: Tensor) -> Tensor:
    tables = call.table(call.log_probs), call.table(direction)
    tangent = occupancy_tangent(*tables, call.columns, call.lengths, call.valid)
    return call.weigh(grad, occupancy, call.derivative(occupancy, call.scatter(tangent), direction))


def _on_folded(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda call, *operands: kernel(Folded(call), *operands)


KERNELS = {
    "ctc_loss": _on_folded(_loss),
    "ctc_loss_occupancy": _on_folded(_occupancy),
    "ctc_loss_forward": _on_folded(_forward),
    "ctc_loss_backward": _on_folded(_backward),
    "ctc_loss_jvp": _on_folded(_jvp),
    "ctc_loss_hvp": _on_folded(_hvp),
}
