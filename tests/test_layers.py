"""The packages of batchrules form layers, and each imports only from those below it."""

import ast
import graphlib
from pathlib import Path

import batchrules

ROOT = Path(batchrules.__file__).parent


def imported_by(path):
    """Yields each dotted name that a file imports, inside a function or for types too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_between_packages():
    """A module at the top counts as a package. `__init__.py` lies above them all."""
    package_of = lambda path: path.relative_to(ROOT).parts[0].removesuffix(".py")
    files = [path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"]
    imports = {package_of(path): set() for path in files}
    for path in files:
        names = (name.split(".") for name in imported_by(path))
        used = {parts[1] for parts in names if parts[0] == "batchrules" and parts[1:]}
        imports[package_of(path)] |= used & imports.keys() - {package_of(path)}
    return imports


def test_no_packages_import_each_other():
    imports = imports_between_packages()
    assert "_core" in imports["_per_sample"]
    graphlib.TopologicalSorter(imports).prepare()  # It raises an error that lists a cycle.
