"""Ops with a rule of ours that OpInfo lacks. Each has its samples, from `make(*shape)`."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence


def _cell(gates, states=1):
    def samples(make):
        state = make(2, 3) if states == 1 else (make(2, 3), make(2, 3))
        weights = make(3 * gates, 4), make(3 * gates, 3)
        yield make(2, 4), state, *weights
        yield make(2, 4), state, *weights, make(3 * gates), make(3 * gates)

    return samples


def _layer(gates, states=1):
    def samples(make):
        for sides, batch_first in ((1, False), (2, True)):
            shapes = [(3 * gates, 4), (3 * gates, 3), (3 * gates,), (3 * gates,)] * sides
            state = make(sides, 2, 3) if states == 1 else [make(sides, 2, 3), make(sides, 2, 3)]
            x = make(2, 5, 4) if batch_first else make(5, 2, 4)
            weights = [make(*shape) for shape in shapes]
            yield x, state, weights, True, 1, 0.0, False, sides == 2, batch_first

    return samples


MORE_OPS = {
    "affine_grid": (
        F.affine_grid,
        lambda make: [(make(2, 2, 3), [2, 1, 3, 4], True), (make(2, 3, 4), [2, 1, 2, 3, 2], False)],
    ),
    "conv_tbc": (torch.conv_tbc, lambda make: [(make(5, 2, 3), make(2, 3, 4), make(4), 1)]),
    "fill_diagonal_": (
        torch.Tensor.fill_diagonal_,
        lambda make: [(make(3, 4), 2.0), (make(3, 3, 3), 2.0)],
    ),
    "gru": (torch.gru, _layer(3)),
    "gru_cell": (torch.gru_cell, _cell(3)),
    "lstm": (torch.lstm, _layer(4, states=2)),
    "lstm_cell": (torch.lstm_cell, _cell(4, states=2)),
    "pad_sequence": (
        pad_sequence,
        lambda make: [([make(2, 3), make(4, 3)], first, 1.0) for first in (False, True)],
    ),
    "rnn_tanh": (torch.rnn_tanh, _layer(1)),
    "rnn_tanh_cell": (torch.rnn_tanh_cell, _cell(1)),
    "weight_norm": (
        torch._weight_norm,
        lambda make: [(make(3, 4), make(3, 1), 0), (make(3, 4, 2), make(1, 1, 2), 2)],
    ),
}
