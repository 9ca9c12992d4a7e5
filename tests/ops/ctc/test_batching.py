"""vmap over CTC equals a loop over stock."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import RAGGED, close, ragged_batch, randn, stock
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.func import grad_and_value, jacrev, vmap

import batchrules

pytestmark = pytest.mark.usefixtures("either_route")
MIXES = [mix for mix in itertools.product([0, None], repeat=4) if 0 in mix]


def calls(count, utterances=3, frames=9, width=3, classes=5, blank=0):
    """The four arguments of `count` calls, stacked. Some mixes of them cannot be aligned."""
    rows = [ragged_batch(utterances, frames, width, classes, blank) for _ in range(count)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def loop(arguments, in_dims, **options):
    count = next(a.shape[d] for a, d in zip(arguments, in_dims, strict=True) if d is not None)
    pick = lambda i: (
        a if d is None else a.select(d, i) for a, d in zip(arguments, in_dims, strict=True)
    )
    rows = [stock(*pick(i), **options) for i in range(count)]
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


def loss_and_gradient(**options):
    def total(*arguments):
        loss = F.ctc_loss(*arguments, **{"reduction": "none", **options})
        return loss.sum(), loss

    def run(*arguments):
        gradient, (_, loss) = grad_and_value(total, has_aux=True)(*arguments)
        return loss, gradient

    return run


@pytest.mark.parametrize("in_dims", MIXES, ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_any_mix_of_batched_arguments(in_dims, reduction):
    arguments = [a if d == 0 else a[0] for a, d in zip(calls(4), in_dims, strict=True)]
    expected = loop(arguments, in_dims, reduction=reduction)
    close(vmap(loss_and_gradient(reduction=reduction), in_dims)(*arguments), expected)

    log_probs = arguments[0].requires_grad_()
    losses = vmap(F.ctc_loss, in_dims)(*arguments, reduction=reduction)
    losses.sum().backward()
    close((losses, log_probs.grad), (expected[0], expected[1].sum_to_size(log_probs.shape)))


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors]
)
@given(
    data=st.data(),
    count=st.integers(1, 6),
    utterances=st.integers(1, 5),
    frames=st.integers(1, 30),
    width=st.integers(0, 9),
    classes=st.integers(2, 12),
    zero_infinity=st.booleans(),
    reduction=st.sampled_from(["none", "mean", "sum"]),
)
def test_any_shapes_and_batch_dims(
    data, count, utterances, frames, width, classes, zero_infinity, reduction
):
    blank = data.draw(st.integers(0, classes - 1))
    stacked = calls(count, utterances, frames, width, classes, blank)
    dims = st.tuples(*(st.none() | st.integers(0, a.dim() - 1) for a in stacked))
    in_dims = data.draw(dims.filter(lambda dims: dims != (None,) * 4))
    arguments = [
        a[0] if d is None else a.movedim(0, d).contiguous()
        for a, d in zip(stacked, in_dims, strict=True)
    ]
    options = {"blank": blank, "zero_infinity": zero_infinity, "reduction": reduction}
    close(
        vmap(loss_and_gradient(**options), in_dims)(*arguments), loop(arguments, in_dims, **options)
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_one_utterance_for_each_example_with_0d_lengths(reduction):
    log_probs, *rest = ragged_batch(20, 14, 5, 6)
    got = vmap(loss_and_gradient(reduction=reduction), (1, 0, 0, 0))(log_probs, *rest)
    arguments = log_probs, rest[0][:, None], *rest[1:]
    close(got, loop(arguments, (1, 0, 0, 0), reduction=reduction))


def test_lengths_may_be_lists_and_the_loss_a_module():
    log_probs = randn(6, 5, 4, 3).log_softmax(-1)
    rest = RAGGED[0], RAGGED[1].tolist(), tuple(RAGGED[2].tolist())
    got = vmap(grad_and_value(lambda x: torch.nn.CTCLoss()(x, *rest)))(log_probs)
    close(got[::-1], loop((log_probs, *rest), (0, None, None, None), reduction="mean"))


def test_concatenated_targets_may_split_differently_in_each_example():
    arguments = (
        randn(3, 7, 2, 4).log_softmax(-1),
        torch.randint(1, 4, (3, 3)),
        torch.tensor([[7, 6], [5, 7], [7, 7]]),
        torch.tensor([[1, 2], [3, 0], [0, 3]]),
    )
    close(vmap(loss_and_gradient())(*arguments), loop(arguments, (0,) * 4))


def test_nested_vmaps_score_every_target_against_every_input():
    log_probs, targets, input_lengths, target_lengths = calls(3)
    inner = vmap(loss_and_gradient(), (None, 0, None, 0))
    got = vmap(inner, (0, None, 0, None))(log_probs, targets, input_lengths, target_lengths)
    for i in range(3):
        expected = loop(
            (log_probs[i], targets, input_lengths[i], target_lengths), (None, 0, None, 0)
        )
        close((got[0][i], got[1][i]), expected)


@pytest.mark.parametrize("in_dims", MIXES, ids=str)
def test_an_empty_batch_gives_empty_results(in_dims):
    arguments = [a[:0] if d == 0 else a[0] for a, d in zip(calls(1), in_dims, strict=True)]
    loss, gradient = vmap(loss_and_gradient(), in_dims)(*arguments)
    assert (loss.shape, gradient.shape) == ((0, 3), (0, 9, 3, 5))
    log_probs = arguments[0].requires_grad_()
    vmap(F.ctc_loss, in_dims)(*arguments).sum().backward()
    close(log_probs.grad, torch.zeros_like(log_probs))


def test_jacrev_inside_vmap():
    log_probs = randn(2, 5, 4, 3)
    losses = lambda x: F.ctc_loss(x, *RAGGED, reduction="none")
    with batchrules.disabled():
        expected = torch.stack([torch.autograd.functional.jacobian(losses, x) for x in log_probs])
    close(vmap(jacrev(losses))(log_probs), expected)
