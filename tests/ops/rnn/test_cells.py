import itertools

import pytest
import torch
from rnn_checks import (
    EXACT,
    F64,
    check_gradients,
    check_linearize,
    loss_of,
    stock,
)
from torch import nn
from torch.autograd.functional import hessian
from torch.func import (
    jacfwd,
    jacrev,
    vmap,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_map

pytestmark = pytest.mark.usefixtures("no_fallback")


CELLS = {
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
    "tanh": nn.RNNCell,
    "relu": lambda i, h, **kw: nn.RNNCell(i, h, nonlinearity="relu", **kw),
}


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("bias", [True, False])
def test_cells_take_any_mix_of_batched_arguments(kind, bias):
    cell, x = CELLS[kind](2, 3, bias=bias, dtype=F64), torch.randn(4, 2, dtype=F64)
    args = dict(cell.named_parameters()), x, tree_map(torch.randn_like, cell(x))
    for in_dims in list(itertools.product([0, None], repeat=3))[:-1]:
        check_gradients(cell, args, in_dims)
    check_gradients(cell, (args[0], x[0]), (None, 0))
    f = lambda x: loss_of(cell)(args[0], x, args[2])
    assert_close(jacfwd(jacrev(f))(x), stock(hessian, f, x), **EXACT)


@pytest.mark.parametrize("kind", CELLS)
def test_linearize_gives_a_cells_derivative_on_every_call(kind):
    cell = CELLS[kind](2, 3)
    check_linearize(lambda x: cell(x, cell(x)), torch.randn(4, 2))


@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_refuses_a_state_that_would_only_broadcast(kind):
    cell = CELLS[kind](2, 3)
    state = cell(torch.randn(1, 2))
    with pytest.raises(RuntimeError, match=r"hx has shapes \[\(1, 3\)"):
        vmap(lambda x: cell(x, state))(torch.randn(2, 4, 2))


def test_a_gru_cells_result_can_be_viewed_though_the_states_batch_dim_is_not_first():
    cell, x, h = torch.nn.GRUCell(4, 3), torch.randn(2, 5, 4), torch.randn(2, 5, 3)
    step = lambda x, h: cell(x, h).view(-1)
    expected = torch.stack([step(x[:, i], h[:, i]) for i in range(5)])
    torch.testing.assert_close(torch.vmap(step, 1)(x, h), expected)
