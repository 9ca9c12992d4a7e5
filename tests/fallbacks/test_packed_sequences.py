import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import batchrules

pytestmark = pytest.mark.usefixtures("no_fallback")
F64 = torch.float64


def loop(f, xs):
    with batchrules.disabled():
        return tree_map(lambda *ts: torch.stack(ts), *map(f, xs))


def packed_loss(module, lengths):
    def loss(params, x, state=None):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        output, state = functional_call(module, params, (packed, state))
        results = tree_leaves((pad_packed_sequence(output)[0], state))
        return sum((y.flatten() + torch.arange(y.numel())).sin().sum() for y in results)

    return loss


@pytest.mark.parametrize("lengths", [[5], [3], [2, 2], [2, 5, 1, 5, 4]], ids=str)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("total_length", [None, 7])
@pytest.mark.parametrize("features", [(), (2, 3)], ids=str)
def test_packing_and_padding_match_the_loop(lengths, batch_first, total_length, features):
    def f(x):
        packed = pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        return packed[:2], pad_packed_sequence(packed, batch_first, -1.0, total_length)

    shape = (len(lengths), 5) if batch_first else (5, len(lengths))
    xs = torch.randint(99, (3, *shape, *features))
    assert_close(vmap(f)(xs), loop(f, xs))


@pytest.mark.parametrize(
    ("layer", "options"),
    [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bias": False}), (nn.RNN, {})],
)
@pytest.mark.parametrize("lengths", [[3], [2, 5, 1, 5, 4]], ids=str)
def test_packed_layers_give_the_loops_gradients(layer, options, lengths):
    module = layer(2, 3, num_layers=2, bidirectional=True, dtype=F64, **options)
    params, loss = dict(module.named_parameters()), packed_loss(module, lengths)
    xs = torch.randn(3, 5, len(lengths), 2, dtype=F64)
    state = tree_map(torch.randn_like, module(xs[0])[1])
    got = vmap(grad(loss), (None, 0, None))(params, xs, state)
    expected = loop(lambda x: torch.autograd.grad(loss(params, x, state), params.values()), xs)
    assert_close(tuple(got.values()), expected)


def test_packed_layers_have_second_derivatives():
    module, x = nn.GRU(1, 2, bidirectional=True, dtype=F64), torch.randn(3, 2, 1, dtype=F64)
    f = lambda x: packed_loss(module, [2, 3])({}, x)
    with batchrules.disabled():
        expected = hessian(f, x)
    assert_close(jacfwd(jacrev(f))(x), expected)
    assert_close(jacrev(jacfwd(f))(x), expected)


def test_a_sequence_packed_outside_may_enter_and_one_packed_inside_may_leave():
    module = nn.GRU(2, 3)
    sequences = [torch.randn(4, 2), torch.randn(2, 2)]
    packed, states = pack_sequence(sequences), torch.randn(3, 1, 2, 3)
    f = lambda h: module(packed, h)[0].data
    assert_close(vmap(f)(states), loop(f, states))
    f = lambda x: (x.sum(), pack_sequence([x, sequences[1]])[:2])
    assert_close(grad(f, has_aux=True)(sequences[0])[1], packed[:2])


def test_mapped_lengths_work_where_they_agree():
    xs, lengths = torch.randn(3, 4, 2, 2), torch.tensor([[3, 1]] * 3)
    f = lambda x, n: pack_padded_sequence(x, n).data
    assert_close(vmap(f, (0, 1))(xs, lengths.T), loop(lambda x: f(x, lengths[0]), xs))


def test_lengths_that_differ_between_examples_are_refused_with_advice():
    xs, lengths = torch.randn(3, 4, 1, 2), torch.tensor([[3], [3], [2]])
    with pytest.raises(RuntimeError, match=r"'lengths'.*\[2\] in example 2.*batchrules\.vmap"):
        vmap(grad(lambda x, n: pack_padded_sequence(x, n).data.sum()))(xs, lengths)


@pytest.mark.parametrize("lengths", [[5, 1], [2, 0], [1, 2], [2], [[2, 1]]], ids=str)
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(RuntimeError, match="'lengths' must be"):
        vmap(lambda x: pack_padded_sequence(x, lengths).data)(torch.randn(3, 4, 2, 2))


def test_an_eager_packed_forward_takes_a_batched_backward():
    module, x = nn.LSTM(2, 3, bidirectional=True), torch.randn(4, 3, 2, requires_grad=True)
    y = pad_packed_sequence(module(pack_padded_sequence(x, [4, 2, 2]))[0])[0]
    pull = lambda v: torch.autograd.grad(y, x, v, retain_graph=True)
    vs = torch.randn(2, *y.shape)
    assert_close(vmap(pull)(vs), loop(pull, vs))


def test_returned_lengths_may_be_changed_in_place():
    def f(x):
        padded, lengths = pad_packed_sequence(pack_padded_sequence(x, [3, 1]))
        lengths += 1
        return (padded * lengths).sum()

    assert grad(f)(torch.randn(3, 2)).tolist() == [[4, 2], [4, 0], [4, 0]]


@pytest.mark.parametrize("lengths", [[3, 3], [3, 1]], ids=str)
def test_autocast_gives_the_dtypes_of_stock(lengths):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("stock's LSTM cannot run in bfloat16 on this CPU")
    module, xs = nn.LSTM(2, 3), torch.randn(2, 3, 2, 2)
    f = lambda x: module(pack_padded_sequence(x, lengths))[0].data
    with torch.autocast("cpu"):
        assert_close(vmap(f)(xs), loop(f, xs), rtol=0.02, atol=0.02)
