"""The list of expected failures, and how a run differs from it. docs/coverage.md has the format."""

import json
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from batchrules._core.versions import minor
from batchrules.testing._derivatives import DERIVATIVES
from batchrules.testing._outcomes import FAILURES, Finding
from batchrules.testing._transforms import TRANSFORMS

PATH = Path(__file__).with_name("ledger.toml")
FORMAT = 1
TORCH = minor()
UNEXPLAINED = "unexplained: "
_CHECKS = (*TRANSFORMS, *DERIVATIVES)
_HEADER = "# The failures that the OpInfo harness expects. See docs/coverage.md."


def matches(match: str, finding: Finding) -> bool:
    """`match` is text in the finding's message. Conditions may come first, as in "a, b: text"."""
    head, colon, text = match.partition(": ")
    is_limited = colon and finding.conditions.issuperset(head.split(", "))
    return (text if is_limited else match) in finding.detail


@dataclass(frozen=True)
class Xfail:
    """One expected failure, under one transform. The file groups those that differ only in that."""

    op: str
    transform: str
    outcome: str
    reason: str
    match: str = ""
    torch: tuple[str, ...] = ()  # none means every version

    def holds_on(self, version: str) -> bool:
        return not self.torch or version in self.torch

    def explains(self, finding: Finding) -> bool:
        same_kind = (self.transform, self.outcome) == (finding.transform, finding.outcome)
        return same_kind and matches(self.match, finding)


@dataclass(frozen=True)
class Ledger:
    versions: tuple[str, ...]  # of torch, on which it has been checked
    xfails: tuple[Xfail, ...]

    @classmethod
    def load(cls, path: Path = PATH) -> Self:
        """Raises ValueError if the file is not a ledger that this release can read."""
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8"))
            if document.get("format") != FORMAT:
                found = document.get("format", "missing")
                raise ValueError(f"its format is {found}, but this batchrules reads {FORMAT}")
            _check_fields(document, {"format": int, "torch": list}, {"xfail": list})
            xfails = [xfail for table in document.get("xfail", []) for xfail in _parse(table)]
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        return cls(tuple(document["torch"]), tuple(xfails))

    def unknown(self, names: Collection[str], version: str = TORCH) -> list[str]:
        """Returns the ops that are listed but are not among OpInfo's `names`."""
        return sorted({x.op for x in self.xfails if x.holds_on(version)}.difference(names))

    def changes(self, op: str, findings: list[Finding], version: str = TORCH) -> list[str]:
        """Describes each way in which the findings for an op differ from what is listed."""
        stale, new = self._compare(op, findings, version)
        lines = [f"{op}: {x.transform}: no longer {x.outcome}: {x.reason}" for x in stale]
        first: dict[tuple[str, str, str], Finding] = {}
        for finding in new:
            first.setdefault(finding.kind, finding)
        return lines + [f"{op}: {finding}" for finding in first.values()]

    def updated(self, results: Mapping[str, list[Finding]], version: str = TORCH) -> Self:
        """Returns a ledger that these results pass. Other ops and versions stay as they are."""
        versions = _sorted({*self.versions, version})

        def limited(xfail: Xfail, held: Iterable[str]) -> Xfail:
            return replace(xfail, torch=() if _sorted(held) == versions else _sorted(held))

        xfails = list(self.xfails)
        for op, findings in results.items():
            stale, new = self._compare(op, findings, version)
            for xfail in stale:
                xfails.remove(xfail)
                if others := set(xfail.torch or versions) - {version}:
                    xfails.append(limited(xfail, others))
            first = {(f.transform, f.outcome): f for f in reversed(new)}
            for transform, outcome, detail, *_ in first.values():
                xfail = Xfail(op, transform, outcome, UNEXPLAINED + detail)
                xfails.append(limited(xfail, [version]))
        return type(self)(versions, tuple(xfails))

    def dumps(self) -> str:
        groups: dict[Xfail, set[str]] = {}
        for xfail in sorted(self.xfails, key=lambda xfail: xfail.op):
            groups.setdefault(replace(xfail, transform=""), set()).add(xfail.transform)
        blocks = [_block(_HEADER, format=FORMAT, torch=self.versions)]
        for x, transforms in groups.items():
            blocks.append(
                _block(
                    "[[xfail]]",
                    op=x.op,
                    transforms=[name for name in _CHECKS if name in transforms],
                    outcome=x.outcome,
                    match=x.match,
                    torch=x.torch,
                    reason=x.reason,
                )
            )
        return "\n".join(blocks)

    def _compare(
        self, op: str, findings: list[Finding], version: str
    ) -> tuple[list[Xfail], list[Finding]]:
        """Returns what is listed but did not happen, and what happened but is not listed."""
        listed = [xfail for xfail in self.xfails if xfail.op == op and xfail.holds_on(version)]
        failures = [finding for finding in findings if finding.outcome in FAILURES]
        return (
            [xfail for xfail in listed if not any(map(xfail.explains, failures))],
            [found for found in failures if not any(xfail.explains(found) for xfail in listed)],
        )


def _parse(table: Any) -> list[Xfail]:
    try:
        required = {"op": str, "transforms": list, "outcome": str, "reason": str}
        _check_fields(table, required, {"match": str, "torch": list})
        if table["outcome"] not in FAILURES:
            raise ValueError(f"outcome must be one of {', '.join(FAILURES)}")
        if not set(table["transforms"]) <= set(_CHECKS):
            raise ValueError(f"transforms must be among {', '.join(_CHECKS)}")
    except ValueError as error:
        raise ValueError(f"in {table}: {error}") from None
    match, versions = table.get("match", ""), tuple(table.get("torch", ()))
    return [
        Xfail(table["op"], transform, table["outcome"], table["reason"], match, versions)
        for transform in table["transforms"]
    ]


def _check_fields(table: Any, required: Mapping[str, type], optional: Mapping[str, type]) -> None:
    if not isinstance(table, dict):
        raise ValueError("expected a table")
    for name in required:
        if not table.get(name):
            raise ValueError(f"{name} is missing or empty")
    kinds = {**required, **optional}
    for name, value in table.items():
        if name not in kinds:
            raise ValueError(f"{name} is not a field of format {FORMAT}")
        if not isinstance(value, kinds[name]):
            raise ValueError(f"{name} must be a {kinds[name].__name__}")
        if name in ("torch", "transforms") and {type(item) for item in table[name]} - {str}:
            raise ValueError(f"{name} must be a list of strings")


def _sorted(versions: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(versions, key=lambda version: (len(version), version)))


def _block(title: str, **fields: Any) -> str:
    """JSON's strings, numbers and lists are valid TOML."""
    lines = [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in fields.items() if v]
    return "\n".join([title, *lines, ""])
