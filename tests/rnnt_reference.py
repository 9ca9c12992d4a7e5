"""References for the transducer loss in plain torch ops, which autograd can differentiate."""

import itertools
import math

import torch

import batchrules


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def close(got, expected, tolerance=1e-10):
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_dtype=False
    )


def ragged_batch(count, frames, width, classes):
    """The first utterance has no padding, and the last of several has no label."""
    logit_lengths = torch.randint(1, frames + 1, (count,))
    target_lengths = torch.randint(width + 1, (count,))
    target_lengths[-1] = 0
    logit_lengths[0], target_lengths[0] = frames, width
    targets = torch.randint(max(classes - 1, 1), (count, width))
    targets = targets.where(torch.arange(width) < target_lengths[:, None], -100)
    return randn(count, frames, width + 1, classes), targets, logit_lengths, target_lengths


def padding(logits, logit_lengths, target_lengths):
    late = torch.arange(logits.shape[1])[:, None] >= logit_lengths[:, None, None]
    extra = torch.arange(logits.shape[2]) > target_lengths[:, None, None]
    return (late | extra)[..., None].expand(logits.shape)


def over_paths(blanks, labels):
    """The log of the sum over every path, from (T, U + 1) and (T, U) scores."""
    frames, length = labels.shape
    scores = []
    for label_steps in itertools.combinations(range(frames - 1 + length), length):
        t = u = score = 0
        for step in range(frames + length):
            if step in label_steps:
                score, u = score + labels[t, u], u + 1
            else:
                score, t = score + blanks[t, u], t + 1
        scores.append(score)
    return torch.stack(scores).logsumexp(0)


def by_frames(blanks, labels):
    """The same for long, finite input. A path enters a frame at some u and leaves at v >= u."""
    earlier = torch.ones(blanks.shape[1], blanks.shape[1], dtype=torch.bool).tril(-1)
    sums = torch.nn.functional.pad(labels.cumsum(1), (1, 0))
    total = sums[0] + blanks[0]
    for blank, row in zip(blanks[1:], sums[1:], strict=True):
        total = ((total - row)[:, None] + row).masked_fill(earlier, -math.inf).logsumexp(0) + blank
    return total[-1]


def reference(logits, targets, *lengths, blank=-1, fused_log_softmax=True, total=over_paths):
    """Each utterance's loss, in float64."""
    losses = []
    for x, y, frames, length in zip(logits.double(), targets, *lengths, strict=True):
        x = x[:frames, : length + 1]
        x = x.log_softmax(-1) if fused_log_softmax else x
        losses.append(-total(x[..., blank], x[:, torch.arange(length), y[:length].long()]))
    return torch.stack(losses)


def losses(*args, **options):
    return batchrules.rnnt_loss(*args, reduction="none", **options)


def with_gradient(function, logits, *rest, **options):
    """Each utterance's loss, and the gradient of their sum."""
    logits = logits.detach().requires_grad_()
    each = function(logits, *rest, **options)
    return each.detach(), torch.autograd.grad(each.sum(), logits)[0]
