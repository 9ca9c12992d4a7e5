"""Runs draws in the harness's worker process, and sums up their results."""

import importlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from batchrules.testing._outcomes import FAILURES, Result
from batchrules.testing._worker import Worker

Key = tuple[str, int]  # an op's name and a seed
Results = Sequence[tuple[Result, str]]  # each with what was drawn

# The share of draws that is not judged for each reason, measured on seeds 1000 to 6999.
KNOWN_FAILURE = "it is in the ledger or in KNOWN"
NOT_JUDGED = {
    "the loop cannot run it": 0.112,
    "there is no reference": 0.023,
    "vmap refuses a random op": 0.014,
    "vmap cannot read a batched scalar as a number": 0.010,
    "the loop's derivative is all NaN or inf": 0.0042,
    "vmap refuses to write to a shared tensor": 0.0025,
    KNOWN_FAILURE: 0.0015,
    "rounding decides the loop's result": 0.0002,
}


def in_worker(function: str, *args: Any) -> Any:
    """Importing OpInfo freezes `torch.backends`, so pytest's own process must not."""
    return getattr(importlib.import_module("differential.drawing"), function)(*args)


def run(worker: Worker, keys: Sequence[Key]) -> Results:
    """After a crash it halves the keys, to see which it was."""
    try:
        return worker.call(in_worker, "check", keys)
    except BrokenProcessPool:
        if half := len(keys) // 2:
            return [*run(worker, keys[:half]), *run(worker, keys[half:])]
    try:
        drawn = worker.call(in_worker, "describe", keys[0])
    except BrokenProcessPool:
        return [(Result("n/a", "the loop cannot run it"), "stock's loop crashes")]
    return [(Result("crash", "the process died"), drawn)]


def failures(keys: Sequence[Key], results: Results) -> Iterator[str]:
    for (name, seed), (result, drawn) in zip(keys, results, strict=True):
        if result.outcome in FAILURES:
            replay = f"BATCHRULES_DRAWS={name}:{seed} pytest tests/differential"
            yield f"{drawn}: {result.detail}\n  replay: {replay}"


def not_judged(results: Results) -> Counter[str]:
    """The number of draws for each reason."""
    reasons = (result.detail for result, _ in results if result.outcome == "n/a")
    return Counter(reason if reason in NOT_JUDGED else KNOWN_FAILURE for reason in reasons)


def excesses(results: Results) -> Iterator[str]:
    """The reasons that are commoner than was measured, by more than chance explains.

    Any new rule changes which ops the seeds draw, so the counts cannot be exact.
    """
    for reason, count in not_judged(results).items():
        expected = NOT_JUDGED[reason] * len(results)
        if count > expected + 3 * math.sqrt(expected) + 1:
            yield f"{count} draws were not judged, where {expected:.1f} are usual: {reason}"
