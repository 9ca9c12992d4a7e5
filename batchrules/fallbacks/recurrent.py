"""Recurrent layers and cells. The rules are in batchrules/_ops/rnn."""

from functools import partial

import torch

from batchrules._core.chains import also_linearized
from batchrules._core.plumbing import intercept
from batchrules._core.tables import aten
from batchrules._ops.rnn.cells import gru_cell, lstm_cell, rnn_cell
from batchrules._ops.rnn.layers import packed, padded

RULES = {
    aten.lstm.input: also_linearized(partial(padded, "lstm")),
    aten.gru.input: also_linearized(partial(padded, "gru")),
    aten.rnn_tanh.input: also_linearized(partial(padded, "rnn_tanh")),
    aten.rnn_relu.input: also_linearized(partial(padded, "rnn_relu")),
    aten.lstm.data: intercept(partial(packed, "lstm")),
    aten.gru.data: intercept(partial(packed, "gru")),
    aten.rnn_tanh.data: intercept(partial(packed, "rnn_tanh")),
    aten.rnn_relu.data: intercept(partial(packed, "rnn_relu")),
    aten.lstm_cell.default: also_linearized(lstm_cell),
    aten.gru_cell.default: also_linearized(gru_cell),
    aten.rnn_tanh_cell.default: also_linearized(partial(rnn_cell, torch.tanh)),
    aten.rnn_relu_cell.default: also_linearized(partial(rnn_cell, torch.relu)),
}
