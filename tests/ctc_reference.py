"""Independent references for CTC, and inputs to feed them."""

import itertools

import torch
import torch.nn.functional as F

import batchrules

# A ragged batch with a repeat, a short input and an empty target. T is 5 and C is 3.
TARGETS = torch.tensor([[1, 1, 2, 2], [2, 1, 1, 1], [2, 1, 2, 1], [1, 2, 1, 2]])
INPUT_LENGTHS = torch.tensor([5, 3, 4, 2])
TARGET_LENGTHS = torch.tensor([3, 1, 2, 0])
RAGGED = TARGETS, INPUT_LENGTHS, TARGET_LENGTHS


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def enumerated(scores, labels, blank=0):
    """The loss of (T, C) scores from a list of every alignment. Differentiable to any order."""
    frames, classes = scores.shape
    alignments = [
        path
        for path in itertools.product(range(classes), repeat=frames)
        if [c for c, _ in itertools.groupby(path) if c != blank] == labels
    ]
    return -scores[torch.arange(frames), torch.tensor(alignments)].sum(1).logsumexp(0)


def enumerated_batch(scores, reduction="none"):
    """The same for (5, 4, 3) scores of the RAGGED batch."""
    examples = zip(scores.unbind(1), *(t.tolist() for t in RAGGED), strict=True)
    losses = torch.stack([enumerated(x[:frames], y[:length]) for x, y, frames, length in examples])
    if reduction == "mean":
        return (losses / TARGET_LENGTHS.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses


def ragged_batch(count, frames, width, classes, blank=0, dtype=torch.float64):
    """Random (T, N, C) log-probabilities, targets and lengths. All can be aligned."""
    labels = torch.randint(classes - 1, (count, width))
    input_lengths = torch.randint(frames // 2, frames + 1, (count,))
    input_lengths[0] = frames
    target_lengths = torch.randint(width // 2, width + 1, (count,))
    target_lengths[0] = width
    log_probs = torch.randn(frames, count, classes, dtype=dtype).log_softmax(-1)
    return (
        log_probs,
        labels + (labels >= blank),
        input_lengths,
        target_lengths.minimum(input_lengths // 2),
    )


def stock(log_probs, *args, **kwargs):
    """Stock's losses, and the gradient of their sum, in float64."""
    log_probs = log_probs.detach().double().requires_grad_()
    with batchrules.disabled():
        losses = F.ctc_loss(log_probs, *args, **{"reduction": "none", **kwargs})
        return losses.detach(), torch.autograd.grad(losses.sum(), log_probs)[0]


def ours(log_probs, *args, loss=F.ctc_loss, **kwargs):
    """The same from our kernel, in float64 whatever it computed in."""
    options = {"reduction": "none", **kwargs}
    losses, pullback = torch.func.vjp(lambda x: loss(x, *args, **options), log_probs)
    return losses.double(), pullback(torch.ones_like(losses))[0].double()
