"""Finds the ops that vmap loops over."""

import contextlib
import inspect
import os
from collections import Counter
from collections.abc import Iterator

import torch

from batchrules import _watch

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_HINT = (
    "To give an op a rule: batchrules.fallbacks.register(op, rule). "
    "See help(batchrules.fallbacks.register)."
)


class Report:
    """What `audit` saw. Print it for a table."""

    def __init__(self) -> None:
        self._calls: Counter[tuple[str, str]] = Counter()  # by op and line

    @property
    def fallbacks(self) -> dict[str, int]:
        """How many calls of each op looped over a batch, by the op's name, most first."""
        totals: Counter[str] = Counter()
        for (op, _), calls in self._calls.items():
            totals[op] += calls
        return dict(totals.most_common())

    def _record(self, op: str) -> None:
        self._calls[op, _users_line()] += 1

    def __repr__(self) -> str:
        if not self._calls:
            return "No op looped over a batch."
        rows = [(op, str(calls), line) for (op, line), calls in self._calls.most_common()]
        rows.insert(0, ("op that looped", "calls", "from"))
        width = max(len(op) for op, _, _ in rows)
        return "\n".join([*(f"{op:{width}}  {n:>5}  {line}" for op, n, line in rows), _HINT])


def _users_line() -> str:
    """The innermost line outside torch and batchrules. A device's autograd thread has none."""
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES):
            return f"{file.removeprefix(os.path.abspath('') + os.sep)}:{frame.f_lineno}"
        frame = frame.f_back
    return "-"


@contextlib.contextmanager
def audit(strict: bool = False) -> Iterator[Report]:
    """Report which ops vmap loops over in a block, for want of a batch rule.

    It covers what this thread runs, custom ops and backward passes included, and takes the place
    of torch's warnings about them. With `strict=True`, a block in which any op looped ends in a
    `RuntimeError` that holds the report.
    """
    report = Report()
    with _watch.fallbacks(report._record):
        yield report
    if strict and report.fallbacks:
        raise RuntimeError(f"vmap looped over the batch inside audit(strict=True):\n{report}")
