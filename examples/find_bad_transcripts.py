"""Find wrong transcripts in a training set by the size of their gradients.

Trains a small CTC reader on lines of handwritten digits, a few of them with corrupted transcripts.
A line whose transcript is wrong keeps pulling on the weights, so its gradient norm stands out.
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from digit_lines import BLANK, MAX_DIGITS, STRIDE, WIDTH, Lines, Reader, make_lines, train
from matplotlib.figure import Figure
from torch import Tensor
from torch.func import functional_call, grad, vmap
from tqdm import trange

import batchrules  # noqa: F401 - without it, vmap raises on transcripts of unequal length


def norms_by_vmap(reader: Reader, lines: Lines) -> Tensor:
    """Each line's gradient norm, in plain torch.func."""

    def loss(params: dict[str, Tensor], line: Lines) -> Tensor:
        log_probs = functional_call(reader, params, line.images)
        frames = line.widths // STRIDE
        return F.ctc_loss(log_probs, line.labels, frames, line.lengths, BLANK, reduction="sum")

    def norm(line: Lines) -> Tensor:
        grads = grad(loss)(params, line)
        return torch.stack([g.norm() for g in grads.values()]).norm()

    params = {name: param.detach() for name, param in reader.named_parameters()}
    return vmap(norm, chunk_size=128)(lines)


def norms_by_loop(reader: Reader, lines: Lines) -> Tensor:
    """The same, as stock torch must do it: one backward pass for each line."""
    params, norms = list(reader.parameters()), []
    for image, width, labels, length in zip(*lines, strict=True):
        loss = F.ctc_loss(reader(image), labels[:length], width // STRIDE, length, BLANK, "sum")
        norms.append(torch.stack([g.norm() for g in torch.autograd.grad(loss, params)]).norm())
    return torch.stack(norms)


def corrupt(lines: Lines, count: int) -> Tensor:
    """Change, drop or add one digit in each of `count` transcripts. Returns a mask of them."""
    rng = random.Random(0)
    corrupted = torch.zeros(len(lines.labels), dtype=torch.bool)
    for line in rng.sample(range(len(corrupted)), count):
        digits = lines.labels[line, : lines.lengths[line]].tolist()
        at = rng.randrange(len(digits))
        other = (digits[at] + rng.randrange(1, 10)) % 10
        typos = [[other], [], [digits[at], other]]
        digits[at : at + 1] = rng.choice(typos if len(digits) < MAX_DIGITS else typos[:2])
        lines.labels[line] = torch.tensor(digits + [-1] * (MAX_DIGITS - len(digits)))
        lines.lengths[line], corrupted[line] = len(digits), True
    return corrupted


def race(*runs: Callable[[], Tensor]) -> list[tuple[float, Tensor]]:
    """The best time of each, with its result, over three rounds in which they take turns."""

    def timed(run: Callable[[], Tensor]) -> tuple[float, Tensor]:
        start = time.perf_counter()
        result = run()
        return time.perf_counter() - start, result

    rounds = [[timed(run) for run in runs] for _ in trange(3, desc="Timing", unit="round")]
    return [min(tries, key=lambda pair: pair[0]) for tries in zip(*rounds, strict=True)]


def draw(reader: Reader, lines: Lines, norms: Tensor, corrupted: Tensor) -> Figure:
    """The top suspects, beside the ranking of all lines."""
    red, grey = "#c62828", "#607080"
    order = norms.argsort(descending=True)
    top = order[:12]
    suspects = lines.take(top)
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    table, ranking = figure.subplots(1, 2, width_ratios=(3, 2))

    table.set(xlim=(0, WIDTH + 76), ylim=(11 * len(top), -8), title="The top suspects")
    table.set_axis_off()
    columns = {"transcript": WIDTH + 4, "reader sees": WIDTH + 32, "norm": WIDTH + 60}
    for heading, x in {"line": 0, **columns}.items():
        table.text(x, -3, heading, weight="bold")
    rows = zip(top, suspects.transcripts(), reader.read(suspects), strict=True)
    for row, (line, transcript, reading) in enumerate(rows):
        y, width = 11 * row, int(lines.widths[line])
        image = lines.images[line, :, :width].numpy()
        table.imshow(image, cmap="gray_r", interpolation="bicubic", extent=(0, width, y + 8, y))
        colors = red if corrupted[line] else grey, "black", "black"
        cells = transcript, reading, f"{norms[line]:.0f}"
        for x, text, color in zip(columns.values(), cells, colors, strict=True):
            table.text(x, y + 4, text, color=color, family="monospace", size=13, va="center")

    ranks = torch.arange(1, len(order) + 1)
    for label, color, mask in ("correct", grey, ~corrupted), ("corrupted", red, corrupted):
        ranking.loglog(ranks[mask[order]], norms[order][mask[order]], ".", c=color, label=label)
    ranking.set(title=f"All {len(order):,} lines", xlabel="rank", ylabel="gradient norm")
    ranking.legend(title="transcript", loc="lower left")
    ranking.spines[["top", "right"]].set_visible(False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=8000, help="size of the training set")
    parser.add_argument("--corrupt", type=int, default=20, help="how many transcripts to corrupt")
    parser.add_argument("--steps", type=int, default=1200, help="training steps")
    parser.add_argument("--picture", type=Path, default=Path("bad_transcripts.png"))
    args = parser.parse_args(argv)
    if not 0 < args.corrupt <= args.lines or args.steps < 1:
        parser.error("--corrupt must be from 1 to --lines, and --steps at least 1")
    if not args.picture.parent.is_dir():
        parser.error(f"--picture: there is no folder {args.picture.parent}")

    lines = make_lines(args.lines)
    corrupted = corrupt(lines, args.corrupt)
    print(f"{args.lines:,} lines of handwritten digits, {args.corrupt} with a wrong transcript.")

    torch.manual_seed(0)
    reader = Reader()
    train(reader, lines, args.steps)
    accuracy = reader.accuracy(make_lines(500, held_out=True))
    print(f"The reader gets {accuracy:.0%} of unseen lines exactly right.\n")

    (fast, norms), (slow, expected) = race(
        lambda: norms_by_vmap(reader, lines), lambda: norms_by_loop(reader, lines)
    )
    difference = (norms - expected).abs().max() / expected.max()
    print(f"One gradient for each line (best of three runs, threads: {torch.get_num_threads()})")
    print(f"  loop over stock torch       {slow:6.2f} s")
    print(f"  vmap(grad) with batchrules  {fast:6.2f} s   {slow / fast:.1f} times as fast")
    print(f"  The norms differ by at most {difference:.0e} of the largest.\n")

    found = corrupted[norms.topk(args.corrupt).indices].sum()
    print(f"Found {found} of the {args.corrupt} wrong transcripts in the top {args.corrupt} norms.")
    draw(reader, lines, norms, corrupted).savefig(args.picture, dpi=110)
    print(f"Picture of the top suspects: {args.picture}")


if __name__ == "__main__":
    main()
