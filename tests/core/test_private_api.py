import re
from pathlib import Path

import batchrules
from batchrules._build import cache

PACKAGE = Path(batchrules.__file__).parent
CSRC = cache.CSRC
PRIVATE = re.compile(r"\b(_C|_functorch|_current_level|_schema)\b")


def uses(paths, pattern=PRIVATE):
    return [
        f"{path}:{number}: {line.strip()}"
        for path in paths
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if pattern.search(line)
    ]


def test_only_the_core_uses_the_internals_of_torch():
    core = set((PACKAGE / "_core").rglob("*.py"))
    assert uses(core)
    assert uses(sorted(set(PACKAGE.rglob("*.py")) - core)) == []


def test_only_the_core_of_the_cpp_knows_functorchs_internals():
    internals = re.compile(r"functorch(::|/)|(?<!at::)detail::")
    core = set(CSRC.glob("core/*"))
    assert uses(core, internals)
    others = set(CSRC.glob("*/**/*.*")) - core - set(CSRC.glob("kernels/**/*"))  # these lack torch
    assert uses(sorted(others), internals) == []


def test_the_core_of_the_cpp_needs_nothing_from_the_rules():
    """It may include only its own headers, and the kernels' side of an interrupt."""
    assert uses(CSRC.glob("core/*"), re.compile(r'#include "(?!kernels/interrupt)\w+/')) == []
    declared = re.compile(r"^(?!using|return)[\w:<>]+[ *&]+(\w+)\([^{;]*\);", re.MULTILINE)
    names = {name for path in CSRC.glob("core/*.h") for name in declared.findall(path.read_text())}
    sources = "".join(path.read_text() for path in CSRC.glob("core/*.cpp"))
    assert names
    assert [x for x in names if not re.search(rf"^\S+ {x}\(", sources, re.MULTILINE)] == []


def test_the_build_imports_nothing_else_of_the_package():
    other = re.compile(r"(from|import) batchrules(?!\._build)\b")
    assert uses(PACKAGE.glob("_build/*.py"), other) == []
