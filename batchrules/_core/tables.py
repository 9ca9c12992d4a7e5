"""Turns the tables of Python rules into links.

Each module of a package of rules is one family of ops, unless its name starts with an underscore.
Its dict `RULES` gives each op a rule, or a tuple of rules for different stages.
"""

import importlib
import pkgutil
from typing import Any

import torch
from torch._ops import OpOverload

from batchrules._core import chains, registry


class _Lenient:
    """A namespace of ops in which one that this torch lacks is a placeholder, not an error."""

    def __init__(self, target: Any, name: str) -> None:
        self._target, self._name = target, name

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name, None)
        if not isinstance(found, OpOverload):
            found = _Lenient(found, f"{self._name}.{name}")
        setattr(self, name, found)
        return found

    def __repr__(self) -> str:
        return self._name


aten: Any = _Lenient(torch.ops.aten, "aten")


def overloads(names: str, *suffixes: str) -> list[OpOverload]:
    """Returns each of these overloads of each aten op in `names`, which spaces separate."""
    return [getattr(getattr(aten, name), each) for name in names.split() for each in suffixes]


def families(package: str) -> dict[str, dict[object, Any]]:
    """Imports the families of a package, and returns their tables by name."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = [module.name for module in modules if module.name[0] != "_"]
    return {name: importlib.import_module(f"{package}.{name}").RULES for name in names}


def add_families(package: str) -> None:
    registry.add(
        link
        for family, table in families(package).items()
        for op, rules in table.items()
        if isinstance(op, OpOverload)  # If not, this version of torch lacks the op.
        for rule in (rules if isinstance(rules, tuple) else (rules,))
        for link in chains.python_links(
            op, rule, family, f"{package.replace('.', '/')}/{family}.py"
        )
    )
