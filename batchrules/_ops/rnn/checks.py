"""Checks on the arguments of layers and cells. The `rnn_layer` op checks its weights itself."""

from collections.abc import Sequence

from torch import Tensor

State = Sequence[Tensor]  # h, and c for an LSTM


def check_padded_input(cell: str, input: Tensor) -> None:
    if input.dim() != 3:
        raise RuntimeError(f"{cell}: input must have 3 dims, but has {input.dim()}")


def check_layer_states(cell: str, hx: State, count: int) -> None:
    """`count` is the number of layers times the number of directions."""
    if len(hx) != 1 + (cell == "lstm") or count < 1 or any(s.shape[:1] != (count,) for s in hx):
        shapes = [tuple(state.shape) for state in hx]
        raise RuntimeError(f"{cell}: hx has shapes {shapes}, but must hold {count} layers' states")


def check_param_count(cell: str, params: Sequence[Tensor], needed: int) -> None:
    if len(params) != needed:
        raise RuntimeError(f"{cell}: params has {len(params)} tensors, but needs {needed}")


def check_cell_state(input: Tensor, state: State, w_hh: Tensor) -> None:
    """Refuses a state that would only broadcast against the input."""
    expected = (*input.shape[:1], *w_hh.shape[1:])
    if input.dim() != 2 or any(s.shape != expected for s in state):
        shapes = [tuple(s.shape) for s in state]
        raise RuntimeError(
            f"hx has shapes {shapes}, but an input of shape {tuple(input.shape)} needs {expected}"
        )
