"""Time and peak memory of per_sample_grad and clipped_grad, beside vmap(grad) and a loop.

python benchmarks/per_sample.py [--batches 16,64] [--chunks 4,16]
"""

import argparse
import os
from collections.abc import Callable
from functools import partial

import torch
from models import peak_megabytes
from timing import best_times, print_header, print_row
from torch import Tensor
from torch.func import functional_call
from workloads import MELS, Transformer, Workload, transcribed

import batchrules

MAX_NORM = 1.0


def clipped_by_hand(work: Workload) -> dict[str, Tensor]:
    grads = work.by_vmap()
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)
    weights = (MAX_NORM / norms).clamp(max=1)
    return {name: torch.tensordot(weights, g, 1) for name, g in grads.items()}


def clipped_by_loop(work: Workload) -> dict[str, Tensor]:
    totals = {name: torch.zeros_like(p) for name, p in work.model.named_parameters()}
    for example in zip(*(x.split(1) for x in work.batch), strict=True):
        grads = work.summed(*example)
        weight = min(1, MAX_NORM / torch.nn.utils.get_total_norm(grads.values()).item())
        for name, g in grads.items():
            totals[name].add_(g, alpha=weight)
    return totals


def contenders(work: Workload, chunks: list[int]) -> dict[str, Callable[[], object]]:
    def loss(params: dict[str, Tensor], *example: Tensor) -> Tensor:
        model = lambda *inputs: functional_call(work.model, params, inputs)
        return work.loss(model, *(x[None] for x in example))

    args = dict(work.model.named_parameters()), *work.batch
    runs = {
        "vmap(grad)": work.by_vmap,
        "per_sample_grad": partial(batchrules.per_sample_grad(loss), *args),
        "vmap(grad), then clip": partial(clipped_by_hand, work),
        "loop, clipping each": partial(clipped_by_loop, work),
    }
    expected = clipped_by_loop(work)
    for chunk in chunks:
        run = partial(batchrules.clipped_grad(loss, MAX_NORM, chunk), *args)
        torch.testing.assert_close(run().grads, expected, rtol=1e-3, atol=1e-3)
        runs[f"clipped_grad, chunks of {chunk}"] = run
    return runs


def main() -> None:
    integers = lambda text: [int(number) for number in text.split(",")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=integers, default=[16, 64])
    parser.add_argument("--chunks", type=integers, default=[4, 16])
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler logs each start and stop
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Transformer(width=128, depth=4)
    columns = []
    for batch in args.batches:
        runs = contenders(transcribed(model, (batch, MELS, 100), labels=12), args.chunks)
        seconds = best_times(runs)
        peaks = {name: peak_megabytes("ours", run) for name, run in runs.items()}
        columns.append([f"{1e3 * seconds[name]:,.0f} ms ({peaks[name]:,.0f} MB)" for name in runs])
    print_header("method", *(f"batch of {batch}" for batch in args.batches))
    for row in zip(runs, *columns, strict=True):
        print_row(row)


if __name__ == "__main__":
    main()
