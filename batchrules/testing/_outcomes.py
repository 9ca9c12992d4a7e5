"""What a check can find."""

import re
from collections.abc import Iterable
from typing import NamedTuple

FAILURES = ("fallback", "error", "wrong", "crash")
OUTCOMES = ("n/a", "ok", *FAILURES)  # best to worst


class Result(NamedTuple):
    """The outcome of one vmap call."""

    outcome: str
    detail: str = ""
    error: Exception | None = None


class Finding(NamedTuple):
    """A result that an OpInfo entry gave, and the first sample to give it."""

    transform: str
    outcome: str
    detail: str = ""
    where: str = ""
    conditions: frozenset[str] = frozenset()  # see _conditions.py

    @property
    def kind(self) -> tuple[str, str, str]:
        """Messages that differ only in their numbers are of one kind."""
        words = re.sub(r"\(.*?\)|\[.*?\]|-?\b\d[\d.e+-]*", "", self.detail)
        return self.transform, self.outcome, words

    def __str__(self) -> str:
        conditions = f"; conditions: {', '.join(sorted(self.conditions))}" * bool(self.conditions)
        return f"{self.transform}: {self.outcome}: {self.detail} [{self.where}{conditions}]"


def worst(outcomes: Iterable[str]) -> str:
    return max(outcomes, key=OUTCOMES.index, default="n/a")
