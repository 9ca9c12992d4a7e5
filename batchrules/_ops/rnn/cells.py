"""One step of each recurrent cell, in ordinary ops.

Stock's cells add in place, which vmap refuses when only the added operand is batched.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

State = Sequence[Tensor]  # h, and c for an LSTM


def _gate_terms(
    input: Tensor,
    state: State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the gates' terms from the input and from the hidden state."""
    expected = (*input.shape[:1], *w_hh.shape[1:])
    if input.dim() != 2 or any(s.shape != expected for s in state):  # it must not just broadcast
        shapes = [tuple(s.shape) for s in state]
        raise RuntimeError(
            f"hx has shapes {shapes}, but an input of shape {tuple(input.shape)} needs {expected}"
        )
    return F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh)


def lstm_cell(input: Tensor, hx: State, *weights: Any) -> tuple[Tensor, Tensor]:
    _, c = hx
    i, f, g, o = torch.add(*_gate_terms(input, hx, *weights)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru_cell(input: Tensor, h: Tensor, *weights: Any) -> Tensor:
    (r_i, z_i, n_i), (r_h, z_h, n_h) = (x.chunk(3, 1) for x in _gate_terms(input, [h], *weights))
    n = (n_i + (r_i + r_h).sigmoid() * n_h).tanh()
    return n + (h - n) * (z_i + z_h).sigmoid()  # the first operand decides the layout


def rnn_cell(activation: Any, input: Tensor, h: Tensor, *weights: Any) -> Tensor:
    return activation(torch.add(*_gate_terms(input, [h], *weights)))
