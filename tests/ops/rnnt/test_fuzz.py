"""Seeded random calls against the float64 reference. BATCHRULES_FUZZ_BLOCKS asks for more."""

import math
import os
import random

import pytest
import torch
from rnnt_reference import by_frames, losses, padding, ragged_batch, randn, reference

pytestmark = pytest.mark.vector_kernel


def derivatives(function, logits, weights, direction, clamp=math.inf):
    """The losses, the weighted gradient, and the product of `direction` with its two Jacobians."""
    x, w = logits.detach().requires_grad_(), weights.detach().requires_grad_()
    each = function(x)
    if clamp == math.inf:
        (gradient,) = torch.autograd.grad(each, x, w, create_graph=True)
    else:
        (gradient,) = torch.autograd.grad(each.sum(), x, create_graph=True)
        gradient = gradient.clamp(-clamp, clamp) * w[:, None, None, None]
    return each, gradient, *torch.autograd.grad(gradient, (x, w), direction, materialize_grads=True)


def check_one(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size = lambda least: rng.choice([rng.randint(least, 4), rng.randint(least, 40)])
    classes = rng.choice([size(1), size(1), rng.randint(100, 700)])
    logits, *rest = ragged_batch(rng.randint(1, 3), size(1), size(0), classes)
    dtype, tolerance = rng.choice([(torch.float64, 1e-9), (torch.float32, 3e-5)])
    logits = (logits * rng.choice([0.1, 1, 5, 40]) + rng.choice([0, 100])).to(dtype)
    weights, direction = randn(len(logits)).to(dtype), randn(*logits.shape).to(dtype)
    options = {"blank": rng.randrange(-classes, classes), "fused_log_softmax": rng.random() < 0.7}
    clamp = rng.choice([math.inf, 0.137]) if dtype == torch.float64 else math.inf
    exact = lambda x: reference(x, *rest, total=by_frames, **options)
    expected = derivatives(exact, logits.double(), weights.double(), direction.double(), clamp)

    def disguised(tensor):
        tensor = tensor.masked_fill(padding(logits, *rest[1:]), rng.choice([math.nan, math.inf]))
        order = rng.choice([list(range(4)), rng.sample(range(4), 4)])
        return tensor.permute(order).contiguous().movedim((0, 1, 2, 3), order)

    ours = lambda x: losses(x, *rest, clamp=clamp, **options)
    got = derivatives(ours, disguised(logits), weights, disguised(direction))
    torch.testing.assert_close(
        got,
        expected,
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
        msg=lambda message: f"seed {seed}: {message}",
    )


@pytest.mark.parametrize("block", range(int(os.environ.get("BATCHRULES_FUZZ_BLOCKS", 2))))
def test_random_calls_match_the_reference(either_route, block):
    for seed in range(25 * block, 25 * (block + 1)):
        check_one(seed)
