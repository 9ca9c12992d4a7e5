"""Finds what was not batched: ops that vmap loops over, splits, and loops over a whole function."""

import contextlib
import inspect
import os
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from batchrules._core import autograd, listeners

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_HINT = (
    "To give an op a rule: batchrules.fallbacks.register(op, rule). "
    "See help(batchrules.fallbacks.register)."
)

_Counts = Counter[tuple[str, str]]  # The key is the cause and the source line.


class Report:
    """What `audit` saw. Print it for a table."""

    def __init__(self) -> None:
        self._calls: _Counts = Counter()
        self._splits: _Counts = Counter()
        self._loops: _Counts = Counter()
        self._formed: dict[str, str] = {}

    @property
    def fallbacks(self) -> dict[str, int]:
        """How many calls of each op looped over a batch, by the op's name, most first."""
        return _totals(self._calls, 0)

    @property
    def splits(self) -> dict[str, int]:
        """How often a group of examples was split, by "file:line", most first."""
        return _totals(self._splits, 1)

    @property
    def loops(self) -> dict[str, int]:
        """How many examples ran one at a time as a last resort, by "file:line", most first."""
        return _totals(self._loops, 1)

    @property
    def formed(self) -> dict[str, str]:
        """For each large weight that had no factors, the cause: "AutogradNode at file:line"."""
        return dict(self._formed)

    def _record(self, op: str) -> None:
        self._calls[op, users_line()] += 1

    def __repr__(self) -> str:
        parts = [
            _table(self._calls, "op that looped", "calls") + "\n" + _HINT if self._calls else "",
            _table(self._splits, "split by", "times") if self._splits else "",
            _table(self._loops, "ran in a loop because", "examples") if self._loops else "",
        ]
        text = "\n\n".join(filter(None, parts)) or "No op looped over a batch."
        for weight, cause in self._formed.items():
            text += f"\nThe gradient of {weight} was formed for each example, because of {cause}."
        return text


def _totals(counts: _Counts, field: int) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for key, count in counts.items():
        totals[key[field]] += count
    return dict(totals.most_common())


def _table(counts: _Counts, cause: str, unit: str) -> str:
    rows = [(cause, unit, "from")]
    rows += [(_shortened(text), str(count), line) for (text, line), count in counts.most_common()]
    width = max(len(text) for text, _, _ in rows)
    return "\n".join(f"{text:{width}}  {count:>{len(unit)}}  {line}" for text, count, line in rows)


def _shortened(text: str, most: int = 100) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


class _Open(threading.local):
    def __init__(self) -> None:
        self.reports: list[Report] = []


_open = _Open()


def note_split(question: str, line: str) -> None:
    for report in _open.reports:
        report._splits[question, line] += 1


def note_loop(reason: str, line: str, examples: int) -> bool:
    """Returns whether any audit is listening."""
    for report in _open.reports:
        report._loops[reason, line] += examples
    return bool(_open.reports)


def note_formed(weight: str, node: Node, lines: dict[int, str]) -> None:
    """`lines` is from `lines_of_nodes`."""
    for report in _open.reports:
        report._formed[weight] = f"{node.name()} at {lines.get(autograd.node_number(node), '-')}"


class _NodeLines(TorchFunctionMode):
    """Notes the user's line for each autograd node that is made, by the node's number."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[int, str] = {}
        self._first = autograd.next_node_number()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self._note_new_nodes()
        return result

    def _note_new_nodes(self) -> None:
        if made := range(self._first + len(self.lines), autograd.next_node_number()):
            self.lines.update(dict.fromkeys(made, users_line()))


@contextlib.contextmanager
def lines_of_nodes() -> Iterator[dict[int, str]]:
    """Gives the lines of the nodes that this block makes. Outside an audit the dict stays empty."""
    mode = _NodeLines()
    with mode if _open.reports else contextlib.nullcontext():
        yield mode.lines


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith(_LIBRARIES) and file != contextlib.__file__


def users_line(error: BaseException | None = None) -> str:
    """Returns the innermost line outside torch and batchrules that raised `error`, or is running.

    A device's autograd thread has no such line, and gets "-".
    """
    raised = list(traceback.walk_tb(error.__traceback__))[::-1] if error else []
    for frames in (raised, traceback.walk_stack(inspect.currentframe())):
        for frame, number in frames:
            if _is_users(frame):
                file = frame.f_code.co_filename.removeprefix(os.path.abspath("") + os.sep)
                return f"{file}:{number}"
    return "-"


def warn(message: str) -> None:
    """Warns at the user's line."""
    frames = traceback.walk_stack(inspect.currentframe())
    depth = next((i for i, (frame, _) in enumerate(frames) if _is_users(frame)), 0)
    warnings.warn(message, stacklevel=depth + 1)


@contextlib.contextmanager
def audit(strict: bool = False) -> Iterator[Report]:
    """Report what a block did not batch, with the source line of each.

    That is every op that vmap looped over for want of a batch rule, and every split and
    last-resort loop of `batchrules.vmap` and the gradient functions. It covers what this thread
    runs, custom ops and backward passes included, and takes the place of the warnings about them.
    With `strict=True`, a block with a loop of either kind ends in a `RuntimeError` that holds the
    report. A split is no error, nor is a large weight whose gradients a gradient function had to
    form for want of factors, which the report names too.
    """
    report = Report()
    _open.reports.append(report)
    try:
        with listeners.fallbacks(report._record):
            yield report
    finally:
        _open.reports.remove(report)
    if strict and (report.fallbacks or report.loops):
        raise RuntimeError(f"vmap looped over the batch inside audit(strict=True):\n{report}")
