"""The batchrules::ctc_* ops on devices other than the CPU: one call of torch's native kernel."""

import functools
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._ops.ctc.folded import Folded
from batchrules._ops.ctc.tangent import occupancy_tangent


def _align(call: Folded, want_occupancy: bool) -> tuple[Tensor, Tensor]:
    """A table of occupancy, which means nothing unless it is wanted, and the losses."""
    table = call.table(call.log_probs)
    if table.numel() == 0:
        return table, table.new_zeros(call.count).masked_fill(call.lengths > 0, math.inf)
    # The native gradient is exp(scores) - occupancy, so scores above 0 would swamp the occupancy.
    # And a frame far below 0 would swamp the other frames in the native kernel's sums of logs.
    shift = table.amax(2, keepdim=True).nan_to_num(0, neginf=0)
    scores = (table - shift).transpose(0, 1)

    # As its label, each position takes the first column that holds its class. A label equal to the
    # blank, which the native backward mishandles, so gets a column of its own.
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


def _kernel(name: str, compute: Callable[..., Any], *args: Any) -> Any:
    for arg in args:
        if isinstance(arg, Tensor) and arg.layout != torch.strided:
            raise NotImplementedError(f"ctc_loss: tensors must be dense, but one is {arg.layout}")
    # The meta kernel checks shapes and dtypes.
    getattr(torch.ops.batchrules, name)(
        *(a.to("meta") if isinstance(a, Tensor) else a for a in args)
    )
    operands, problem = args[:-9], args[-9:]
    return compute(Folded(*problem, operands=operands), *operands)


def register(key: str) -> torch.library.Library:
    """Use this route for a dispatch key, for as long as the returned library lives."""
    library = torch.library.Library("batchrules", "IMPL", key)
    with warnings.catch_warnings(action="ignore"):  # of overriding the CPU kernels
        for name, compute in _KERNELS.items():
            library.impl(name, functools.partial(_kernel, name, compute))
    return library


_KERNELS: dict[str, Callable[..., Any]] = {
    "ctc_loss": _loss,
    "ctc_loss_occupancy": _occupancy,
    "ctc_loss_forward": _forward,
    "ctc_loss_backward": _backward,
    "ctc_loss_jvp": _jvp,
    "ctc_loss_hvp": _hvp,
}
_libraries = [register("CompositeExplicitAutograd")]
if os.environ.get("BATCHRULES_CTC_NATIVE") == "1":
    _libraries.append(register("CPU"))
