"""The arithmetic of the CPU kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import close, enumerated, ours, ragged_batch, randn, stock
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jvp

import batchrules

pytestmark = pytest.mark.vector_kernel
DTYPES = [torch.float32, torch.float64]
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-9}


def hvp(log_probs, direction, *rest):
    loss = lambda x: F.ctc_loss(x, *rest, reduction="sum")
    return jvp(grad(loss), (log_probs,), (direction.to(log_probs.dtype),))[1].double()


def stock_hvp(log_probs, direction, *rest, step=1e-4):
    """By a fourth-order difference of stock's gradient."""
    at = lambda k: stock(log_probs.double() + k * step * direction, *rest)[1]
    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_one_alignment_of_a_repeat_costs_three_ln_two(dtype):
    log_probs = torch.full((3, 2), 0.5, dtype=dtype).log()
    loss = batchrules.ctc_loss(log_probs, torch.tensor([1, 1]), [3], [2], reduction="sum")
    assert loss.item() == pytest.approx(3 * math.log(2), rel=2 * torch.finfo(dtype).eps)


@given(data=st.data(), frames=st.integers(1, 6), classes=st.integers(2, 3))
def test_loss_and_gradient_match_enumeration(data, frames, classes):
    blank = data.draw(st.integers(0, classes - 1))
    others = [c for c in range(classes) if c != blank]
    labels = data.draw(st.lists(st.sampled_from(others), max_size=(frames + 1) // 2))
    scores = 3 * randn(frames, classes)
    targets = torch.tensor(labels, dtype=torch.long)
    got = ours(scores, targets, frames, len(labels), blank=blank, loss=batchrules.ctc_loss)
    close(got, (enumerated(scores, labels, blank), grad(enumerated)(scores, labels, blank)))


@given(
    count=st.sampled_from([1, 2, 5, 16, 17, 40]),
    frames=st.integers(1, 140),
    width=st.one_of(st.integers(0, 8), st.integers(0, 70)),
    classes=st.sampled_from([2, 3, 15, 16, 17, 32, 33, 64, 65, 200]),
    dtype=st.sampled_from(DTYPES),
    blank=st.integers(0, 199),
)
def test_any_shape_matches_stock(count, frames, width, classes, dtype, blank):
    blank %= classes
    log_probs, *rest = ragged_batch(count, frames, width, classes, blank, dtype)
    close(ours(log_probs, *rest, blank), stock(log_probs, *rest, blank), TOLERANCE[dtype])
    direction = randn(*log_probs.shape)
    expected = stock_hvp(log_probs, direction, *rest, blank)
    close(hvp(log_probs, direction, *rest, blank), expected, max(TOLERANCE[dtype], 1e-7))


@pytest.mark.parametrize("confidence", [1, 30, 3000])
@pytest.mark.parametrize(("frames", "width"), [(1000, 400), (1024, 12), (10_000, 150)])
def test_float32_gradients_stay_within_1e_5_of_float64(frames, width, confidence):
    log_probs, *rest = ragged_batch(2, frames, width, 9, dtype=torch.float32)
    log_probs = (confidence * log_probs).log_softmax(-1)
    (loss, gradient), (expected_loss, expected) = ours(log_probs, *rest), stock(log_probs, *rest)
    torch.testing.assert_close(loss, expected_loss, rtol=2e-7, atol=0)
    torch.testing.assert_close(gradient, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("frames", [1024, 10_000])
@pytest.mark.parametrize("leak", [1e-8, 2e-8, 4e-8, 1e-7])
def test_many_faint_alignments_are_not_rounded_away(frames, leak):
    log_probs = torch.tensor([1 - leak, leak]).log().repeat(frames, 1)
    log_probs[frames // 10] = math.log(0.5)
    rest = torch.tensor([1]), [frames], [1]
    torch.testing.assert_close(
        ours(log_probs, *rest)[1], stock(log_probs, *rest)[1], rtol=0, atol=1e-5
    )


def label_early_or_late(frames, count):
    """Silence, with one likely label near each end. Only one of them can be the target."""
    logits = torch.zeros(frames, count, 3)
    logits[..., 0] = torch.linspace(12, 22, count)
    logits[[3, -3], :, 1] = logits[0, :, 0] + 2
    return logits, [1]


def label_ends_anywhere(frames, count):
    """Every frame is the same, and two classes are about as likely."""
    logits = torch.zeros(count, 4)
    logits[:, 0], logits[:, 1], logits[:, 3] = -30, 1e-3 * randn(count), randn(count)
    return logits.repeat(frames, 1, 1), [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("make", [label_early_or_late, label_ends_anywhere])
@pytest.mark.parametrize("frames", [128, 500, 1024])
@pytest.mark.parametrize("together", [1, 16])
def test_rival_alignments_do_not_drift_apart_over_steady_frames(make, frames, together):
    logits, labels = make(frames, 48)
    logits[:, ::5] = torch.randn_like(logits[:, ::5])  # neighbours that need no second run
    rest = torch.tensor([labels] * together), [frames] * together, [len(labels)] * together
    for log_probs in logits.log_softmax(-1).split(together, 1):
        got, expected = ours(log_probs, *rest)[1], stock(log_probs, *rest)[1]
        torch.testing.assert_close(got, expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_recomputing_from_checkpoints_changes_nothing(dtype):
    log_probs, *rest = ragged_batch(1, 2100, 1000, 30, dtype=dtype)
    close(ours(log_probs, *rest), stock(log_probs, *rest), TOLERANCE[dtype])
    direction = randn(*log_probs.shape)
    close(hvp(log_probs, direction, *rest), stock_hvp(log_probs, direction, *rest, step=1e-3), 1e-5)


def test_long_utterances_with_short_targets_run_side_by_side():
    log_probs, *rest = ragged_batch(21, 1500, 4, 6, dtype=torch.float32)
    close(ours(log_probs, *rest), stock(log_probs, *rest), TOLERANCE[torch.float32])
    direction = randn(*log_probs.shape).float().double()
    close(hvp(log_probs, direction, *rest), hvp(log_probs.double(), direction, *rest), 1e-5)


def test_an_offset_in_the_direction_costs_a_hessian_vector_product_no_digits():
    log_probs, *rest = ragged_batch(1, 1000, 100, 30, dtype=torch.float32)
    direction = (randn(*log_probs.shape) + 5).float().double()
    close(hvp(log_probs, direction, *rest), hvp(log_probs.double(), direction, *rest), 1e-5)


def test_a_tiny_occupancy_keeps_its_relative_accuracy():
    scores = (12 * randn(5, 3)).float()
    got = grad(batchrules.ctc_loss)(scores, torch.tensor([1, 2]), [5], [2], reduction="sum")
    expected = grad(enumerated)(scores.double(), [1, 2])
    assert expected.abs()[expected != 0].min() < 1e-12
    torch.testing.assert_close(got.double(), expected, rtol=1e-5, atol=1e-36)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", [-1e4, -1e30, "min"])
@pytest.mark.parametrize("count", [1, 9])
def test_a_frame_of_huge_negative_scores_shifts_the_loss_alone(either_route, dtype, mask, count):
    mask = torch.finfo(dtype).min if mask == "min" else mask
    log_probs, *rest = ragged_batch(count, 20, 4, 5, dtype=dtype)
    log_probs[3, 0] = 0
    expected = ours(log_probs, *rest, loss=batchrules.ctc_loss)[1]
    log_probs[3, 0] = mask
    loss, gradient = ours(log_probs, *rest, loss=batchrules.ctc_loss)
    assert loss.isfinite().all()
    close(loss, stock(log_probs, *rest)[0], TOLERANCE[dtype])
    close(gradient, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [50.0, 1e4, 1e7])
def test_large_positive_scores_are_exact(dtype, offset):
    scores = (randn(5, 3) + offset).to(dtype)
    got = ours(scores, torch.tensor([2, 1]), [5], [2], loss=batchrules.ctc_loss)
    centred = scores.double() - offset
    expected = enumerated(centred, [2, 1]) - 5 * offset, grad(enumerated)(centred, [2, 1])
    close(got, expected, max(TOLERANCE[dtype], 1e-8))


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp_is_right_over_the_whole_range(dtype):
    limit = math.log(torch.finfo(dtype).max)
    edges = torch.tensor([-math.inf, -1e30, -2 * limit, limit + 1, 1e30, math.inf, math.nan])
    scores = torch.cat([torch.zeros(1), torch.linspace(3 - limit, limit - 0.01, 999), edges]).to(
        dtype
    )
    gradient = grad(F.ctc_loss)(scores[None], torch.zeros(0), [1], [0])
    torch.testing.assert_close(
        gradient[0, 1:], scores[1:].exp(), rtol=2 * torch.finfo(dtype).eps, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(70, 60, 6, 20), (9, 300, 90, 20)])
def test_any_thread_count_gives_the_same_bits(shape):
    log_probs, *rest = ragged_batch(*shape, dtype=torch.float32)
    direction = randn(*log_probs.shape)
    run = lambda: (*ours(log_probs, *rest, reduction="mean"), hvp(log_probs, direction, *rest))
    expected = run()
    try:
        for threads in (2, 5):
            torch.set_num_threads(threads)
            close(run(), expected, tolerance=0)
    finally:
        torch.set_num_threads(1)


def test_denormals_are_back_after_a_call():
    ours(*ragged_batch(2, 9, 3, 4))
    assert (torch.tensor(1e-38) / 100).item() > 0
