"""The two recurrent ops on their own. The modules built on them are in test_layers.py."""

import pytest
import torch
from torch._C import DispatchKey
from torch.testing import assert_close

import batchrules  # noqa: F401

layer, backward = torch.ops.batchrules.rnn_layer, torch.ops.batchrules.rnn_layer_backward
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
each_cell = pytest.mark.parametrize(
    ("cell", "projection"), [("lstm", 0), ("lstm", 2), ("gru", 0), ("rnn_tanh", 0), ("rnn_relu", 0)]
)


def forward_arguments(cell, projection, groups=(2,), examples=(3,), hidden=3, steps=2):
    rand = lambda *shape: torch.randn(*groups, *shape, dtype=torch.float64) / hidden**0.5
    gates, output = GATES[cell] * hidden, projection or hidden
    return [
        rand(*examples, steps, 2, 1),
        rand(*examples, 2, output),
        rand(*examples, 2, hidden) if cell == "lstm" else None,
        *(rand(gates, 1), rand(gates, output), rand(gates), rand(gates)),
        rand(output, hidden) if projection else None,
        cell,
        True,
    ]


def backward_arguments(args, split_dims=1):
    output, c, reserve = layer(*args)
    return [*args, torch.randn_like(output), torch.randn_like(c), reserve, split_dims, [True] * 8]


@pytest.mark.vector_kernel
@each_cell
@pytest.mark.parametrize("split_dims", [0, 1, 2])
def test_the_kernel_for_other_devices_agrees_with_the_cpus(cell, projection, split_dims):
    args = forward_arguments(cell, projection, examples=(3, 5), hidden=37, steps=4)
    for op, op_args in [(layer, args), (backward, backward_arguments(args, split_dims))]:
        plain = op.default._op_dk(DispatchKey.CompositeExplicitAutograd, *op_args)
        assert_close(op(*op_args), plain, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(("cell", "projection"), [("lstm", 2), ("gru", 0)])
def test_the_ops_pass_opcheck(cell, projection):
    args = forward_arguments(cell, projection)
    backward_args = backward_arguments(args)
    for arg in args[:8]:
        if arg is not None:
            arg.requires_grad_()
    torch.library.opcheck(layer.default, args)
    torch.library.opcheck(backward.default, backward_args)


@pytest.mark.slow
def test_inductor_runs_the_op_with_dynamic_shapes_and_unused_results():
    args, f = forward_arguments("gru", 0), lambda *args: layer(*args)[0]
    assert_close(torch.compile(f, fullgraph=True, dynamic=True)(*args), f(*args), rtol=0, atol=0)


def test_the_out_variants_fill_their_arguments():
    args = forward_arguments("lstm", 2)
    for op, op_args in [(layer, args), (backward, backward_arguments(args))]:
        names = [a.name for a in op.out._schema.arguments if a.is_out]
        outs = {name: torch.empty(0, dtype=torch.float64) for name in names}
        op.out(*op_args, **outs)
        assert_close(tuple(outs.values()), op(*op_args), rtol=0, atol=0)


@pytest.mark.vector_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_are_accurate_from_tiny_to_infinite_arguments(dtype):
    x = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 100, 5001)]).to(dtype)
    x = torch.cat([x, -x, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    state, ones = x.new_zeros(len(x), 1), x.new_ones(4, 1)
    reserve = layer(x[None, :, None], state, state, ones, 0 * ones, None, None, None, "lstm", False)
    sigmoid, _, tanh = reserve[2][0, :, :3].double().T
    info = torch.finfo(dtype)
    tolerance = {"rtol": 3 * info.eps, "atol": info.tiny, "equal_nan": True}
    assert_close(sigmoid, x.double().sigmoid(), **tolerance)
    assert_close(tanh, x.double().tanh(), **tolerance)
    assert sigmoid[-3:-1].tolist() == [1, 0]


@pytest.mark.parametrize("position", [*range(8), 10, 11, 12])
@pytest.mark.parametrize(
    "spoil", [lambda t: t[..., 1:], lambda t: t[1:], lambda t: t[0], torch.Tensor.float]
)
def test_a_tensor_that_does_not_fit_the_others_is_refused(position, spoil):
    args = backward_arguments(forward_arguments("lstm", 2))
    args[position] = spoil(args[position])
    with pytest.raises(RuntimeError, match="rnn_layer: "):
        backward(*args)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, None, "h0"),
        (2, None, "an LSTM needs c0"),
        (8, "gru", "other cells take neither"),
        (8, "LSTM", "cell is 'LSTM'"),
        (13, 2, "split_dims is 2"),
        (14, [True], "output_mask"),
    ],
)
def test_other_bad_arguments_are_named(position, value, message):
    args = backward_arguments(forward_arguments("lstm", 0))
    args[position] = value
    with pytest.raises(RuntimeError, match=message):
        backward(*args)
