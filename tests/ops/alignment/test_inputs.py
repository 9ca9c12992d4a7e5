import math

import pytest
import torch
from alignment_reference import assert_optimal, assert_same, ragged_batch

from batchrules import forced_align

pytestmark = pytest.mark.usefixtures("either_route")


def small():
    targets = torch.tensor([[1, 2, 3], [2, 2, -100], [3, 0, 99]])
    lengths = {"input_lengths": torch.tensor([6, 5, 4]), "target_lengths": torch.tensor([3, 2, 1])}
    return {"log_probs": torch.randn(3, 6, 5), "targets": targets, **lengths}


def test_lengths_default_to_the_sizes_and_may_be_ints():
    log_probs, targets, *lengths = ragged_batch(1, 9, 3, 5)
    expected = forced_align(log_probs, targets, *lengths)
    for given in (), ([9], (3,)), (9, 3), (None, torch.tensor(3)):
        assert_same(forced_align(log_probs, targets, *given), expected)
        assert_same(forced_align(log_probs[0], targets[0], *given), [x[0] for x in expected])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.uint64], ids=str)
def test_any_integer_dtype_is_accepted_and_int32_is_kept(dtype):
    log_probs, *rest = ragged_batch(3, 300, 4, 400)
    rest = [part.clamp(1, 200) for part in rest]
    labels, scores = forced_align(log_probs.nan_to_num(), *(x.to(dtype) for x in rest), blank=399)
    assert labels.dtype == (torch.int32 if dtype == torch.int32 else torch.int64)
    assert_optimal((labels, scores), log_probs.nan_to_num(), *rest, blank=399)


@pytest.mark.vector_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 1, 0)])
@pytest.mark.parametrize("classes", [13, 99])
def test_any_strides_are_accepted(classes, order, dtype):
    log_probs, *rest = ragged_batch(3, 20, 5, classes, dtype)
    moved = log_probs.permute(order).contiguous().permute(order)
    spaced = [torch.stack([x, x], -1)[..., 1] for x in rest]
    result = forced_align(moved, *spaced)
    assert_same(result, forced_align(log_probs, *rest))
    assert all(part.is_contiguous() for part in result)


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
def test_padding_and_classes_outside_the_target_may_hold_anything(junk):
    call = small()
    expected = forced_align(**call)
    scores = call["log_probs"]
    scores[1, 5:] = scores[2, 4:] = scores[..., 4] = scores[2, :, 1:3] = junk
    call["targets"][1, 2] = -(2**63)
    assert_same(forced_align(**call), expected)


@pytest.mark.parametrize("shape", [(0, 4, 2), (2, 0, 0), (2, 4, 0)])
def test_no_utterance_no_frame_and_no_label_are_accepted(shape):
    count, frames, width = shape
    log_probs = torch.randn(count, frames, 3)
    labels, scores = forced_align(log_probs, torch.ones(count, width, dtype=torch.long), blank=2)
    assert_same((labels, scores), (torch.full((count, frames), 2), log_probs[..., 2]))


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("targets", (1, 1), 5, r"targets\[1\] of example 1 is 5, but labels must be in \[0, 5\)"),
        ("targets", (0, 2), 0, r"targets\[2\] of example 0 is the blank"),
        ("target_lengths", 1, 3, r"targets\[2\] of example 1 is -100"),
        ("target_lengths", 2, 4, "target_lengths of example 2 is 4"),
        ("target_lengths", 2, -1, "target_lengths of example 2 is -1"),
        ("input_lengths", 1, 7, "input_lengths of example 1 is 7"),
        ("input_lengths", 1, -1, "input_lengths of example 1 is -1"),
        ("input_lengths", 1, 2, "targets of example 1 cannot be aligned: .* is 2, but it needs 3"),
        ("input_lengths", 2, 0, "targets of example 2 cannot be aligned"),
        ("log_probs", (1, ..., 2), -math.inf, "targets of example 1 cannot be aligned: log_probs"),
        ("log_probs", (2, 3, 0), math.nan, "log_probs of example 2 is nan at frame 3 and class 0"),
        ("log_probs", (0, 0, 3), math.inf, "log_probs of example 0 is inf at frame 0 and class 3"),
    ],
)
def test_a_bad_value_is_named_with_its_example(name, index, value, message):
    call = small()
    call[name][index] = value
    for f in forced_align, torch.vmap(forced_align):
        with pytest.raises(RuntimeError, match=f"forced_align: {message}"):
            f(*call.values())


def test_scores_whose_sum_would_overflow_are_refused():
    with pytest.raises(RuntimeError, match="not a log-probability"):
        forced_align(torch.full((4, 2), 1e308, dtype=torch.float64), torch.tensor([1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blank": 5}, "blank is 5"),
        ({"blank": -1}, "blank is -1"),
        ({"log_probs": [[0.0]]}, "log_probs must be a tensor"),
        ({"log_probs": torch.zeros(3, 6, 5).long()}, "log_probs must be float16"),
        ({"log_probs": torch.zeros(6, 3, 5)}, "targets must have one padded row"),
        ({"log_probs": torch.zeros(3, 6, 5).to_sparse()}, "tensors must be dense"),
        ({"targets": torch.ones(6).long()}, "log_probs and targets must have shapes"),
        ({"targets": torch.ones(3, 3)}, "targets must hold integers"),
        ({"input_lengths": [6.0, 5.0, 4.0]}, "input_lengths must hold integers"),
        ({"input_lengths": 6}, "input_lengths must have one value for each utterance"),
        ({"target_lengths": "3"}, "target_lengths must be a tensor or ints"),
    ],
)
def test_a_bad_type_or_shape_is_named(change, message):
    with pytest.raises((RuntimeError, TypeError), match=f"forced_align: {message}"):
        forced_align(**small() | change)


@pytest.mark.parametrize(
    "shape",
    [(1, 10**6, 10**5), (1, 10**12, 1), (10**6, 10**6, 1), (1000, 10**6, 10**4), (2, 9, 10**12)],
    ids=str,
)
def test_an_absurd_size_is_refused_at_once(shape):
    count, frames, width = shape
    log_probs = torch.zeros(2).expand(count, frames, 2)
    with pytest.raises(RuntimeError, match="past the limit"):
        forced_align(log_probs, torch.ones((), dtype=torch.int8).expand(count, width))
