"""Odd and bad input, on the CPU kernel and on the route of other devices."""

import math

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import (
    INPUT_LENGTHS,
    RAGGED,
    TARGET_LENGTHS,
    TARGETS,
    close,
    enumerated,
    ours,
    ragged_batch,
    randn,
    stock,
)
from torch.func import grad, jvp, vmap

import batchrules

pytestmark = pytest.mark.usefixtures("either_route")


@pytest.fixture
def log_probs():
    return randn(5, 4, 3).log_softmax(-1)


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


@pytest.mark.parametrize("label", [-100, -1, 3, 2**40])
def test_a_bad_label_is_named_with_its_example_and_position(log_probs, label):
    targets = changed(TARGETS, (2, 1), label)
    message = rf"targets\[1\] of example 2 is {label}, but labels must be in \[0, 3\)"
    with pytest.raises(RuntimeError, match=message):
        ours(log_probs, targets, INPUT_LENGTHS, TARGET_LENGTHS)
    with pytest.raises(RuntimeError, match=message):
        vmap(F.ctc_loss, (1, 0, 0, 0))(log_probs, targets, INPUT_LENGTHS, TARGET_LENGTHS)
    with pytest.raises(RuntimeError, match=r"targets\[1\] of example \(1, 2\)"):
        both = torch.stack([TARGETS, targets])
        vmap(lambda y: F.ctc_loss(log_probs, y, INPUT_LENGTHS, TARGET_LENGTHS))(both)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_lengths": changed(INPUT_LENGTHS, 1, -1)}, "input_lengths of example 1 is -1"),
        ({"input_lengths": changed(INPUT_LENGTHS, 3, 6)}, "input_lengths of example 3 is 6"),
        ({"target_lengths": changed(TARGET_LENGTHS, 2, -1)}, "target_lengths of example 2 is -1"),
        ({"target_lengths": changed(TARGET_LENGTHS, 0, 5)}, "target_lengths of example 0 is 5"),
        ({"input_lengths": INPUT_LENGTHS.float()}, "input_lengths must be integral"),
        ({"target_lengths": TARGET_LENGTHS.bool()}, "target_lengths must be integral"),
        ({"input_lengths": INPUT_LENGTHS[:3]}, "input_lengths must be of size batch_size"),
        ({"blank": 3}, "blank is 3"),
        ({"blank": -1}, "blank is -1"),
        ({"targets": TARGETS[:3]}, "targets must have shape"),
        ({"targets": TARGETS[0, 0]}, "targets must have shape"),
        ({"targets": TARGETS.flatten()}, "add up to 6 and there are 16"),
    ],
)
def test_bad_arguments_raise_as_on_stock(log_probs, change, message):
    names = ("targets", "input_lengths", "target_lengths")
    arguments = dict(zip(names, RAGGED, strict=True)) | change
    with pytest.raises(RuntimeError, match=message):
        ours(log_probs, **arguments)
    with pytest.raises(RuntimeError):
        stock(log_probs, **arguments)


@pytest.mark.parametrize(
    "scores", [torch.zeros(3), torch.zeros(1, 5, 4, 3), torch.zeros(5, 4, 3).long()]
)
def test_log_probs_of_the_wrong_rank_or_dtype_raise(scores):
    with pytest.raises(RuntimeError, match="log_probs must"):
        batchrules.ctc_loss(scores, *RAGGED)


def test_a_size_past_the_limit_is_refused():
    scores, targets = torch.zeros(3).expand(10**6, 3), torch.ones(10**5, dtype=torch.long)
    with pytest.raises(RuntimeError, match="past the limit"):
        batchrules.ctc_loss(scores, targets, [10**6], [10**5])


@pytest.mark.parametrize("padding", [-100, -1, 10**9])
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_padding_is_never_read(log_probs, padding, junk):
    direction = randn(5, 4, 3)

    def derivatives(x, v, targets):
        loss = lambda x: F.ctc_loss(x, targets, INPUT_LENGTHS, TARGET_LENGTHS)
        slope = lambda x: jvp(loss, (x,), (v,))[1]
        return jvp(loss, (x,), (v,)), jvp(grad(loss), (x,), (v,)), jvp(slope, (x,), (v,))

    expected = derivatives(log_probs, direction, TARGETS)
    targets = TARGETS.where(torch.arange(4) < TARGET_LENGTHS[:, None], padding)
    padded = torch.arange(5)[:, None] >= INPUT_LENGTHS
    got = derivatives(changed(log_probs, padded, junk), changed(direction, padded, junk), targets)
    close(got, expected, tolerance=0)
    assert all((tensor[padded] == 0).all() for tensor in got[1])


