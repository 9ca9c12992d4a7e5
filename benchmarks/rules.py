"""Times each rule of the Python table against the stock kernel that it replaces, at batch 64.

A case is `(fn, *tensors)`, run as `vmap(fn)(*tensors)`. Each file `benchmarks/*_cases.py` has a
function `cases(batch)` that returns some by name. Each can run in any of FORMS. The exit
status is 1 if a rule is slower than stock's loop, or takes 1.3 times as long as stock's rule.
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
MAX_SLOWDOWN = 1.3


def plain(fn, tensors):
    return functools.partial(torch.vmap(fn, randomness="different"), *tensors)


def small(fn, tensors):
    return plain(fn, [x[:2] for x in tensors])


def strided(fn, tensors):
    """With the batch dim innermost in memory."""
    return plain(fn, [x.movedim(0, -1).contiguous().movedim(-1, 0) for x in tensors])


def unbatched(fn, tensors):
    """One example, inside a vmap that batches none of its tensors."""
    example = [x[0] for x in tensors]
    return plain(lambda x: (fn(*example), x)[1], [torch.zeros(2)])


FORMS = {form.__name__: form for form in (plain, small, strided, unbatched)}


def load_cases(batch: int, only: str, forms: list[str]) -> dict[str, functools.partial]:
    runs = {}
    for path in sorted(Path(__file__).parent.glob("*_cases.py")):
        for name, (fn, *tensors) in importlib.import_module(path.stem).cases(batch).items():
            for form in forms if re.search(only, name) else ():
                runs[name if form == "plain" else f"{name} ({form})"] = FORMS[form](fn, tensors)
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
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["plain"])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)

    runs = load_cases(args.batch, args.only, args.forms)
    stock = dict.fromkeys(runs, "raises")
    with batchrules.disabled():
        for name, run in runs.items():
            with contextlib.suppress(RuntimeError, NotImplementedError, IndexError):
                stock[name] = "loops" if observe(run)[1] else "has a rule"
    reached, refused = set(), []
    for name in list(runs):
        try:
            reached |= observe(runs[name])[0]
        except RuntimeError:
            if not name.endswith(tuple(f"({form})" for form in FORMS)):
                raise
            refused.append(name)  # such as as_strided with strides that no longer fit
            del runs[name]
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
    late = [name for name, gain in gains.items() if name not in looped and gain < 1 / MAX_SLOWDOWN]
    print(f"Over {MAX_SLOWDOWN} times stock's rule:", ", ".join(late) or "none")
    print("Refused in that form:", ", ".join(refused) or "none")
    print("Stock raises:", ", ".join(name for name in runs if name not in timed) or "none")
    if not args.only and args.forms == ["plain"]:
        python = [rule.op for rule in batchrules.rules() if rule.language == "Python"]
        print("Rules with no case:", ", ".join(op for op in python if op not in reached) or "none")
    return int(bool(slower or late))


if __name__ == "__main__":
    sys.exit(main())
