"""The Triton kernels against the CPU's, under the interpreter and on a GPU.

The interpreter also fails on an access out of bounds, and on a race. It is slow, so sizes are tiny.
"""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import RAGGED, close, enumerated, ours, ragged_batch, randn, stock
from torch.func import grad, grad_and_value, jacrev, jvp, vmap

import batchrules

DTYPES = [torch.float32, torch.float64]
TOLERANCE = {torch.float32: 2e-6, torch.float64: 1e-10}
true_gradient = functools.partial(ours, loss=batchrules.ctc_loss)


def derivatives(x, v, *rest, loss=F.ctc_loss, **options):
    """The gradient and the loss, and their derivatives along v."""
    return jvp(grad_and_value(lambda x: loss(x, *rest, **options)), (x,), (v,))


def joined(targets, lengths):
    return targets[torch.arange(targets.shape[1]) < lengths[:, None]]


@pytest.fixture
def agree(on_triton):
    def check(f, *args):
        got = on_triton(f, *args)
        close(got, f(*args), TOLERANCE[args[0].dtype])
        return got

    return check


@pytest.fixture
def in_blocks_of_4(runner, monkeypatch):
    """Only the interpreter can run so few threads."""
    monkeypatch.setattr("batchrules._ops.ctc.triton_ops.ops.BLOCKS", dict.fromkeys(DTYPES, (4,)))
    return runner(torch.device("cpu"))


def test_loss_and_derivatives_match_enumeration(on_triton):
    x, v, labels = 3 * randn(6, 3), randn(6, 3), [1, 1, 2]
    f = functools.partial(derivatives, loss=batchrules.ctc_loss, reduction="sum")
    expected = jvp(grad_and_value(lambda x: enumerated(x, labels)), (x,), (v,))
    close(on_triton(f, x, v, torch.tensor(labels), 6, 3), expected, 1e-13)


@pytest.mark.parametrize(
    ("classes", "blank", "dtype", "loss", "reduction"),
    [
        (3, 0, torch.float32, F.ctc_loss, "mean"),
        (7, 4, torch.float64, F.ctc_loss, "sum"),
        (140, 139, torch.float32, batchrules.ctc_loss, "mean"),
    ],
)
def test_a_ragged_batch_matches(agree, classes, blank, dtype, loss, reduction):
    x, targets, *lengths = ragged_batch(2, 9, 4, classes, blank, dtype)
    targets[0, 1] = targets[0, 3] = targets[0, 0]
    f = functools.partial(derivatives, loss=loss, blank=blank, reduction=reduction)
    agree(f, x, torch.randn_like(x), targets, *lengths)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_loss_alone_matches(agree, reduction):
    agree(functools.partial(batchrules.ctc_loss, reduction=reduction), randn(5, 4, 3), *RAGGED)


@pytest.mark.parametrize("labels", [[1, 2, 1, 3], [1, 2, 3, 1, 1, 1, 2, 3, 2]])
def test_a_target_of_several_blocks_matches(in_blocks_of_4, labels):
    """The first just fills a block. The second has a repeat across an edge on each side."""
    frames = 2 * len(labels) + 1
    arguments = randn(frames, 4), randn(frames, 4), torch.tensor(labels), [frames], [len(labels)]
    close(in_blocks_of_4(derivatives, *arguments), derivatives(*arguments))


def test_the_interpreter_would_notice_a_missing_barrier(in_blocks_of_4, monkeypatch):
    monkeypatch.setattr("triton.language.debug_barrier", lambda: None)
    with pytest.raises(Exception, match="races with a write"):
        in_blocks_of_4(batchrules.ctc_loss, randn(6, 3), torch.tensor([1, 2, 1, 2]), 6, 4)


def test_more_frames_and_labels_than_a_tile_holds_match(agree):
    targets = torch.arange(34) % 31 + 1
    agree(ours, randn(40, 40).log_softmax(-1).float(), targets, [39], [34])


@pytest.mark.parametrize("classes", [3, 9])
def test_targets_may_be_concatenated_and_of_any_dtype(agree, classes):
    targets, input_lengths, target_lengths = RAGGED
    rest = joined(targets, target_lengths).int(), input_lengths.int(), target_lengths.byte()
    agree(ours, randn(5, 4, classes), *rest)


