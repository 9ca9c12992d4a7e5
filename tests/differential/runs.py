"""Runs draws in the harness's worker process, and sets aside the failures that are known."""

import importlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from batchrules.testing._ledger import TORCH, Ledger
from batchrules.testing._outcomes import FAILURES, Result
from batchrules.testing._worker import Worker

Key = tuple[str, int]  # an op's name and a seed

# Beyond the ledger's. Each pattern is searched for in "what was drawn: what went wrong".
# The manual names each, most under "Corner cases" in docs/differences.md.
KNOWN = {
    r"embedding_bag.*(scale_grad_by_freq=True|, True, ).*differs in": "the loop is wrong",
    r"(grad|jacrev|backward).* of \S*grid_sample.* 1 has (nan|-?inf).*differs in": (
        "the loop's gradient reads out of bounds"
    ),
    r"(grad|jvp).* of (gru|lstm|rnn).*strides.*view can": "a weight's gradient is contiguous",
    r"has -?inf.*failed to converge": "with inf, LAPACK may return NaN or give up",
    r"polynomial.* 1 has (nan|-?inf).*differs in": "the kernel takes the degree for any integer",
    r"_norm.* has -?inf.*gave -?inf and the loop nan": "the weight is applied in another order",
    r"(grad|jac|jvp|backward).*(signal\.windows|(lin|log)space).*differs in": (
        "the loop drops the derivative of a range's ends"
    ),
    r"(jvp|jacfwd).*is expanded.*more than one element": "torch lays a tangent out as its primal",
    r"of vmap.* of stft.*is expanded.*differs in": "elements that share memory share a gradient",
    r"gaussian_nll_loss.*write in-place": "torch's Python clamps a copy of the variance in place",
}


def in_worker(function: str, *args: Any) -> Any:
    """Importing OpInfo freezes `torch.backends`, so pytest's own process must not."""
    return getattr(importlib.import_module("differential.draws"), function)(*args)


def run(worker: Worker, keys: Sequence[Key]) -> list[tuple[Result, str]]:
    """Each result, and what was drawn. After a crash it halves the keys, to see which it was."""
    try:
        return worker.call(in_worker, "check", keys)
    except BrokenProcessPool:
        if half := len(keys) // 2:
            return run(worker, keys[:half]) + run(worker, keys[half:])
    try:
        return [(Result("crash", "the process died"), worker.call(in_worker, "describe", keys[0]))]
    except BrokenProcessPool:
        return [(Result("n/a"), "stock's loop crashes")]


def failures(keys: Sequence[Key], results: Sequence[tuple[Result, str]]) -> Iterator[str]:
    # A ledger entry for wrong values would excuse too much.
    listed = [x for x in Ledger.load().xfails if x.holds_on(TORCH) and x.match != "differs in"]
    for (name, seed), (result, drawn) in zip(keys, results, strict=True):
        story = f"{drawn}: {result.detail}"
        if result.outcome not in FAILURES or any(re.search(each, story) for each in KNOWN):
            continue
        same_kind = (x for x in listed if (x.op, x.outcome) == (name, result.outcome))
        if not any(xfail.match in result.detail for xfail in same_kind):
            yield f"{story}\n  replay: BATCHRULES_DRAWS={name}:{seed} pytest tests/differential"
