"""Seeded random calls, valid and not. scripts/sanitize runs many more of them under sanitizers."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import close, stock
from torch.func import grad, jvp, vmap

import batchrules

pytestmark = pytest.mark.vector_kernel
BLOCKS = int(os.environ.get("BATCHRULES_FUZZ_BLOCKS", 4))
WILD_SCORES = [math.nan, math.inf, -math.inf, -1e30, 1e30, 3e38, -3e38, 1e-42, -1e6]
WILD_INTEGERS = [-1, -100, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]


def random_call(rng):
    size = lambda most: rng.choice([rng.randint(1, 5), rng.randint(1, most)])
    count, frames, width, classes = size(40), size(70), size(40) - 1, size(80) + 1
    if rng.random() < 0.03:
        count, frames, width = 1, rng.randint(1000, 1500), rng.randint(0, 700)
    order = rng.sample(range(3), 3)
    dtype = rng.choice([torch.float32, torch.float64])
    log_probs = torch.empty_permuted((frames, count, classes), order, dtype=dtype)
    log_probs.copy_((rng.choice([1, 20]) * torch.randn_like(log_probs)).log_softmax(-1))
    targets = torch.randint(1, classes, (count, width))
    return (
        log_probs,
        targets,
        torch.randint(frames + 1, (count,)),
        torch.randint(width + 1, (count,)),
    )


def run(rng, log_probs, *rest):
    """Each utterance's loss, with a derivative and alone, and its gradient, from a second order."""
    loss = lambda *arguments: F.ctc_loss(*arguments, reduction="none")
    if rng.random() < 0.5:
        loss = vmap(loss, (1, 0, 0, 0))
    gradient = grad(lambda x: loss(x, *rest).sum())
    value, _ = jvp(lambda x: loss(x, *rest), (log_probs,), (log_probs,))
    losses = torch.stack([value, loss(log_probs, *rest)], 1)
    return losses.double(), jvp(gradient, (log_probs,), (torch.randn_like(log_probs),))[0].double()


def spoil(rng, tensor, values):
    if tensor.numel():
        tensor[tuple(map(rng.randrange, tensor.shape))] = rng.choice(values)


def is_valid(log_probs, targets, input_lengths, target_lengths):
    frames, _, classes = log_probs.shape
    return all(
        0 <= t <= frames and 0 <= s <= len(y) and all(0 <= label < classes for label in y[:s])
        for y, t, s in zip(
            targets.tolist(), input_lengths.tolist(), target_lengths.tolist(), strict=True
        )
    )


@pytest.mark.parametrize("block", range(BLOCKS))
def test_a_call_raises_if_invalid_and_otherwise_matches_stock_in_its_sound_utterances(block):
    batchrules.enable(eager=True)
    rng = random.Random(block)
    torch.manual_seed(block)
    for _ in range(50):
        log_probs, *rest = random_call(rng)
        if rng.random() < 0.3:
            spoil(rng, rng.choice(rest), [*WILD_INTEGERS, *log_probs.shape])
        if not is_valid(log_probs, *rest):
            with pytest.raises(RuntimeError, match="of example"):
                run(rng, log_probs, *rest)
            continue
        expected_loss, expected = stock(log_probs, *rest)
        for _ in range(rng.choice([0, 1, 30])):
            spoil(rng, log_probs[:, 0], WILD_SCORES)
        loss, gradient = run(rng, log_probs, *rest)
        sound = (log_probs.abs() < 1e5).all(2).all(0) & (log_probs != 1e-42).all(2).all(0)
        close(loss[sound], expected_loss[sound, None].expand(-1, 2), 1e-5)
        close(gradient[:, sound], expected[:, sound], 1e-5)
