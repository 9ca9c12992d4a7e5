"""The `ledger` and `coverage` commands."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from tqdm import tqdm

from batchrules.testing._ledger import UNEXPLAINED, Ledger
from batchrules.testing._outcomes import OUTCOMES, Finding, worst
from batchrules.testing._transforms import TRANSFORMS
from batchrules.testing._worker import Worker

# For each OpInfo entry, stock's outcomes and ours, in the order of TRANSFORMS.
Survey = dict[str, tuple[list[str], list[str]]]


def ledger(worker: Worker, only: re.Pattern[str], path: Path, write: bool) -> int:
    """Prints how a run differs from the ledger. Returns the exit status."""
    listed = Ledger.load(path)
    names = worker.names()
    unknown = listed.unknown(names)
    results: dict[str, list[Finding]] = {name: [] for name in unknown}
    changes = [f"{name}: listed, but not in OpInfo" for name in unknown]
    for line in changes:
        print(line)
    for name in _chosen(names, only):
        results[name] = worker.check(name)
        for line in listed.changes(name, results[name]):
            changes.append(line)
            tqdm.write(line)
    print(f"Entries checked: {len(results) - len(unknown)}. Changes: {len(changes)}.")
    if write:
        text = listed.updated(results).dumps()
        path.write_text(text, encoding="utf-8")
        advice = f' Replace each reason that starts "{UNEXPLAINED}".' if UNEXPLAINED in text else ""
        print(f"Wrote {path}.{advice}")
    return int(bool(changes) and not write)


def coverage(worker: Worker, only: re.Pattern[str]) -> int:
    """Prints a Markdown table of each transform's outcomes, stock beside ours."""
    outcomes = survey(worker, only)
    print(f"torch {torch.__version__}, OpInfo entries: {len(outcomes)}, stock -> batchrules\n")
    print(table(outcomes))
    return 0


def survey(worker: Worker, only: re.Pattern[str]) -> Survey:
    return {
        name: (worst_of_each(worker.survey(name, True)), worst_of_each(worker.survey(name, False)))
        for name in _chosen(worker.names(), only)
    }


def worst_of_each(findings: list[Finding]) -> list[str]:
    """Returns the worst outcome under each transform."""
    return [worst(x.outcome for x in findings if x.transform == each) for each in TRANSFORMS]


def table(outcomes: Survey) -> str:
    counts: Counter[tuple[str, str, bool]] = Counter()
    for sides in outcomes.values():
        for stock, side in zip((True, False), sides, strict=True):
            for transform, outcome in zip(TRANSFORMS, side, strict=True):
                counts.update([(transform, outcome, stock), ("all", outcome, stock)])
    columns = [*OUTCOMES[1:], OUTCOMES[0]]
    lines = [f"| transform | {' | '.join(columns)} |", f"|---{'|---:' * len(columns)}|"]
    for row in (*TRANSFORMS, "all"):
        cells = (f"{counts[row, name, True]} -> {counts[row, name, False]}" for name in columns)
        lines.append(f"| {row} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _chosen(names: list[str], only: re.Pattern[str]) -> Iterable[str]:
    chosen = list(filter(only.search, names))
    if not chosen:
        raise ValueError(f"--only {only.pattern!r} matches no OpInfo entry")
    return tqdm(chosen, unit="entry", leave=False, disable=None)
