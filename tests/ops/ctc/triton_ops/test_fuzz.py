"""Seeded random calls of the Triton kernels, against the CPU kernel and stock in float64."""

import functools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import close
from torch.func import jvp, vjp, vmap

import batchrules

BLOCKS = int(os.environ.get("BATCHRULES_FUZZ_BLOCKS", 4))
DTYPES = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
FUSED = functools.partial(batchrules.ctc_loss, fused_log_softmax=True)
BAD_INTEGERS = [-1, -100, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]


class Draw:
    """A valid call, and the same with one example's label or length spoilt, if `bad` names one."""

    def __init__(self, rng, *largest):
        size = lambda most: rng.choice([rng.randint(1, 4), rng.randint(1, most), most])
        count, frames, width, classes = map(size, largest)
        width, classes = width - (rng.random() < 0.3), classes + 1
        self.loss = rng.choice([F.ctc_loss, batchrules.ctc_loss, FUSED])
        self.form = rng.choice(["padded", "concatenated", "vmap"])
        self.options = {
            "blank": (blank := rng.randrange(classes)),
            "reduction": rng.choice(["none", "none", "mean", "sum"]),
            "zero_infinity": rng.random() < 0.5,
        }
        self.order, self.step = rng.sample(range(3), 3), rng.choice([1, 2])
        dtype = rng.choice(DTYPES)
        self.x = (
            (rng.choice([1, 8]) * torch.randn(frames, count, classes)).log_softmax(-1).to(dtype)
        )
        self.x[(torch.rand(self.x.shape) < rng.choice([0, 0, 0.05])) & (self.x < -1)] = -math.inf
        self.direction = torch.randn_like(self.x)
        targets = torch.randint(min(rng.choice([2, classes]), classes - 1), (count, width))
        input_lengths = torch.tensor(
            [rng.choice([frames, rng.randint(0, frames)]) for _ in targets]
        )
        most = [rng.choice([width, min(width, t // 2), min(width, t // 2)]) for t in input_lengths]
        lengths = torch.tensor([rng.choice([int(n), rng.randint(0, n)]) for n in most])
        self.valid = targets + (targets >= blank), input_lengths, lengths
        self.padded = torch.arange(frames)[:, None] >= input_lengths
        self.x[self.padded] = self.direction[self.padded] = math.nan
        self.valid[0][torch.arange(width) >= lengths[:, None]] = rng.choice(BAD_INTEGERS)

        self.given, self.bad = [t.clone() for t in self.valid], None
        if rng.random() < 0.25:
            self.bad = i = rng.randrange(count)
            kind = rng.choice([0, 1] if self.form == "concatenated" else [0, 1, 2])
            kind = kind if kind or (lengths[i] and input_lengths[i]) else 1
            place = i if kind else (i, rng.randrange(lengths[i]))
            too_large = [classes, frames + 1, width + 1][kind]
            self.given[kind][place] = rng.choice([too_large, rng.choice(BAD_INTEGERS)])

    def run(self, x, v, targets, *lengths):
        """The loss alone, then with the gradient, and the derivatives of those two along v."""
        if self.form == "concatenated":
            counted = torch.arange(targets.shape[1], device=x.device) < lengths[1][:, None]
            targets = targets[counted]

        def f(x, loss=self.loss):
            loss = functools.partial(loss, **self.options)
            loss = vmap(loss, (1, 0, 0, 0)) if self.form == "vmap" else loss
            return loss(self.laid_out(x), targets, *lengths)

        def with_gradient(x):
            losses, pullback = vjp(f, x)
            weights = torch.linspace(0.5, 1, losses.numel(), dtype=torch.double, device=x.device)
            return losses, pullback(weights.to(losses).view_as(losses))[0]

        (losses, gradient), (slopes, product) = jvp(with_gradient, (x,), (v,))
        alone = f(x, FUSED if self.loss is FUSED else batchrules.ctc_loss)
        return alone, losses, slopes, gradient, product

    def laid_out(self, x):
        """With its dims in any order, and perhaps with gaps, which a copy to a GPU would close."""
        stored = torch.stack([x.permute(self.order)] * self.step, 1)
        return stored[:, 0].movedim((0, 1, 2), self.order)

    def check(self, got):
        expected = self.run(self.x.double(), self.direction.double(), *self.valid)
        sound = torch.arange(self.x.shape[1]) != (-1 if self.bad is None else self.bad)
        frames, exact = len(self.x), self.x.dtype == torch.float64
        # The float32 log_softmax of other devices errs in every frame.
        tolerance = 1e-10 if exact else 1e-5 * (frames**0.5 if self.loss is FUSED else 1)
        for ours, theirs in zip(got[:3], expected[:3], strict=True):
            close(
                ours.double(),
                theirs.where(sound if ours.dim() else sound.all(), math.nan),
                tolerance * frames**0.5,
            )
        rounding = 0 if self.x.itemsize > 2 else torch.finfo(self.x.dtype).eps
        for ours, theirs in zip(got[3:], expected[3:], strict=True):
            close(ours[:, sound].double(), theirs[:, sound], tolerance + rounding)
            assert ours[~sound & ~self.padded].isnan().all()
        if self.bad is None and self.form != "vmap" and self.x.numel():
            x = self.x.double().log_softmax(-1) if self.loss is FUSED else self.x.double()
            with batchrules.disabled():
                losses = F.ctc_loss(x, *self.valid, **self.options)
            close(got[0].double(), losses, tolerance)


def check_block(run, block, count, *largest):
    """`largest` is the most of N, T, S and C."""
    for seed in range(block * count, (block + 1) * count):
        print("seed", seed)
        torch.manual_seed(seed)
        draw = Draw(random.Random(seed), *largest)
        draw.check(run(draw.run, draw.x, draw.direction, *draw.given))


@pytest.mark.slow
@pytest.mark.parametrize("block", range(BLOCKS))
def test_small_calls_match_under_the_interpreter(runner, monkeypatch, block):
    threads = dict.fromkeys(DTYPES, (4, 8) if block % 2 else (4,))
    monkeypatch.setattr("batchrules._ops.ctc.triton_ops.ops.BLOCKS", threads)
    check_block(runner(torch.device("cpu")), block, 4, 3, 11, 6, 8)


@pytest.mark.parametrize("block", range(BLOCKS))
def test_large_calls_match_on_a_gpu(gpu, runner, block):
    check_block(runner(gpu), block, 25, 12, 700, 300, 400)
