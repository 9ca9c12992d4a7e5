"""What a check can find."""

from collections.abc import Iterable
from typing import NamedTuple

FAILURES = ("fallback", "error", "wrong", "crash")
OUTCOMES = ("n/a", "ok", *FAILURES)  # best to worst


class Result(NamedTuple):
    """Of one vmap call."""

    outcome: str
    detail: str = ""
    error: Exception | None = None


class Finding(NamedTuple):
    """A kind of result that an OpInfo entry gave, and the first sample to give it."""

    transform: str
    outcome: str
    detail: str = ""
    where: str = ""

    def __str__(self) -> str:
        return f"{self.transform}: {self.outcome}: {self.detail} [{self.where}]"


def worst(outcomes: Iterable[str]) -> str:
    return max(outcomes, key=OUTCOMES.index, default="n/a")
