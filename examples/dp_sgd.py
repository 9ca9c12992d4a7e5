"""Training with differential privacy (DP-SGD), alone or under torchrun, shared by the examples."""

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from opacus.accountants import PRVAccountant
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from tqdm import trange

import batchrules


class SampledGaussian:
    """The sampled Gaussian mechanism. Each call is one step for the accountant.

    `records` is a named tuple of tensors with the records in dim 0, and `loss_fn(params, record)`
    is the loss of one. Every process draws the same batch and works on its own share of it.
    """

    def __init__(
        self,
        loss_fn: Callable[[dict[str, Tensor], Any], Tensor],
        params: dict[str, Tensor],
        records: Any,
        batch: int,
        max_norm: float,
        noise: float,
        seed: int,
        chunk_size: int,
    ) -> None:
        self.params, self.records, self.expected_batch = params, records, batch
        self.sample_rate = batch / len(records[0])
        self.noise_multiplier, self.noise_std = noise, noise * max_norm
        # NumPy's generators use all 128 bits of a secret seed; torch's keeps 32.
        self.sampling_rng, self.noise_rng = np.random.default_rng(seed).spawn(2)
        self.clipped_sum = batchrules.clipped_grad(loss_fn, max_norm, chunk_size)

    def __call__(self) -> Tensor:
        """The gradient of all parameters, as one vector that is safe to release."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # Poisson sampling, which the accountant assumes: each record tosses its own coin.
        chosen = np.flatnonzero(self.sampling_rng.random(len(self.records[0])) < self.sample_rate)
        rows = torch.from_numpy(chosen[chosen % world == rank])
        share = self.records._make(part[rows] for part in self.records)
        # Its norms and losses are not private, so they go no further.
        total = parameters_to_vector(self.clipped_sum(self.params, share).grads.values())
        if rank == 0:  # once, however many processes there are, and even for an empty batch
            for part in total.split(1 << 20):  # as NumPy's noise takes 8 bytes for each number
                part += torch.from_numpy(self.noise_rng.normal(0, self.noise_std, len(part)))
        if world > 1:
            dist.all_reduce(total)
        return total.div_(self.expected_batch)  # the size of the batch that was drawn is private


def add_options(parser: argparse.ArgumentParser, batch: int, steps: int) -> None:
    parser.add_argument("--batch", type=int, default=batch, help="expected batch size")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--noise", type=float, default=1.0, help="noise multiplier")
    parser.add_argument("--max-norm", type=float, default=1.0, help="clipping norm")
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument(
        "--seed", type=int, help="repeat a run; whoever knows it can undo the noise"
    )


def check_options(
    parser: argparse.ArgumentParser, args: argparse.Namespace, records: int, *positive: str
) -> None:
    """`positive` names options of the caller's own, which must be that if they are given."""
    for name in ("batch", "steps", "noise", "max_norm", "delta", *positive):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive and finite")
    if args.seed is not None and args.seed < 0:
        parser.error("--seed must not be negative")
    if args.batch > records:
        parser.error(f"--batch must be at most the number of lines, which is {records}")
    if args.delta * records >= 1:
        parser.error(f"--delta must be less than 1 / {records}, as there are so many lines")


@contextlib.contextmanager
def processes() -> Iterator[None]:
    """A block in which the processes that torchrun has started, if any, work together."""
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    torch.manual_seed(0)  # every process starts from the same weights, which are no secret
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def is_leader() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def shared_seed(seed: int | None) -> int:
    """The leader's, which comes from the operating system if none is given."""
    seeds = [np.random.SeedSequence(seed).entropy]
    if dist.is_initialized():
        dist.broadcast_object_list(seeds)
    return seeds[0]


def train(gradient: SampledGaussian, steps: int, lr: float, delta: float) -> float:
    """Train the parameters in place, and return the epsilon spent."""
    accountant = PRVAccountant()
    for _ in range(steps):
        accountant.step(
            noise_multiplier=gradient.noise_multiplier, sample_rate=gradient.sample_rate
        )
    epsilon = accountant.get_epsilon(delta)  # first, so that a failure here loses no training
    params = list(gradient.params.values())
    optimizer = torch.optim.Adam(params, lr=lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc="Private training", unit="step", disable=not is_leader()):
        parts = gradient().split([param.numel() for param in params])
        for param, part in zip(params, parts, strict=True):
            param.grad = part.view_as(param)
        optimizer.step()
        schedule.step()
    return epsilon


def report(epsilon: float, args: argparse.Namespace) -> None:
    print(f"Privacy spent: epsilon = {epsilon:.2f} at delta = {args.delta:g}.")
    if args.seed is not None:
        print("That holds only while --seed stays secret and cannot be guessed.")