def test_one_utterance_may_have_a_padded_target(log_probs):
    x, y = log_probs[:, 0], TARGETS[0]
    close(ours(x, y, [5], [3]), stock(x, y[:3], [5], [3]))
    close(ours(x, y[None], torch.tensor(5), torch.tensor(3)), stock(x, y[:3], [5], [3]))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float64]
)
def test_targets_may_be_concatenated_strided_and_of_any_dtype(log_probs, dtype):
    expected = stock(log_probs, *RAGGED)
    joined = TARGETS[torch.arange(4) < TARGET_LENGTHS[:, None]].to(dtype)
    for targets in (joined, joined.repeat_interleave(2)[::2], TARGETS.to(dtype).T.contiguous().T):
        close(
            ours(log_probs, targets, INPUT_LENGTHS.int(), TARGET_LENGTHS.to(torch.uint8)), expected
        )


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
def test_log_probs_may_have_any_layout(order):
    log_probs, *rest = ragged_batch(9, 12, 4, 7)
    laid_out = torch.empty_permuted(log_probs.shape, order, dtype=torch.float64).copy_(log_probs)
    close(ours(laid_out, *rest), stock(log_probs, *rest))


@pytest.mark.parametrize("labels", [[0, 1], [1, 0], [0, 0], [1, 0, 1]])
def test_a_label_equal_to_the_blank_has_stocks_loss_and_its_gradient(labels):
    x, rest = randn(5, 3), (torch.tensor(labels), [5], [len(labels)])
    close(ours(x, *rest)[0], stock(x, *rest)[0])
    assert torch.autograd.gradcheck(lambda x: batchrules.ctc_loss(x, *rest), x.requires_grad_())


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("copies", [1, 5])
def test_empty_and_impossible_examples_match_stock(zero_infinity, reduction, copies):
    input_lengths = torch.tensor([0, 0, 4, 2, 3, 5]).repeat(copies)
    target_lengths = torch.tensor([0, 1, 0, 2, 2, 2]).repeat(copies)
    log_probs, targets = randn(5, 6 * copies, 3).log_softmax(-1), torch.ones(6 * copies, 2).long()
    arguments = log_probs, targets, input_lengths, target_lengths
    options = {"zero_infinity": zero_infinity, "reduction": reduction}
    close(ours(*arguments, **options), stock(*arguments, **options))


def test_tensors_without_elements_work():
    none = torch.zeros(0, dtype=torch.long)
    assert ours(randn(5, 0, 3), none, none, none)[1].shape == (5, 0, 3)
    assert ours(randn(0, 2, 3), torch.tensor([1]), [0, 0], [0, 1])[0].tolist() == [0, math.inf]


def test_a_masked_class_leaves_the_gradient_finite_and_right():
    scores = changed(randn(5, 3), (slice(1, 3), 1), -math.inf)
    got = ours(scores, torch.tensor([1, 2]), [5], [2], loss=batchrules.ctc_loss)
    close(got, (enumerated(scores, [1, 2]), grad(enumerated)(scores, [1, 2])))
    assert (got[1][1:3, 1] == 0).all()


def test_masks_that_block_every_alignment_make_it_impossible(log_probs):
    log_probs[:, 0, 2] = -math.inf
    for zero_infinity in (False, True):
        expected = stock(log_probs, *RAGGED, zero_infinity=zero_infinity)
        close(ours(log_probs, *RAGGED, zero_infinity=zero_infinity), expected)


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_nan_on_the_path_stays_in_its_example(count, zero_infinity):
    log_probs, *rest = ragged_batch(count, 12, 3, 5)
    expected_loss, expected = stock(log_probs, *rest)
    log_probs[2, 0, 0] = math.nan
    got = ours(log_probs, *rest, zero_infinity=zero_infinity)
    close(got, (changed(expected_loss, 0, math.nan), changed(expected, (slice(None), 0), math.nan)))


def test_a_nan_in_an_unused_class_does_not_reach_the_true_gradient():
    scores, rest = randn(40, 4), (torch.tensor([1, 2] * 9), [40], [18])
    expected = ours(scores, *rest, loss=batchrules.ctc_loss)
    close(ours(changed(scores, (2, 3), math.nan), *rest, loss=batchrules.ctc_loss), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", [F.ctc_loss, batchrules.ctc_loss])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_computed_in_float32(log_probs, dtype, loss, autocast):
    run = torch.func.grad_and_value(lambda x: loss(x, *RAGGED))
    x = log_probs.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        got = run(x)
    gradient, value = run(x.float())
    close(got, (gradient.to(dtype), value), tolerance=0)
