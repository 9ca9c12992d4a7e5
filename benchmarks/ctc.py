"""Per-sample CTC gradients against stock torch, a floor, and optax.

python benchmarks/ctc.py [speed] [odd] [optax] [threads] [derivatives] [long] [--plot FILE]
python benchmarks/ctc.py --device cuda [--seconds S]
"""

import argparse
import functools
import subprocess
import sys
import time

import torch
import torch.nn.functional as F
from ctc_device import compare_routes
from timing import best_times, print_header, print_row, process_bytes
from torch.func import grad, jacrev, jvp, vmap

import batchrules

Shape = tuple[int, int, int, int]  # batch, T, S, C
SHAPES = [
    (16, 50, 30, 20),
    (256, 32, 10, 96),
    (32, 150, 40, 28),
    (16, 800, 200, 32),
    (32, 150, 20, 5000),
]
ODD_SHAPES = [
    (1, 150, 40, 28),
    (3, 77, 17, 11),
    (2, 401, 97, 61),
    (512, 9, 2, 5),
    (64, 300, 3, 7),
    (16, 1000, 5, 32),
    (33, 1500, 4, 13),
    (7, 333, 49, 1025),
    (5, 1500, 333, 29),
]


def ragged_batch(shape: Shape) -> tuple[torch.Tensor, ...]:
    """Logits (batch, T, C), targets, and lengths that run from all to half of their size."""
    batch, frames, width, classes = shape
    torch.manual_seed(0)
    targets = torch.randint(1, classes, (batch, width))
    fraction = torch.linspace(1, 0.5, batch)
    input_lengths, target_lengths = ((fraction * size).ceil().long() for size in (frames, width))
    return torch.randn(batch, frames, classes), targets, input_lengths, target_lengths


def stock_step(log_probs: torch.Tensor, *rest: torch.Tensor) -> object:
    """One ordinary batched forward and backward, on (T, N, C)."""
    return torch.autograd.grad(F.ctc_loss(log_probs, *rest), log_probs)


def speed(shapes: list[Shape]) -> dict[Shape, dict[str, float]]:
    """The floor is an empty vmap(grad), and one pass over the scores."""
    print_header(
        "batch, T, S, C", "stock, ms", "floor, ms", "ours, ms", "stock / ours",
        "ns per cell",
    )  # fmt: skip
    results = {}
    for shape in shapes:
        logits, *rest = ragged_batch(shape)
        log_probs = logits.log_softmax(-1)
        time_major = log_probs.transpose(0, 1).contiguous().requires_grad_()
        tiny_sum, tiny = vmap(grad(torch.sum)), torch.randn(shape[0], 2)
        t = results[shape] = best_times(
            {
                "ours": functools.partial(vmap(grad(F.ctc_loss)), log_probs, *rest),
                "stock": functools.partial(stock_step, time_major, *rest),
                "floor": lambda f=tiny_sum, x=tiny, y=log_probs: (f(x), y.exp()),
            }
        )
        cells = int((rest[1] * (2 * rest[2] + 1)).sum())
        milliseconds = [f"{1e3 * x:.2f}" for x in (t["stock"], t["floor"], t["ours"])]
        ratio, per_cell = t["stock"] / t["ours"], 1e9 * t["ours"] / cells
        print_row([str(shape)[1:-1], *milliseconds, f"{ratio:.1f}", f"{per_cell:.2f}"])
    return results


