"""A call of a batchrules::ctc_* op as plain tensors, for the backend `torch_ops`.

csrc/ops/ctc/ops.h defines the ops and csrc/kernels/ctc/kernel.h the occupancy. U counts the
utterances of all vmap levels, and a table has a column for each target position and then one for
the blank.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._ops.ctc.problem import MEAN, NONE, Problem
from batchrules._ops.sequence.checks import check_values


class Folded(Problem):
    """One call, with its vmap dims folded into N.

    With `check`, labels and lengths are checked, which waits for the device. Without it, bad ones
    give wrong values, but no index is out of bounds.
    """

    def __init__(self, op_args: Sequence[Any], check: bool) -> None:
        super().__init__(op_args)
        self.count = math.prod(self.vmap) * self.n
        self.longest = self.targets.shape[-1]  # S
        if check:
            lengths = check_values("ctc_loss", self.args)[1:]
            # Lengths go to the native kernel as lists.
            self.frame_list, self.length_list = (
                self._per_utterance(t).flatten().tolist() for t in lengths
            )
            self.longest = max(self.length_list, default=0)
        self.lengths = self._per_utterance(self.target_lengths).flatten()

    @functools.cached_property
    def columns(self) -> Tensor:
        """(U, S + 1): the class of each column of a table."""
        targets, blank, width = self.targets, self.blank, self.targets.shape[-1]
        lengths = self.lengths.view(*self.vmap, self.n)
        position = torch.arange(self.longest, device=targets.device)
        if targets.dim() == self.vmap_dims + 1:  # concatenated
            index = (lengths.cumsum(-1) - lengths)[..., None] + position
            rows = targets.expand(*self.vmap, width)[..., None, :].expand(*lengths.shape, width)
            labels = rows.gather(-1, index.clamp(0, width - 1))
        else:
            labels = targets.expand(*lengths.shape, width)[..., : self.longest]
        labels = (
            labels.long().clamp(0, self.classes - 1).where(position < lengths[..., None], blank)
        )
        return F.pad(labels, (0, 1), value=blank).flatten(0, -2)

    @functools.cached_property
    def frames_left(self) -> Tensor:
        """(U, T): how many frames follow each. It is negative in padded frames."""
        lengths = self._per_utterance(self.input_lengths).flatten()
        return lengths[:, None] - torch.arange(1, self.frames + 1, device=lengths.device)

    @functools.cached_property
    def valid(self) -> Tensor:
        """(U, T, 1): the frames that are not padding."""
        return self.frames_left[..., None] >= 0

    def _per_utterance(self, lengths: Tensor) -> Tensor:
        return (
            lengths.long()
            .reshape(*lengths.shape[: self.vmap_dims], self.n)
            .expand(*self.vmap, self.n)
        )

    def by_utterance(self, scores: Tensor) -> Tensor:
        """Views a tensor shaped as log_probs as (vmap..., N, T, C)."""
        scores = scores.transpose(-3, -2) if self.batched else scores.unsqueeze(-3)
        return scores.expand(*self.vmap, self.n, self.frames, self.classes)

    def table(self, scores: Tensor) -> Tensor:
        """The (U, T, S + 1) entries of scores that alignments can visit, zero in padded frames."""
        width = self.columns.shape[1]
        index = self.columns.view(*self.vmap, self.n, 1, width)
        table = self.by_utterance(scores).gather(
            -1, index.expand(*index.shape[:-2], self.frames, -1)
        )
        return table.reshape(self.count, self.frames, width).where(self.valid, 0)

    def scatter(self, table: Tensor) -> Tensor:
        """Adds a table's columns up by class: (U, T, C)."""
        zeros = table.new_zeros(self.count, self.frames, self.classes)
        return zeros.scatter_add_(2, self.columns[:, None].expand_as(table), table)

    def pack(self, table: Tensor, losses: Tensor) -> Tensor:
        """Builds the ops' occupancy tensor, whose last row holds the loss."""
        if self.slots == self.classes:
            rows = self.scatter(table)
        else:
            labels = F.pad(table[..., :-1], (0, self.slots - table.shape[2]))
            rows = torch.cat([labels, table[..., -1:]], 2)
        last = F.pad(losses[:, None, None], (0, self.slots - 1))
        return torch.cat([rows, last], 1).view(self.occupancy_shape)

    def losses(self, occupancy: Tensor) -> Tensor:
        return occupancy[..., -1, 0].expand(*self.vmap, self.n).flatten()

    def by_class(self, occupancy: Tensor) -> Tensor:
        rows = occupancy.expand(self.occupancy_shape)[..., :-1, :].flatten(0, -3)
        if self.slots == self.classes:
            return rows
        if self.longest + 1 < self.slots:
            rows = torch.cat([rows[..., : self.longest], rows[..., -1:]], 2)
        return self.scatter(rows)

    def derivative(self, occupancy: Tensor, minus: Tensor, factor: Tensor | None = None) -> Tensor:
        """(U, T, C): `-minus`, plus `exp(log_probs) * factor` if stock's gradient is wanted."""
        result = -minus
        if self.stock_gradient:
            softmax = self.log_probs.exp() if factor is None else self.log_probs.exp() * factor
            result += self.by_utterance(softmax).reshape(minus.shape)
        return result.where(self.losses(occupancy).isfinite()[:, None, None], math.nan)

    def dropped(self, losses: Tensor) -> Tensor:
        return (losses == math.inf) & self.zero_infinity

    def counted(self, occupancy: Tensor) -> Tensor:
        """(U, T, 1): the frames that have a derivative."""
        return self.valid & ~self.dropped(self.losses(occupancy))[:, None, None]

    def _divisors(self) -> Tensor | int:
        return self.lengths.clamp(min=1) * self.n if self.reduction == MEAN else 1

    def reduce(self, values: Tensor) -> Tensor:
        """Reduces (U,) to the shape of the loss."""
        values = (values / self._divisors()).view(*self.vmap, self.n)
        if self.reduction == MEAN and self.n == 0:
            return values.mean(-1)
        return values if self.batched and self.reduction == NONE else values.sum(-1)

    def weigh(self, grad: Tensor, occupancy: Tensor, rows: Tensor) -> Tensor:
        """Returns grad times the (U, T, C) rows, in the shape of log_probs."""
        grad = grad[..., None] if grad.dim() == self.vmap_dims else grad
        weights = grad.expand(*self.vmap, self.n).flatten() / self._divisors()
        rows = (rows * weights[:, None, None]).where(self.counted(occupancy), 0)
        rows = rows.view(*self.vmap, self.n, self.frames, self.classes)
        rows = rows.transpose(-3, -2) if self.batched else rows.squeeze(-3)
        return rows.sum_to_size(self.log_probs.shape).contiguous()
