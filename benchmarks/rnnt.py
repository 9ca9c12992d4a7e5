"""The transducer loss and its gradient against a floor, `logits.log_softmax(-1).exp()`.

python benchmarks/rnnt.py [speed] [variants] [memory] [huge]
python benchmarks/rnnt.py speed --device cuda [--seconds S]

`huge` checks a tensor of more than 2^31 logits and needs 10 GB, so it runs only when named.
"""

import argparse
import functools
import subprocess
import sys
from pathlib import Path

import torch
from timing import best_times, print_header, print_row, process_bytes
from torch.func import grad, jvp, vmap

from batchrules import rnnt_loss

Shape = tuple[int, int, int, int]  # N, T, U, V
# The most time that each may take, in floors.
TARGETS = {(16, 150, 40, 28): 1.5, (8, 150, 20, 1024): 1.0, (4, 400, 80, 256): 1.0}
ODD_SHAPES = [(1, 50, 10, 29), (256, 12, 3, 5), (2, 20, 300, 33), (2, 60, 15, 16001)]


def full_batch(shape: Shape, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
    """With no padding, which would be skipped."""
    batch, frames, width, classes = shape
    torch.manual_seed(0)
    logits = torch.randn(batch, frames, width + 1, classes, dtype=dtype)
    targets = torch.randint(classes - 1, (batch, width))
    return logits, targets, torch.full((batch,), frames), torch.full((batch,), width)


def floor(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).exp()


def step(logits: torch.Tensor, *rest: torch.Tensor, **options: object) -> torch.Tensor:
    logits = logits.detach().requires_grad_()
    return torch.autograd.grad(rnnt_loss(logits, *rest, **options), logits)[0]


def speed(device: str, seconds: float) -> None:
    print_header("N, T, U, V", "floor, ms", "ours, ms", "ours / floor", "target")
    for shape in [*TARGETS, *ODD_SHAPES]:
        batch = [tensor.to(device) for tensor in full_batch(shape)]
        runs = {
            "floor": functools.partial(floor, batch[0]),
            "ours": functools.partial(step, *batch),
        }
        times = best_times(runs, seconds)
        cells = [f"{1e3 * time:.2f}" for time in times.values()]
        target = TARGETS.get(shape, "") if device == "cpu" else ""
        print_row([shape, *cells, f"{times['ours'] / times['floor']:.2f}", target])


def variant_times(shape: Shape) -> dict[str, float]:
    logits, *rest = full_batch(shape)
    narrow, log_probs, direction = (
        logits.bfloat16(),
        logits.log_softmax(-1),
        torch.randn_like(logits),
    )
    loss = lambda x: rnnt_loss(x, *rest)
    return best_times(
        {
            "floor": lambda: floor(logits),
            "loss alone": lambda: loss(logits),
            "vmap(grad)": lambda: vmap(grad(rnnt_loss))(logits, *rest),
            "clamp": lambda: step(logits, *rest, clamp=0.1),
            "bfloat16": lambda: step(narrow, *rest),
            "not fused": lambda: step(log_probs, *rest, fused_log_softmax=False),
            "jvp": lambda: jvp(loss, (logits,), (direction,)),
            "jvp(grad)": lambda: jvp(grad(loss), (logits,), (direction,)),
        }
    )


def variants() -> None:
    """In floors."""
    for i, shape in enumerate(TARGETS):
        times = variant_times(shape)
        unit = times.pop("floor")
        if i == 0:
            print_header("N, T, U, V", *times)
        print_row([shape, *(f"{time / unit:.2f}" for time in times.values())])


def memory() -> None:
    """Each case runs in a process of its own, whose peak memory it then owns."""
    print_header("N, T, U, V", "dtype", "gradient, MB", "added memory, MB", "rest, bytes per node")
    for shape in TARGETS:
        for dtype in (torch.float32, torch.bfloat16):
            code = f"import torch, rnnt; rnnt.memory_row({shape}, {dtype})"
            subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def memory_row(shape: Shape, dtype: torch.dtype) -> None:
    torch.set_num_threads(1)
    step(*full_batch((2, 20, 20, 20), dtype))  # loads the code
    batch = full_batch(shape, dtype)
    before = process_bytes("VmRSS")
    gradient = step(*batch)
    added = process_bytes("VmHWM") - before
    rest = (added - gradient.nbytes) / gradient[..., 0].numel()
    print_row([shape, dtype, f"{gradient.nbytes / 1e6:.1f}", f"{added / 1e6:.1f}", f"{rest:.0f}"])


def huge() -> None:
    """Offsets pass 2^31 inside one utterance, and then between utterances."""
    print_header("N, T, U, V", "logits / 2^31", "loss error", "gradient error")
    for shape in [(1, 1100, 31, 65536), (18, 61, 31, 65536)]:
        batch, frames, width, classes = shape
        # All classes but these have probability 0, so a small problem gives the answer.
        used = torch.tensor([0, classes // 2, classes - 2, classes - 1])
        small, targets, *lengths = full_batch((batch, frames, width, 4), torch.bfloat16)
        logits = torch.full((batch, frames, width + 1, classes), -torch.inf, dtype=torch.bfloat16)
        logits[..., used] = small
        problems = (logits, used[targets], *lengths), (small, targets, *lengths)
        loss, expected_loss = (rnnt_loss(*problem, reduction="none") for problem in problems)
        gradient, expected = (step(*problem, reduction="sum") for problem in problems)
        torch.testing.assert_close(loss, expected_loss)
        torch.testing.assert_close(gradient[..., used], expected)
        errors = (loss - expected_loss).abs().max(), (gradient[..., used] - expected).abs().max()
        assert not gradient.index_fill_(-1, used, 0).view(torch.int64).any()
        print_row([shape, f"{logits.numel() / 2**31:.2f}", *(f"{error:.1e}" for error in errors)])
        del logits, problems, gradient


if __name__ == "__main__":
    tables = {table.__name__: table for table in (speed, variants, memory, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    parser.add_argument("--device", default="cpu", help="for speed")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each row of speed")
    args = parser.parse_args()
    tables["speed"] = functools.partial(speed, args.device, args.seconds)
    torch.set_num_threads(1)
    for name in args.tables or ["speed", "variants", "memory"]:
        tables[name]()
        print()
