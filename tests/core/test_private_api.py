import re
from pathlib import Path

import batchrules

PACKAGE = Path(batchrules.__file__).parent
PRIVATE = re.compile(r"\b(_C|_functorch|_current_level|_schema)\b")


def uses(paths):
    return [
        f"{path.relative_to(PACKAGE)}:{number}: {line.strip()}"
        for path in paths
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if PRIVATE.search(line)
    ]


def test_only_the_core_uses_the_internals_of_torch():
    core = set((PACKAGE / "_core").rglob("*.py"))
    assert uses(core)
    assert uses(sorted(set(PACKAGE.rglob("*.py")) - core)) == []
