"""Per-sample gradients of one bidirectional recurrent layer, across sizes.

python benchmarks/recurrent.py [--threads N] [KIND,HIDDEN,STEPS,BATCH ...]
"""

import argparse
from collections.abc import Callable

import torch
from timing import best_times, print_header, print_row
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import batchrules  # noqa: F401

SIZES = ["32,50,32", "64,400,16", "128,25,32", "128,100,4", "128,100,32", "256,100,16", "512,100,8"]
CASES = [f"{kind},{size}" for kind in ("LSTM", "GRU") for size in SIZES]


def contenders(kind: str, hidden: int, steps: int, batch: int) -> dict[str, Callable[[], object]]:
    """All but ours run outside transforms, and so on stock's kernels."""
    layer = getattr(nn, kind)(hidden, hidden, bidirectional=True, batch_first=True)
    params = {name: p.detach() for name, p in layer.named_parameters()}
    xs = torch.randn(batch, steps, hidden)

    def loss(params: dict[str, Tensor], x: Tensor) -> Tensor:
        return functional_call(layer, params, x)[0].square().sum()

    def backward(x: Tensor) -> tuple[Tensor, ...]:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(layer(x)[0].square().sum(), [x, *layer.parameters()])

    return {
        "ours": lambda: vmap(grad(loss, (0, 1)), (None, 0))(params, xs),
        "loop": lambda: [backward(x) for x in xs],
        "batched": lambda: backward(xs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, help="such as GRU,128,100,32")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    columns = ("ours", "loop", "batched", "loop / ours", "ours / batched")
    print_header("layer", "hidden", "steps", "batch", *columns)
    for case in args.cases:
        kind, *sizes = case.split(",")
        best = best_times(contenders(kind, *map(int, sizes)), seconds=1, min_rounds=3)
        ours, loop, batched = best.values()
        times = (f"{1e3 * seconds:,.1f} ms" for seconds in best.values())
        print_row([kind, *sizes, *times, f"{loop / ours:.2f}", f"{ours / batched:.2f}"])


if __name__ == "__main__":
    main()
