"""The backend of layers: one `batchrules::rnn_layer` op runs all the steps of one direction."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._ops.rnn.checks import State


class Direction(NamedTuple):
    """One direction of one layer, as `rnn_layer` takes it."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None
    cell: str
    reverse: bool

    def run(self, input: Tensor, state: State) -> tuple[Tensor, State]:
        c0 = state[1] if self.cell == "lstm" else None
        output, c, _ = torch.ops.batchrules.rnn_layer.default(input, state[0], c0, *self)
        return output, (output[0 if self.reverse else -1], c)[: len(state)]

    def run_packed(
        self, data: Tensor, state: State, runs: list[tuple[int, int]]
    ) -> tuple[Tensor, State]:
        """Runs each stretch of steps that have one batch size, on the sequences not yet ended."""
        order = slice(None, None, -1 if self.reverse else 1)
        pieces = data.split([steps * batch for steps, batch in runs])
        outputs = []
        for piece, (steps, batch) in zip(pieces[order], runs[order], strict=True):
            output, moved = self.run(piece.unflatten(0, (steps, batch)), [s[:batch] for s in state])
            state = [torch.cat([new, old[batch:]]) for new, old in zip(moved, state, strict=True)]
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs[order]), state