def test_scores_may_have_any_layout(agree):
    rest = torch.tensor([[1, 2], [2, 2]]), [4, 3], [2, 1]
    agree(ours, randn(2, 3, 4).permute(2, 0, 1), *rest)
    agree(lambda x, *rest: ours(x.transpose(0, 1)[::2, :, 1:], *rest), randn(2, 8, 4), *rest)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(on_triton, dtype):
    f = grad_and_value(lambda x, y: F.ctc_loss(x, y, [4], [2]))
    x, y = randn(4, 3).log_softmax(-1).to(dtype), torch.tensor([1, 2])
    torch.testing.assert_close(on_triton(f, x, y), f(x, y))


@pytest.mark.parametrize("classes", [2, 5])
def test_a_label_may_equal_the_blank(agree, classes):
    agree(ours, randn(6, classes), torch.tensor([0, 1, 0]), [6], [3])


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_empty_and_impossible_examples_match(agree, zero_infinity):
    lengths = torch.tensor([0, 0, 3, 2, 1]), torch.tensor([0, 1, 0, 2, 2])
    f = functools.partial(derivatives, zero_infinity=zero_infinity)
    agree(f, randn(3, 5, 3), randn(3, 5, 3), torch.ones(5, 2).long(), *lengths)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_tensors_without_elements_work(agree, reduction):
    f, none = functools.partial(ours, reduction=reduction), torch.zeros(0, dtype=torch.long)
    agree(f, randn(5, 0, 3), none, none, none)
    agree(f, randn(0, 2, 3), torch.tensor([1]), [0, 0], [0, 1])
    agree(f, randn(2, 3), none, [2], [0])


def test_padding_is_never_read(agree):
    x, v = randn(6, 5), randn(6, 5)
    x[4:] = v[4:] = math.nan
    (gradient, _), (product, _) = agree(
        derivatives, x, v, torch.tensor([1, 2, -100, 10**9]), [4], [2]
    )
    assert not gradient[4:].any() and not product[4:].any()


def test_infinite_and_nan_scores_count_only_on_an_alignment(agree):
    x = randn(4, 5, 3).float()
    x[1:3, 0, 1] = -math.inf  # some alignments are left
    x[:, 1, 2] = -math.inf  # none is
    x[0, 2, 2] = x[3, 2, 1] = math.nan  # too early and too late for those labels
    x[1, 3, 0], x[2, 4, 0] = math.nan, math.inf
    losses, _ = agree(true_gradient, x, torch.tensor([[1, 2]] * 5), [4] * 5, [2] * 5)
    assert losses.isfinite().tolist() == [True, False, True, False, False]


def test_a_masked_class_may_have_any_direction(on_triton):
    x, v, rest = randn(5, 3), randn(5, 3), (torch.tensor([1, 2]), 5, 2)
    x[1:4, 1] = -math.inf
    f = functools.partial(derivatives, loss=batchrules.ctc_loss)
    close(on_triton(f, x, v.where(x.isfinite(), math.nan), *rest), f(x, v, *rest))


@pytest.mark.parametrize("dtype", DTYPES)
def test_alignments_forced_through_huge_scores_keep_their_gradient(on_triton, dtype):
    """Each has five masked labels, which the two sides share in different ways."""
    x, rest = randn(8, 3, 3).to(dtype), (torch.tensor([[1, 2, 1, 2, 1]] * 3), [8] * 3, [5] * 3)
    x[..., 1:] = torch.tensor([-1e9, -1e30, torch.finfo(dtype).min / 8], dtype=dtype)[:, None]
    losses, gradient = on_triton(true_gradient, x, *rest)
    torch.testing.assert_close(losses, 5 * -x[0, :, 1].double(), rtol=1e-6, atol=0)
    expected = true_gradient(x.double().clamp(min=-100), *rest)[1]
    close(gradient, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("offset", [-1e4, 1e7])
def test_an_offset_in_the_scores_or_the_direction_costs_no_digits(agree, offset):
    x, v = (randn(2, 7, 3) + offset).float()
    f = functools.partial(derivatives, loss=batchrules.ctc_loss)
    agree(lambda *args: [pair[0] for pair in f(*args)], x, v, torch.tensor([2, 1]), 7, 2)


def test_a_tiny_occupancy_keeps_its_relative_accuracy(on_triton):
    scores = (12 * randn(5, 3)).float()
    got = on_triton(true_gradient, scores, torch.tensor([1, 2]), [5], [2])[1]
    expected = grad(enumerated)(scores.double(), [1, 2])
    assert expected.abs()[expected != 0].min() < 1e-12
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-36)


