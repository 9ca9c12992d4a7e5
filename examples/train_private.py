"""Train the digit-line reader with differential privacy (DP-SGD).

Runs alone, or in several processes: torchrun --nproc-per-node 2 train_private.py.
What epsilon protects is one line, added to or removed from the training set.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from digit_lines import Lines, Reader, make_lines
from opacus.accountants import PRVAccountant
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from tqdm import trange

import batchrules


class PrivateGradient:
    """The sampled Gaussian mechanism. Each call is one step for the accountant.

    Every process draws the same batch and works on its own share of it.
    """

    def __init__(
        self, reader: Reader, lines: Lines, batch: int, max_norm: float, noise: float, seed: int
    ) -> None:
        self.lines, self.expected_batch = lines, batch
        self.sample_rate = batch / len(lines.images)
        self.noise_std = noise * max_norm
        self.params = dict(reader.named_parameters())
        # NumPy's generators use all 128 bits of a secret seed; torch's keeps 32.
        self.sampling_rng, self.noise_rng = np.random.default_rng(seed).spawn(2)
        self.clipped_sum = batchrules.clipped_grad(
            lambda params, line: reader.losses(params, line.take(None))[0], max_norm, chunk_size=128
        )

    def __call__(self) -> Tensor:
        """The gradient of all parameters, as one vector that is safe to release."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # Poisson sampling, which the accountant assumes: each line tosses its own coin.
        chosen = np.flatnonzero(self.sampling_rng.random(len(self.lines.images)) < self.sample_rate)
        share = self.lines.take(torch.from_numpy(chosen[chosen % world == rank]))
        # Its norms and losses are not private, so they go no further.
        total = parameters_to_vector(self.clipped_sum(self.params, share).grads.values())
        if rank == 0:  # once, however many processes there are, and even for an empty batch
            total += torch.from_numpy(self.noise_rng.normal(0, self.noise_std, len(total)))
        if world > 1:
            dist.all_reduce(total)
        return total / self.expected_batch  # the size of the batch that was drawn is private too


def train(reader: Reader, lines: Lines, args: argparse.Namespace, show: bool) -> float:
    """Train in place, and return the epsilon spent."""
    seed = [np.random.SeedSequence(args.seed).entropy]  # from the system if there is no --seed
    if dist.is_initialized():
        dist.broadcast_object_list(seed)
    gradient = PrivateGradient(reader, lines, args.batch, args.max_norm, args.noise, seed[0])
    params = list(reader.parameters())
    optimizer = torch.optim.Adam(params, lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    accountant = PRVAccountant()
    for _ in trange(args.steps, desc="Private training", unit="step", disable=not show):
        parts = gradient().split([param.numel() for param in params])
        for param, part in zip(params, parts, strict=True):
            param.grad = part.view_as(param)
        optimizer.step()
        schedule.step()
        accountant.step(noise_multiplier=args.noise, sample_rate=gradient.sample_rate)
    return accountant.get_epsilon(args.delta)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=20_000, help="size of the training set")
    parser.add_argument("--batch", type=int, default=256, help="expected batch size")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--noise", type=float, default=1.0, help="noise multiplier")
    parser.add_argument("--max-norm", type=float, default=1.0, help="clipping norm")
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument(
        "--seed", type=int, help="repeat a run; whoever knows it can undo the noise"
    )
    parser.add_argument("--save", type=Path, help="file for the trained weights")
    args = parser.parse_args(argv)
    for name in ("batch", "steps", "noise", "max_norm", "delta"):
        if not 0 < getattr(args, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be positive and finite")
    if args.batch > args.lines or args.delta * args.lines >= 1:
        parser.error("--batch must be at most --lines, and --delta less than 1 / --lines")
    if args.save and not args.save.parent.is_dir():
        parser.error(f"--save: there is no folder {args.save.parent}")

    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    leader = not dist.is_initialized() or dist.get_rank() == 0
    torch.manual_seed(0)  # every process starts from the same weights, which are no secret
    reader = Reader(channels=32)
    epsilon = train(reader, make_lines(args.lines), args, show=leader)
    if leader:
        accuracy = reader.accuracy(make_lines(500, held_out=True))
        print(f"The reader gets {accuracy:.0%} of unseen lines exactly right.")
        print(f"Privacy spent: epsilon = {epsilon:.2f} at delta = {args.delta:g}.")
        if args.seed is not None:
            print("That holds only while --seed stays secret and cannot be guessed.")
        if args.save:
            torch.save(reader.state_dict(), args.save)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