def optax() -> dict[Shape, dict[str, float]]:
    """From logits, against jit(vmap(grad(optax.ctc_loss))). XLA uses all the cores it may."""
    import jax
    import optax

    def theirs(logits, frame_padding, labels, label_padding):
        example = (x[None] for x in (logits, frame_padding, labels, label_padding))
        return optax.ctc_loss(*example)[0]

    def ours(logits: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        return batchrules.ctc_loss(logits, *rest, reduction="sum", fused_log_softmax=True)

    def stock(logits: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        return F.ctc_loss(logits.log_softmax(-1), *rest, reduction="sum")

    print_header("batch, T, S, C", "stock / ours", "optax / ours")
    results = {}
    for shape in SHAPES:
        logits, targets, input_lengths, target_lengths = batch = ragged_batch(shape)
        frame_padding = (torch.arange(shape[1]) >= input_lengths[:, None]).float()
        label_padding = (torch.arange(shape[2]) >= target_lengths[:, None]).float()
        tensors = logits, frame_padding, targets.int(), label_padding
        peer = functools.partial(
            jax.jit(jax.vmap(jax.grad(theirs))), *(jax.numpy.asarray(x.numpy()) for x in tensors)
        )
        mine = functools.partial(vmap(grad(ours)), *batch)
        possible = mine().isfinite().all(2).all(1)
        torch.testing.assert_close(
            torch.from_dlpack(peer())[possible], mine()[possible], atol=1e-2, rtol=0
        )
        leaf = logits.transpose(0, 1).contiguous().requires_grad_()
        t = results[shape] = best_times(
            {
                "ours": mine,
                "optax": lambda peer=peer: peer().block_until_ready(),
                "stock": lambda x=leaf, rest=batch[1:]: torch.autograd.grad(stock(x, *rest), x),
            }
        )
        ratios = (f"{t[name] / t['ours']:.1f}" for name in ("stock", "optax"))
        print_row([str(shape)[1:-1], *ratios])
    return results


def threads() -> None:
    def run(count: int, *batch: torch.Tensor) -> None:
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        vmap(grad(F.ctc_loss))(*batch)

    print_header("batch, T, S, C", "one thread / two")
    for shape in SHAPES[1:]:
        logits, *rest = ragged_batch(shape)
        batch = logits.log_softmax(-1), *rest
        t = best_times({str(n): functools.partial(run, n, *batch) for n in (1, 2)})
        print_row([str(shape)[1:-1], f"{t['1'] / t['2']:.2f}"])
    torch.set_num_threads(1)


def derivatives() -> None:
    """The loss alone and a Hessian-vector product, in gradients; then a Jacobian."""
    print_header("batch, T, S, C", "loss alone", "jvp(grad)", "grad(grad)")
    for shape in SHAPES:
        logits, *rest = ragged_batch(shape)
        x = logits.log_softmax(-1).transpose(0, 1).contiguous()
        v = torch.randn_like(x)

        def loss(x: torch.Tensor, rest: list[torch.Tensor] = rest) -> torch.Tensor:
            return batchrules.ctc_loss(x, *rest, zero_infinity=True)

        def reverse_twice(x: torch.Tensor = x, v: torch.Tensor = v) -> object:
            return torch.func.vjp(grad(loss), x)[1](v)

        t = best_times(
            {
                "gradient": functools.partial(grad(loss), x),
                "loss": functools.partial(loss, x),
                "jvp": functools.partial(jvp, grad(loss), (x,), (v,)),
                "vjp": reverse_twice,
            }
        )
        ratios = (f"{t[name] / t['gradient']:.2f}" for name in ("loss", "jvp", "vjp"))
        print_row([str(shape)[1:-1], *ratios])

    logits, *rest = ragged_batch((32, 150, 40, 28))
    x = logits.log_softmax(-1).transpose(0, 1).contiguous()
    jacobian = jacrev(lambda x: F.ctc_loss(x, *rest, reduction="none"))
    t = best_times(
        {"ours": lambda: jacobian(x), "stock": lambda: batchrules.disabled()(jacobian)(x)}
    )
    print(
        f"\njacrev of 32 losses: {1e3 * t['ours']:.1f} ms, stock {1e3 * t['stock']:.0f} ms, "
        f"{t['stock'] / t['ours']:.0f} times"
    )


def long() -> None:
    """Each size runs in a process of its own, whose peak memory it then owns."""
    print_header("T", "S", "seconds", "ns per cell", "added memory, MB")
    for frames in (12_500, 25_000, 50_000, 100_000):
        subprocess.run([sys.executable, __file__, "--frames", str(frames)], check=True)


def one_long_utterance(frames: int) -> None:
    logits, targets, *_ = ragged_batch((1, frames, frames * 4 // 25, 32))
    gradient = grad(lambda x, y: F.ctc_loss(x, y, [len(x)], [len(y)]))
    log_probs, length = logits[0].log_softmax(-1), targets.shape[1]
    gradient(log_probs[:9], targets[0, :2])  # loads what torch.func imports lazily
    before = process_bytes("VmRSS")
    start = time.perf_counter()
    assert gradient(log_probs, targets[0]).isfinite().all()
    seconds = time.perf_counter() - start
    added = process_bytes("VmHWM") - before
    per_cell = 1e9 * seconds / (frames * (2 * length + 1))
    print_row([f"{frames:,}", f"{length:,}", f"{seconds:.2f}", f"{per_cell:.2f}", added // 10**6])


def plot(results: dict[Shape, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    bars = {
        "stock": "stock torch, one batched backward",
        "optax": "optax, jitted",
        "ours": "batchrules",
    }
    for k, ((name, label), colour) in enumerate(
        zip(bars.items(), ("0.7", "C1", "C0"), strict=True)
    ):
        heights = [t["stock"] / t[name] for t in results.values()]
        places = [i + 0.27 * (k - 1) for i in range(len(results))]
        axes.bar_label(axes.bar(places, heights, 0.27, label=label, color=colour), fmt="%.1f")
    axes.set_xticks(range(len(results)), [str(shape)[1:-1] for shape in results])
    axes.set(xlabel="batch, T, S, C", ylabel="times the speed of stock")
    axes.set_title("Per-sample CTC gradients from logits")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parts = {
        "speed": lambda: speed(SHAPES),
        "odd": lambda: speed(ODD_SHAPES),
        "optax": optax,
        "threads": threads,
        "derivatives": derivatives,
        "long": long,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(parts)}")
    parser.add_argument("--plot", metavar="FILE", help="draw the optax comparison")
    parser.add_argument("--frames", type=int, help="time one utterance of this length")
    parser.add_argument("--device", help="compare the routes of this device with torch's kernels")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each row of that table")
    args = parser.parse_args()
    if args.device and args.parts:
        parser.error("--device has one table, and takes no part")
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    torch.set_num_threads(1)
    if args.device:
        batches = {shape: ragged_batch(shape) for shape in SHAPES}
        return compare_routes(batches, torch.device(args.device), args.seconds)
    if args.frames:
        return one_long_utterance(args.frames)
    for name in args.parts or parts:
        print(f"\n{name}\n")
        results = parts[name]()
        if name == "optax" and args.plot:
            plot(results, args.plot)


if __name__ == "__main__":
    main()
