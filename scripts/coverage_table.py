"""Surveys OpInfo, and rewrites the table in docs/coverage.md and the record that it sums up.

The record has a line for each entry, so the harness can check its own part of the table as it goes.
"""

import argparse
import re
from pathlib import Path

from batchrules._core import versions
from batchrules.testing import _commands
from batchrules.testing._outcomes import Finding
from batchrules.testing._transforms import TRANSFORMS
from batchrules.testing._worker import Worker

ROOT = Path(__file__).parents[1]
PAGE, RECORD = ROOT / "docs/coverage.md", ROOT / "tests/testing/coverage.tsv"
_TABLE = re.compile(r"^\| transform \| ok .*\n(\|.*\n)+", re.MULTILINE)
_SURVEYED = re.compile(r"sample \d+, batch size 3, in_dims=\((0,? ?)+\)")


def recorded() -> _commands.Survey:
    rows = [line.split("\t") for line in RECORD.read_text().splitlines()[1:]]
    return {name: (stock.split(), ours.split()) for name, stock, ours in rows}


def surveyed(findings: list[Finding]) -> list[str]:
    """What a survey would give, from the harness, whose first checks are those of a survey.

    The harness also runs them on a larger batch, and only if they passed.
    """
    return _commands.worst_of_each(
        [
            x._replace(outcome="ok") if "a larger batch" in x.detail else x
            for x in findings
            if _SURVEYED.fullmatch(x.where)
        ]
    )


def page() -> str:
    """The page as it should be."""
    text, found = _TABLE.subn(_commands.table(recorded()) + "\n", PAGE.read_text("utf-8"))
    assert found == 1, f"{PAGE} must hold the table once"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the entries to run again")
    only = parser.parse_args().only
    if not versions.IS_REFERENCE:
        parser.error(f"the table is for torch {versions.REFERENCE}, but this is {versions.minor()}")
    with Worker() as worker:
        outcomes = (recorded() if only else {}) | _commands.survey(worker, re.compile(only))
    lines = [f"entry\tstock: {' '.join(TRANSFORMS)}\tbatchrules: the same"]
    lines += ["\t".join([name, *map(" ".join, outcomes[name])]) for name in sorted(outcomes)]
    RECORD.write_text("\n".join(lines) + "\n")
    PAGE.write_text(page(), "utf-8")


if __name__ == "__main__":
    main()
