"""Times the rules that write through a view, an index or a mask.

With results of 4 MB and up, the target is twice the time of a fill and a copy of the result. With
small ones, what counts is the overhead beside stock's rules.
"""

import argparse
import contextlib
import functools
import warnings
from typing import Any

import torch
from timing import best_times, print_header, print_row

import batchrules

aten = torch.ops.aten


def cases(batch: int, n: int) -> dict[str, tuple[Any, ...]]:
    """Each is `(fn, *batched tensors)`, with a result of shape (batch, n, n)."""
    x = torch.randn(batch, n, n)
    row, half, mask = x[:, 0].clone(), x[:, : n // 2].clone(), x > 0
    index = x.flatten(1).argsort()[:, : n * n // 16].clone()
    values, chosen = x.flatten(1).gather(1, index), x[:, mask[0]]
    leaf = x.clone().requires_grad_()

    def unfolded(dim: int, size: int, step: int) -> tuple[Any, ...]:
        windows = x.unfold(dim + 1, size, step).contiguous()
        return lambda g: aten.unfold_backward(g, [n, n], dim, size, step), windows

    return {
        "select_backward": (lambda g: aten.select_backward(g, [n, n], 0, 1), row),
        "select_backward, last dim": (lambda g: aten.select_backward(g, [n, n], 1, 1), row),
        "slice_backward": (lambda g: aten.slice_backward(g, [n, n], 0, 0, n, 2), half),
        "diagonal_backward": (lambda g: aten.diagonal_backward(g, [n, n], 0, 0, 1), row),
        "unfold_backward, size 4, step 4": unfolded(1, 4, 4),
        "unfold_backward, size 4, step 2": unfolded(1, 4, 2),
        "unfold_backward, size 4, step 2, first dim": unfolded(0, 4, 2),
        "unfold_backward, size 3, step 1": unfolded(1, 3, 1),
        "unfold_backward, half overlap": unfolded(1, n // 2, n // 4),
        "select_scatter": (lambda x, s: x.select_scatter(s, 0, 1), x, row),
        "slice_scatter": (lambda x, s: x.slice_scatter(s, 0, 0, n, 2), x, half),
        "slice_scatter, shared self": (lambda s: x[0].slice_scatter(s, 0, 0, n, 2), half),
        "as_strided_scatter": (lambda x, s: x.as_strided_scatter(s, [n], [n + 1]), x, row),
        "masked_scatter": (torch.masked_scatter, x, mask, x.clone()),
        "masked_scatter, under autograd": (torch.masked_scatter, x, mask, leaf),
        "masked_scatter, shared mask": (lambda x, s: x.masked_scatter(mask[0], s), x, chosen),
        "masked_scatter_backward": (lambda *a: aten.masked_scatter_backward(*a, [n, n]), x, mask),
        "masked_select_backward": (lambda g: aten.masked_select_backward(g, x[0], mask[0]), chosen),
        "put, 1 element in 16": (torch.put, x, index, values),
    }


def fill_and_copy(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like).fill_(1).copy_(like)


def report(batch: int, n: int, rounds: int) -> None:
    runs = {k: functools.partial(torch.vmap(fn), *xs) for k, (fn, *xs) in cases(batch, n).items()}
    floor = functools.partial(fill_and_copy, torch.randn(batch, n, n))
    working = {}
    with batchrules.disabled():
        for name, run in runs.items():
            with contextlib.suppress(RuntimeError):
                run()
                working[name] = run
    ours, stock = [], []
    for _ in range(rounds):
        ours.append(best_times(runs | {"floor": floor}, seconds=0, min_rounds=3))
        with batchrules.disabled():
            stock.append(best_times(working, seconds=0, min_rounds=2))

    unit = min(times["floor"] for times in ours)
    print(f"\nResult ({batch}, {n}, {n}) float32. A fill and a copy take {unit * 1e6:.0f} µs.\n")
    print_header("op", "ours µs", "ours / fill and copy", "stock / ours")
    for name in runs:
        seconds = min(times[name] for times in ours)
        gain = f"{min(t[name] for t in stock) / seconds:.2f}" if name in working else "raises"
        print_row((name, f"{seconds * 1e6:.0f}", f"{seconds / unit:.2f}", gain))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 128, 256], metavar="N")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    for n in args.sizes:
        report(64, n, args.rounds)


if __name__ == "__main__":
    main()
