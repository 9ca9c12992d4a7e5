"""Recurrent layers and cells. A module becomes one `rnn_layer` op for each layer and direction."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _functorch

from batchrules._core.chains import also_linearized
from batchrules._core.plumbing import intercept
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks.packed_sequences import runs_of, shared_integers

State = Sequence[Tensor]  # h, and c for an LSTM


class _Direction(NamedTuple):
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
        """Each run of steps with one batch size is a dense layer over the first sequences."""
        order = slice(None, None, -1 if self.reverse else 1)
        pieces = data.split([steps * batch for steps, batch in runs])
        outputs = []
        for piece, (steps, batch) in zip(pieces[order], runs[order], strict=True):
            output, moved = self.run(piece.unflatten(0, (steps, batch)), [s[:batch] for s in state])
            state = [torch.cat([new, old[batch:]]) for new, old in zip(moved, state, strict=True)]
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs[order]), state


def _layers(
    cell: str,
    input: Tensor,
    runs: list[tuple[int, int]] | None,
    hx: Tensor | State,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    hx = [hx] if isinstance(hx, Tensor) else hx
    directions = 1 + bidirectional
    count = num_layers * directions
    if len(hx) != 1 + (cell == "lstm") or count < 1 or any(s.shape[:1] != (count,) for s in hx):
        shapes = [tuple(state.shape) for state in hx]
        raise RuntimeError(f"{cell}: hx has shapes {shapes}, but must hold {count} layers' states")
    projected = hx[0].shape[-1] != hx[-1].shape[-1]
    each = 2 + 2 * has_biases + projected
    if len(params) != count * each:
        raise RuntimeError(f"{cell}: params has {len(params)} tensors, but needs {count * each}")

    dtypes = None
    device = input.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if autocast and input.is_floating_point() and input.dtype != torch.float64:
        low = torch.get_autocast_dtype(device)
        dtypes = _autocast_dtypes(
            cell, hx, low, projected, ragged=runs is not None and len(runs) > 1
        )
        input, hx, params = input.to(low), [s.to(low) for s in hx], [p.to(low) for p in params]

    initial = list(zip(*(state.unbind() for state in hx), strict=True))
    final = []
    for layer in range(num_layers):
        if layer and train and dropout:
            input = torch.dropout(input, dropout, train)
        input = input.contiguous()  # once, not in each direction and again in backward
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = params[index * each : (index + 1) * each]
            b_ih, b_hh = rest[:2] if has_biases else (None, None)
            w_hr = rest[-1] if projected else None
            direction = _Direction(w_ih, w_hh, b_ih, b_hh, w_hr, cell, index % directions == 1)
            if runs is None:
                output, state = direction.run(input, initial[index])
            else:
                output, state = direction.run_packed(input, initial[index], runs)
            outputs.append(output)
            final.append(state)
        # Not cat, whose stock rule freezes a symbolic batch size.
        input = torch.stack(outputs, -2).flatten(-2) if bidirectional else output
    results = (input, *map(torch.stack, zip(*final, strict=True)))
    return tuple(map(Tensor.to, results, dtypes)) if dtypes else results


def _autocast_dtypes(
    cell: str, hx: State, low: torch.dtype, projected: bool, ragged: bool
) -> list[torch.dtype]:
    """The results' dtypes in stock: a vendor's kernel gives `low`, and plain cells promote."""
    mkldnn = torch.backends.mkldnn
    onednn = (
        cell == "lstm" and not (projected or ragged) and mkldnn.is_available() and mkldnn.enabled
    )
    if onednn or not hx[0].is_cpu or cell.startswith("rnn"):
        return [low] * 3
    carried = torch.promote_types(hx[-1].dtype, low)
    return [low if projected else carried] * 2 + [carried]


def _only_functionalized() -> bool:
    """Then stock works, and a traced graph is of more use without our op."""
    kinds = {interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()}
    return kinds == {_functorch.TransformType.Functionalize}


def _padded(cell: str, input: Tensor, *args: Any) -> Any:
    if _only_functionalized():
        return NotImplemented
    *rest, batch_first = args
    if input.dim() != 3:
        raise RuntimeError(f"{cell}: input must have 3 dims, but has {input.dim()}")
    output, *final = _layers(cell, input.transpose(0, 1) if batch_first else input, None, *rest)
    return output.transpose(0, 1) if batch_first else output, *final


def _packed(cell: str, data: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    return _layers(cell, data, runs_of(shared_integers(batch_sizes, "batch_sizes")), *args)


# Stock's cells add in place, which fails where only the other operand is batched.


def _sides(
    input: Tensor,
    state: State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gates' terms from the input and from the hidden state, which must not broadcast."""
    expected = (*input.shape[:1], *w_hh.shape[1:])
    if input.dim() != 2 or any(s.shape != expected for s in state):
        shapes = [tuple(s.shape) for s in state]
        raise RuntimeError(
            f"hx has shapes {shapes}, but an input of shape {tuple(input.shape)} needs {expected}"
        )
    return F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh)


def _lstm_cell(input: Tensor, hx: State, *weights: Any) -> tuple[Tensor, Tensor]:
    _, c = hx
    i, f, g, o = torch.add(*_sides(input, hx, *weights)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(input: Tensor, h: Tensor, *weights: Any) -> Tensor:
    (r_i, z_i, n_i), (r_h, z_h, n_h) = (side.chunk(3, 1) for side in _sides(input, [h], *weights))
    n = (n_i + (r_i + r_h).sigmoid() * n_h).tanh()
    return (h - n) * (z_i + z_h).sigmoid() + n


def _rnn_cell(activation: Any, input: Tensor, h: Tensor, *weights: Any) -> Tensor:
    return activation(torch.add(*_sides(input, [h], *weights)))


RULES = {
    aten.lstm.input: also_linearized(partial(_padded, "lstm")),
    aten.gru.input: also_linearized(partial(_padded, "gru")),
    aten.rnn_tanh.input: also_linearized(partial(_padded, "rnn_tanh")),
    aten.rnn_relu.input: also_linearized(partial(_padded, "rnn_relu")),
    aten.lstm.data: intercept(partial(_packed, "lstm")),
    aten.gru.data: intercept(partial(_packed, "gru")),
    aten.rnn_tanh.data: intercept(partial(_packed, "rnn_tanh")),
    aten.rnn_relu.data: intercept(partial(_packed, "rnn_relu")),
    aten.lstm_cell.default: also_linearized(_lstm_cell),
    aten.gru_cell.default: also_linearized(_gru_cell),
    aten.rnn_tanh_cell.default: also_linearized(partial(_rnn_cell, torch.tanh)),
    aten.rnn_relu_cell.default: also_linearized(partial(_rnn_cell, torch.relu)),
}