def test_float32_does_not_drift_over_steady_frames(on_triton):
    """Of two rival alignments, one has its label near each end."""
    logits = torch.tensor([16.0, 0, 0]).repeat(200, 1)
    logits[[3, -3], 1] = 18
    arguments = logits.log_softmax(-1), torch.tensor([1]), [200], [1]
    torch.testing.assert_close(on_triton(ours, *arguments), stock(*arguments), rtol=2e-7, atol=2e-7)


def test_per_sample_gradients_match(agree):
    agree(vmap(grad(F.ctc_loss), (1, 0, 0, 0)), randn(5, 4, 3), *RAGGED)


def test_a_jacobian_matches(agree):
    f = jacrev(lambda x, y: F.ctc_loss(x, y, [3, 2], [1, 2], reduction="none"))
    agree(f, randn(3, 2, 4), torch.tensor([1, 2, 3]))


@pytest.mark.parametrize(
    ("scores", "targets"),
    [((1,), (3,)), ((2, 1), (1, 2)), ((1, 2), (2, 2)), ((1, 2, 1), (2, 1, 2))],
)
def test_vmap_dims_broadcast(agree, scores, targets):
    """Shared scores get the sum of their utterances' gradients."""

    def f(x, y, frames):
        problem = x, y, frames, torch.full_like(frames, 2), 0, 1, False, True, len(scores)
        x.requires_grad_()
        losses = torch.ops.batchrules.ctc_loss(*problem)
        weights = torch.arange(losses.numel(), device=x.device).view_as(losses) + 1.0
        return losses.detach(), torch.autograd.grad(losses, x, weights)

    frames = torch.randint(3, 5, targets)
    agree(f, randn(*scores, 4, 5), torch.randint(1, 5, (*targets, 2)), frames)


def test_a_bad_label_or_length_makes_that_example_nan(on_triton):
    x, targets = randn(3, 9, 4), torch.tensor([[1, 2]] * 9)
    frames, lengths = torch.full((9,), 3), torch.full((9,), 2)
    expected = ours(x, targets, frames, lengths)
    targets[1, 0], targets[2, 1], targets[3, 1] = -100, 4, 2**32 + 1
    frames[4], frames[5], lengths[6], lengths[7] = -1, 2**32 + 1, -1, 3
    expected[0][1:8] = expected[1][:, 1:8] = math.nan
    f = functools.partial(ours, zero_infinity=True)
    close(on_triton(f, x, targets, frames, lengths), expected)


@pytest.mark.parametrize("lengths", [[1, 1], [2, 2], [4, -1], [2**63 - 1, 2**63 - 1]])
def test_concatenated_lengths_that_do_not_add_up_make_the_whole_call_nan(on_triton, lengths):
    got = on_triton(ours, randn(3, 2, 5), torch.tensor([1, 2, 3]), [3, 3], lengths)
    assert all(tensor.isnan().all() for tensor in got)


def test_a_switch_names_the_bad_label_instead(on_triton, monkeypatch):
    monkeypatch.setenv("BATCHRULES_CTC_CHECK", "1")
    arguments = randn(3, 2, 4), torch.tensor([[1, 2], [3, 4]]), [3, 3], [2, 2]
    for f in (ours, batchrules.ctc_loss):
        with pytest.raises(RuntimeError, match=r"targets\[1\] of example 1 is 4"):
            on_triton(f, *arguments)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (lambda x: x[:, :3], "targets must have shape"),
        (lambda x: x.long(), "must be float32 or float64"),
        (lambda x: x.to_sparse(), "must be dense"),
        (lambda x: x[:1].expand(2**26 + 1, 4, 3), "past the limit"),
    ],
)
def test_bad_shapes_and_dtypes_raise(on_triton, scores, message):
    with pytest.raises(RuntimeError, match=message):
        on_triton(lambda x, *rest: batchrules.ctc_loss(scores(x), *rest), randn(5, 4, 3), *RAGGED)
