"""The reserve of csrc/kernels/rnn/kernel.h, from a layer's outputs, for all steps at once.

Every tensor here has the steps in dim 0, in the order in which they were run.
"""

import torch
from torch import Tensor


def of_lstm(sums: Tensor, c0: Tensor, h_before: Tensor, projected: bool) -> Tensor:
    """`sums` are the gates before their activations, and `c0` has one step."""
    i, f, _, o = sums.sigmoid().chunk(4, -1)
    g = sums.chunk(4, -1)[2].tanh()
    c = _scan(torch.cat([torch.ones_like(c0), f]), torch.cat([c0, i * g]))
    unprojected = [o * c[1:].tanh()] if projected else []
    return torch.cat([i, f, g, o, c[:-1], h_before, *unprojected], -1)


def of_gru(input_side: Tensor, hidden_side: Tensor, h_before: Tensor) -> Tensor:
    r, z, _ = (input_side + hidden_side).sigmoid().chunk(3, -1)
    input_n, hidden_n = (side.chunk(3, -1)[2] for side in (input_side, hidden_side))
    return torch.cat([r, z, (input_n + r * hidden_n).tanh(), hidden_n, h_before], -1)


def _scan(kept: Tensor, added: Tensor) -> Tensor:
    """`c[t] = kept[t] * c[t - 1] + added[t]`, over spans that double. It overwrites both."""
    span = 1
    while span < len(added):
        added[span:] += kept[span:] * added[:-span]
        kept[span:] = kept[span:] * kept[:-span]
        span *= 2
    return added
