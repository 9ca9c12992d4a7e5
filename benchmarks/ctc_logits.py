"""CTC from logits against the two steps that it replaces, `log_softmax` and `batchrules.ctc_loss`.

python benchmarks/ctc_logits.py [speed] [variants] [--device cuda] [--seconds 1] [--threads 1]
"""

import argparse
import functools
from collections.abc import Callable

import torch
from timing import best_times, print_header, print_row
from torch import Tensor
from torch.func import grad, jvp, vmap

from batchrules import ctc_loss

Shape = tuple[int, int, int, int]  # N, T, S, C
Loss = Callable[..., Tensor]
# The least speed-up that each must show, and so must any other shape show 1.
TARGETS = {(32, 150, 20, 5000): 3}
SHAPES = [
    *TARGETS,
    (16, 400, 80, 1024),
    (32, 250, 60, 128),
    (32, 500, 100, 29),
    (64, 50, 8, 11),
    (256, 30, 5, 5),
    (64, 200, 10, 2),
    (512, 9, 2, 16),
    (4096, 2, 1, 32),
    (1, 3000, 600, 32),
    (1, 20, 4, 10),
]
VARIANT_SHAPES = [(16, 100, 20, 2000), (32, 200, 40, 29), (256, 30, 5, 5)]


def fused(logits: Tensor, *rest: Tensor) -> Tensor:
    return ctc_loss(logits, *rest, fused_log_softmax=True)


def two_steps(logits: Tensor, *rest: Tensor) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return ctc_loss(logits.log_softmax(-1, dtype=dtype), *rest)


def full_batch(shape: Shape, device: str) -> tuple[Tensor, ...]:
    """With no padding, which only the fused loss would skip."""
    batch, frames, width, classes = shape
    torch.manual_seed(0)
    logits, targets = torch.randn(frames, batch, classes), torch.randint(1, classes, (batch, width))
    tensors = logits, targets, torch.full((batch,), frames), torch.full((batch,), width)
    return tuple(tensor.to(device) for tensor in tensors)


def step(loss: Loss, logits: Tensor, *rest: Tensor) -> Tensor:
    logits = logits.detach().requires_grad_()
    return torch.autograd.grad(loss(logits, *rest), logits)[0]


def times(case: Callable[[Loss], object], options: argparse.Namespace) -> tuple[float, float]:
    """Of the two steps, and of the fused loss."""
    contenders = {loss.__name__: functools.partial(case, loss) for loss in (two_steps, fused)}
    best = best_times(contenders, options.seconds)
    return best["two_steps"], best["fused"]


def speed_cases(shape: Shape, device: str) -> list[Callable[[Loss], object]]:
    logits, *rest = full_batch(shape, device)
    examples = logits.transpose(0, 1).contiguous()
    return [lambda loss: step(loss, logits, *rest), lambda loss: vmap(grad(loss))(examples, *rest)]


def speed(options: argparse.Namespace) -> None:
    """The loss and its gradient."""
    columns = ["two steps, ms", "fused, ms", "speed-up"]
    print_header("N, T, S, C", *columns, *(f"vmap(grad): {name}" for name in columns), "target")
    for shape in SHAPES:
        cells = []
        for case in speed_cases(shape, options.device):
            before, after = times(case, options)
            cells += [f"{1e3 * before:.3f}", f"{1e3 * after:.3f}", f"{before / after:.2f}"]
        print_row([shape, *cells, TARGETS.get(shape, 1)])


def variant_cases(shape: Shape, device: str) -> dict[str, Callable[[Loss], object]]:
    logits, *rest = full_batch(shape, device)
    direction, narrow, wide = torch.randn_like(logits), logits.bfloat16(), logits.double()
    batch_first = logits.transpose(0, 1).contiguous().transpose(0, 1)
    frames_last = logits.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    shared = logits[:, 0].contiguous()

    def hypotheses(loss: Loss) -> Loss:
        return lambda x, *rest: vmap(loss, (None, 0, 0, 0))(x, *rest).sum()

    return {
        "loss alone": lambda loss: loss(logits, *rest),
        "bfloat16": lambda loss: step(loss, narrow, *rest),
        "float64": lambda loss: step(loss, wide, *rest),
        "from (N, T, C)": lambda loss: step(loss, batch_first, *rest),
        "from (N, C, T)": lambda loss: step(loss, frames_last, *rest),
        "shared logits": lambda loss: step(hypotheses(loss), shared, *rest),
        "jvp": lambda loss: jvp(lambda x: loss(x, *rest), (logits,), (direction,)),
        "jvp(grad)": lambda loss: jvp(grad(lambda x: loss(x, *rest)), (logits,), (direction,)),
    }


def variants(options: argparse.Namespace) -> None:
    """Speed-ups."""
    for i, shape in enumerate(VARIANT_SHAPES):
        cases = variant_cases(shape, options.device)
        if i == 0:
            print_header("N, T, S, C", *cases)
        pairs = [times(case, options) for case in cases.values()]
        print_row([shape, *(f"{before / after:.2f}" for before, after in pairs)])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (speed, variants)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each comparison")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for name in arguments.tables or tables:
        tables[name](arguments)
        print()
