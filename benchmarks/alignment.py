"""Forced alignment against our CTC loss and gradient, and the memory that long recordings take.

python benchmarks/alignment.py [speed] [memory] [--device DEVICE] [--seconds S]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from ctc import ODD_SHAPES, SHAPES, Shape, ragged_batch
from timing import best_times, print_header, print_row, process_bytes

from batchrules import ctc_loss, forced_align

# Frames and labels: six minutes of speech, and an hour.
RECORDINGS = [(18_000, 5_000), (180_000, 50_000)]
CLASSES = 32
TIGHT = (16, 500, 450, 64)  # few frames to spare, so that most cells are out of reach


def times(shape: Shape, device: torch.device, seconds: float) -> dict[str, float]:
    """Each function gets contiguous scores in its own layout."""
    logits, *rest = (tensor.to(device) for tensor in ragged_batch(shape))
    log_probs = logits.log_softmax(-1)
    leaf = log_probs.transpose(0, 1).contiguous().requires_grad_()
    runs = {
        "gradient": lambda: torch.autograd.grad(ctc_loss(leaf, *rest), leaf),
        "align": lambda: forced_align(log_probs, *rest),
        "vmap": lambda: torch.vmap(forced_align)(log_probs, *rest),
    }
    return best_times(runs, seconds)


def speed(device: torch.device, seconds: float) -> None:
    print_header("N, T, S, C", "CTC gradient, ms", "forced_align, ms", "in vmap, ms", "ratio")
    for shape in [*SHAPES, *ODD_SHAPES, TIGHT] if device.type == "cpu" else SHAPES:
        best = times(shape, device, seconds)
        cells = [f"{1e3 * time:.3f}" for time in best.values()]
        print_row([shape, *cells, f"{best['align'] / best['gradient']:.2f}"])


def memory(device: torch.device, _: float) -> None:
    """Each case runs in a process of its own, whose peak memory it then owns."""
    print_header("frames", "labels", "seconds", "added memory, MB", "frames off the true path")
    for frames, labels in RECORDINGS:
        code = f"import alignment; alignment.memory_row({frames}, {labels}, '{device}')"
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def recording(frames: int, labels: int) -> tuple[torch.Tensor, ...]:
    """Scores, a target and its best path, which beats every other class by 0.001 in each frame.

    Over an hour, float32 sums of these scores are too coarse to see that.
    """
    target = torch.randint(1, CLASSES, (labels,))
    path = torch.zeros(frames, dtype=torch.long)
    path[2 * torch.randperm(frames // 2)[:labels].sort().values] = target
    log_probs = torch.full((frames, CLASSES), -3.001).scatter_(1, path[:, None], -3.0)
    return log_probs, target, path


def memory_row(frames: int, labels: int, device: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    forced_align(*(part.to(device) for part in recording(20, 5)[:2]))  # loads the code
    log_probs, target, path = (part.to(device) for part in recording(frames, labels))
    before = process_bytes("VmRSS") if path.is_cpu else torch.accelerator.memory_allocated(device)
    start = time.perf_counter()
    wrong = (forced_align(log_probs, target)[0] != path).sum().item()
    seconds = time.perf_counter() - start
    peak = process_bytes("VmHWM") if path.is_cpu else torch.accelerator.max_memory_allocated(device)
    print_row([frames, labels, f"{seconds:.2f}", f"{(peak - before) / 1e6:.0f}", wrong])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each row of speed")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(tables):
        parser.error(f"there is no table named {min(unknown)}")
    torch.set_num_threads(1)
    for name in args.tables or tables:
        tables[name](args.device, args.seconds)
        print()
