"""The CTC backend for any device: one call of torch's native kernel, with torch ops around it.

Only that kernel's forward pass is used, as CUDA's backward pass refuses deterministic mode. The
backward recursion is the forward one on the reversed utterance, so the two run side by side.
"""

import math
from typing import Any

import torch
from torch import Tensor

from batchrules._ops.ctc import problem
from batchrules._ops.ctc.folded import Folded
from batchrules._ops.ctc.tangent import occupancy_tangent
from batchrules._ops.sequence.checks import check_shapes


def _align(call: Folded, want_occupancy: bool) -> tuple[Tensor, Tensor]:
    """The occupancy table and the losses. Without `want_occupancy`, only the losses are valid."""
    table = call.table(call.log_probs)
    if table.numel() == 0:
        return table, table.new_zeros(call.count).masked_fill(call.lengths > 0, math.inf)
    # A frame far from 0 would swamp the other frames in the native kernel's sums of logs.
    shift = table.amax(2, keepdim=True).nan_to_num(0, neginf=0)
    scores = table - shift

    # The native kernel sees the table's columns as classes, so a label equal to the blank has a
    # column apart from the blank's. A repeated label is named by the column at which it began.
    classes = call.columns[:, :-1]
    position = torch.arange(call.longest, device=table.device)
    labels = (position * (classes != classes.roll(1, 1))).cummax(1).values
    if want_occupancy:
        table, losses = _occupancy_table(call, scores, labels, position)
    else:
        losses, _ = _native(scores, labels, call.frame_list, call.length_list)
    return table, losses - shift.sum((1, 2))


def _native(
    scores: Tensor, labels: Tensor, frames: list[int], lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """The losses, and log alpha as (U, T, 2S + 1), which holds anything past the lengths."""
    blank = labels.shape[1]
    return torch.ops.aten._ctc_loss.default(scores.transpose(0, 1), labels, frames, lengths, blank)


def _occupancy_table(
    call: Folded, scores: Tensor, labels: Tensor, position: Tensor
) -> tuple[Tensor, Tensor]:
    """The table, and the losses of these scores."""
    lengths, mirrored_frame = call.lengths[:, None], call.frames_left.clamp(min=0)[..., None]
    losses, log_alpha = _native(
        torch.cat([scores, scores.gather(1, mirrored_frame.expand_as(scores))]),
        torch.cat([labels, labels.gather(1, (lengths - 1 - position).clamp(min=0))]),
        call.frame_list * 2,
        call.length_list * 2,
    )
    log_alpha, mirrored = log_alpha.chunk(2)
    states_left = (2 * lengths - torch.arange(log_alpha.shape[2], device=scores.device))[:, None]
    utterance = torch.arange(call.count, device=scores.device)[:, None, None]
    logs = mirrored[utterance, mirrored_frame, states_left.clamp(min=0)]
    # Both recursions have counted the frame's own score. Even states are blanks.
    logs[..., 0::2].sub_(scores[..., -1:])
    logs[..., 1::2].sub_(scores[..., :-1])
    logs.add_(log_alpha).masked_fill_(logs.isnan() | (states_left < 0), -math.inf)
    shares = logs.softmax(2)
    table = torch.cat([shares[..., 1::2], shares[..., 0::2].sum(2, keepdim=True)], 2)
    return table.nan_to_num_(0).where(call.valid, 0), losses[: call.count]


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


def _run(op: str, kernel: problem.Kernel, *args: Any) -> Tensor:
    check_shapes("ctc_loss", op, args)
    # An op that runs no recursion relies on the checks of the op that made its occupancy.
    call = Folded(args, check=kernel in (_loss, _occupancy, _hvp))
    return kernel(call, *call.operands)


KERNELS = problem.kernels(_run, _loss, _occupancy, _forward, _backward, _jvp, _hvp)
