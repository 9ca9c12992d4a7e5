"""Times each rule of the Python table against the stock kernel that it replaces, at batch 64.

A case is `(fn, *tensors)`, run as `vmap(fn)(*tensors)`. Each file `benchmarks/*_cases.py` has a
function `cases(batch)` that returns some by name. The exit status is 1 if a rule is slower than
stock's loop.
"""

import argparse
import contextlib
import functools
import importlib
import re
import statistics
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from timing import best_times, print_header, print_row

import batchrules
from batchrules._core import watch

NOISE = 0.05  # where an op's own arithmetic takes all the time, a rule can only tie


def load_cases(batch: int, only: str) -> dict[str, functools.partial]:
    runs = {}
    for path in sorted(Path(__file__).parent.glob("*_cases.py")):
        for name, (fn, *tensors) in importlib.import_module(path.stem).cases(batch).items():
            if re.search(only, name):
                runs[name] = functools.partial(torch.vmap(fn, randomness="different"), *tensors)
    return runs


def observe(run: functools.partial) -> tuple[set[str], bool]:
    """The ops that a case dispatches, and whether any of them loops."""
    ops: set[str] = set()
    with batchrules.audit() as report, watch.ops(ops.add):
        run()
    return ops, bool(report.fallbacks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--only", default="", metavar="REGEX", help="cases to run")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)

    runs = load_cases(args.batch, args.only)
    reached = set().union(*(observe(run)[0] for run in runs.values()))
    stock = dict.fromkeys(runs, "raises")
    with batchrules.disabled():
        for name, run in runs.items():
            with contextlib.suppress(RuntimeError, NotImplementedError, IndexError):
                stock[name] = "loops" if observe(run)[1] else "has a rule"
    timed = {name: run for name, run in runs.items() if stock[name] != "raises"}

    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    for rounds in (args.rounds, 4 * args.rounds):  # the second pass is for close calls
        close = {
            k: run for k, run in timed.items() if not ours or min(theirs[k]) < 1.1 * min(ours[k])
        }
        # Switching takes longer than most cases, so each side's turn is the whole table.
        for times, switch in [
            (ours, contextlib.nullcontext),
            (theirs, batchrules.disabled),
        ] * rounds:
            with switch():
                for name, seconds in best_times(close, seconds=0, min_rounds=1).items():
                    times[name].append(seconds)

    gains = {name: min(theirs[name]) / min(ours[name]) for name in timed}
    print_header("case", "stock", "stock µs", "ours µs", "speed-up")
    for name in sorted(gains, key=gains.__getitem__):
        micros = (f"{min(times[name]) * 1e6:.0f}" for times in (theirs, ours))
        print_row((name, stock[name], *micros, f"{gains[name]:.2f}"))

    looped = {name: gain for name, gain in gains.items() if stock[name] == "loops"}
    slower = [name for name, gain in looped.items() if gain < 1 - NOISE]
    if looped:
        low, median = min(looped.values()), statistics.median(looped.values())
        print(
            f"\nStock loops in {len(looped)} cases. Speed-up: least {low:.2f}, median {median:.1f}"
        )
    print(f"Over {NOISE:.0%} slower than stock's loop:", ", ".join(slower) or "none")
    print("Stock raises:", ", ".join(name for name in runs if name not in timed) or "none")
    if not args.only:
        python = [rule.op for rule in batchrules.rules() if rule.language == "Python"]
        print("Rules with no case:", ", ".join(op for op in python if op not in reached) or "none")
    return int(bool(slower))


if __name__ == "__main__":
    sys.exit(main())
