"""Train the digit-line reader with differential privacy (DP-SGD).

Runs alone, or in several processes: torchrun --nproc-per-node 2 train_private.py.
What epsilon protects is one line, added to or removed from the training set.
"""

import argparse
from pathlib import Path

import dp_sgd
import torch
from digit_lines import Lines, Reader, make_lines


class PrivateGradient(dp_sgd.SampledGaussian):
    """Of all the reader's parameters, with a line as one record."""

    def __init__(
        self, reader: Reader, lines: Lines, batch: int, max_norm: float, noise: float, seed: int
    ) -> None:
        loss_fn = lambda params, line: reader.losses(params, line.take(None))[0]
        params = dict(reader.named_parameters())
        super().__init__(loss_fn, params, lines, batch, max_norm, noise, seed, chunk_size=128)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=20_000, help="size of the training set")
    dp_sgd.add_options(parser, batch=256, steps=400)
    parser.add_argument("--save", type=Path, help="file for the trained weights")
    args = parser.parse_args(argv)
    dp_sgd.check_options(parser, args, args.lines, "lines")
    if args.save and not args.save.parent.is_dir():
        parser.error(f"--save: there is no folder {args.save.parent}")

    with dp_sgd.processes():
        reader, lines = Reader(channels=32), make_lines(args.lines)
        seed = dp_sgd.shared_seed(args.seed)
        gradient = PrivateGradient(reader, lines, args.batch, args.max_norm, args.noise, seed)
        epsilon = dp_sgd.train(gradient, args.steps, lr=0.01, delta=args.delta)
        if dp_sgd.is_leader():
            accuracy = reader.accuracy(make_lines(500, held_out=True))
            print(f"The reader gets {accuracy:.0%} of unseen lines exactly right.")
            dp_sgd.report(epsilon, args)
            if args.save:
                torch.save(reader.state_dict(), args.save)


if __name__ == "__main__":
    main()
