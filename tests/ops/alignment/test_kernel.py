import math
import random

import pytest
import torch
from alignment_reference import (
    assert_optimal,
    assert_same,
    by_brute_force,
    collapse,
    ragged_batch,
)

from batchrules import forced_align

pytestmark = pytest.mark.vector_kernel


def test_the_path_is_the_best_of_all_even_where_scores_tie_or_are_minus_infinity(either_route):
    draw, refused = random.Random(0), 0
    for _ in range(400):
        frames, blank = draw.randint(0, 6), draw.randrange(3)
        target = draw.choices([c for c in range(3) if c != blank], k=draw.randint(0, 3))
        log_probs = torch.tensor([0, -1, -1, -2, -2, -math.inf])[torch.randint(6, (frames, 3))]
        best = by_brute_force(log_probs, target, blank)
        if best == -math.inf:
            refused += 1
            with pytest.raises(RuntimeError, match="targets of example 0 cannot be aligned"):
                forced_align(log_probs, torch.tensor(target), blank=blank)
        else:
            labels, scores = forced_align(log_probs, torch.tensor(target), blank=blank)
            assert collapse(labels.tolist(), blank) == target and scores.sum() == best
    assert 50 < refused < 200


def test_of_paths_that_tie_it_takes_the_earliest(either_route):
    labels, _ = forced_align(torch.zeros(7, 3), torch.tensor([1, 2, 2]))
    assert labels.tolist() == [1, 2, 0, 2, 0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("classes", [2, 7, 16, 31, 32, 33, 300])
def test_a_ragged_batch_is_optimal(either_route, classes, dtype):
    batch = ragged_batch(4, 50, 24, classes, dtype)
    assert_optimal(forced_align(*batch), *batch)


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize(("frames", "width"), [(701, 333), (1500, 64), (9001, 3)])
def test_an_utterance_that_takes_several_blocks_is_optimal(frames, width, classes):
    log_probs, *rest = ragged_batch(2, frames, width, classes, torch.float32)
    for scores in log_probs, log_probs.round():
        assert_optimal(forced_align(scores, *rest), scores, *rest)


@pytest.mark.parametrize("length", range(300, 308))
def test_a_path_that_skips_every_blank_stays_inside_what_a_block_computes_again(length):
    target = torch.arange(length) % 2 + 1
    assert_same(forced_align(torch.randn(length, 3), target)[0], target)


def test_small_differences_count_after_a_large_sum(either_route):
    """The sums reach 1e7, where float32 numbers are 1 apart."""
    target = torch.randint(1, 9, (200,))
    path = torch.zeros(1000, dtype=torch.long)
    path[2 * torch.randperm(500)[:200].sort().values] = target
    log_probs = torch.full((1000, 9), -10_000.002).scatter(1, path[:, None], -10_000)
    assert_same(forced_align(log_probs, target)[0], path)


@pytest.mark.parametrize("spare", [1, 2, 9, 40])
@pytest.mark.parametrize("length", [95, 96, 233])
def test_a_target_with_few_frames_to_spare_is_optimal(length, spare):
    targets = torch.randint(1, 5, (3, length)).cumsum(1) % 5 + 1  # with no repeats
    lengths = torch.full((3,), length + spare), torch.full((3,), length)
    batch = torch.randn(3, length + spare, 6), targets, *lengths
    assert_optimal(forced_align(*batch), *batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("classes", [5, 20_000])
def test_a_nan_is_found_where_no_path_goes_and_ignored_outside_the_target(classes, dtype):
    log_probs, target = torch.zeros(210, classes, dtype=dtype), torch.arange(200) % 2 + 1
    log_probs[:, 3:] = math.nan
    assert_same(forced_align(log_probs, target)[0][:200], target)
    target[-1], log_probs[1:, 4] = 4, 0
    with pytest.raises(RuntimeError, match="is nan at frame 0 and class 4"):
        forced_align(log_probs, target)


def test_only_the_classes_of_the_target_are_read():
    log_probs = torch.ones(()).expand(10**5, 10**8)
    assert forced_align(log_probs, torch.tensor([1]))[1].sum() == 10**5


def test_threads_give_the_same_result_and_name_the_first_bad_example():
    log_probs, *rest = ragged_batch(40, 300, 60, 9)
    expected = forced_align(log_probs, *rest)
    torch.set_num_threads(2)
    try:
        assert_same(forced_align(log_probs, *rest), expected)
        with pytest.raises(RuntimeError, match="of example 0 is nan"):
            forced_align(log_probs * math.nan, *rest)
    finally:
        torch.set_num_threads(1)
