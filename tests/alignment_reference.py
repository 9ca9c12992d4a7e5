"""References for forced alignment, which share no code with it."""

import itertools
import math

import torch


def collapse(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def by_brute_force(log_probs, target, blank=0):
    """The best score of all the sequences of classes that spell the target."""
    rows = log_probs.tolist()
    paths = itertools.product(range(log_probs.shape[1]), repeat=len(rows))
    scores = (
        sum(row[label] for row, label in zip(rows, path, strict=True))
        for path in paths
        if collapse(path, blank) == target
    )
    return max(scores, default=-math.inf)


def by_recursion(log_probs, target, blank=0):
    """The same score, for sizes that brute force cannot reach."""
    classes = torch.tensor([blank, *(c for label in target for c in (label, blank))])
    best = torch.full((len(classes) + 2,), -math.inf, dtype=torch.float64)
    best[2] = 0
    may_skip = classes != classes.roll(2)
    for row in log_probs.double():
        before = best[2:].maximum(best[1:-1]).maximum(best[:-2].where(may_skip, -math.inf))
        best[2:] = before + row[classes]
    return best[-2:].max().item()


def ragged_batch(count, frames, width, classes, dtype=torch.float64):
    """The first utterance has no padding, and the last of several has no label."""
    target_lengths = torch.randint(width + 1, (count,))
    target_lengths[-1] = 0
    input_lengths = torch.randint(frames + 1, (count,)).maximum(2 * target_lengths)
    input_lengths[0], target_lengths[0] = frames, width
    targets = torch.randint(1, classes, (count, width))
    targets = targets.where(torch.arange(width) < target_lengths[:, None], -100)
    log_probs = torch.randn(count, frames, classes, dtype=torch.float64).log_softmax(-1)
    log_probs[torch.arange(frames) >= input_lengths[:, None]] = math.nan
    return log_probs.to(dtype), targets, input_lengths, target_lengths


def assert_optimal(result, log_probs, targets, input_lengths, target_lengths, blank=0):
    labels, scores = (part.cpu() for part in result)
    assert labels.shape == scores.shape == log_probs.shape[:2] and scores.dtype == log_probs.dtype
    for n, frames in enumerate(input_lengths.tolist()):
        target, path = targets[n, : target_lengths[n]].tolist(), labels[n, :frames].tolist()
        assert collapse(path, blank) == target
        assert torch.equal(scores[n, :frames], log_probs[n, torch.arange(frames), path])
        assert (labels[n, frames:] == blank).all() and (scores[n, frames:] == 0).all()
        best = by_recursion(log_probs[n, :frames], target, blank)
        assert math.isclose(scores[n].double().sum(), best, rel_tol=1e-12, abs_tol=1e-12)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)
