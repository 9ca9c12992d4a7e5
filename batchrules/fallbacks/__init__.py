"""The rules that are written in Python, and the way to add one.

Each module here without a leading underscore is one family of ops. Its dict `RULES` gives each op a
rule, or a tuple of rules for different stages. Its `DERIVATIVES`, if it has any, replace torch's
formulas. Only the names in `__all__` are public.
"""

import importlib
import pkgutil
from typing import Any

from torch._ops import OpOverload

from batchrules._core import chains, registry
from batchrules._core.plumbing import Batched, decompose, intercept
from batchrules.fallbacks._generic import fold_into_dim0, pointwise
from batchrules.fallbacks._register import register

__all__ = ["Batched", "decompose", "fold_into_dim0", "intercept", "pointwise", "register"]


def _families(table: str = "RULES") -> dict[str, dict[object, Any]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    return {
        name: getattr(importlib.import_module(f"{__name__}.{name}"), table, {}) for name in names
    }


registry.add(
    link
    for family, table in (*_families().items(), *_families("DERIVATIVES").items())
    for op, rules in table.items()
    if isinstance(op, OpOverload)  # else this version of torch lacks it
    for rule in (rules if isinstance(rules, tuple) else (rules,))
    for link in chains.python_links(op, rule, family, f"batchrules/fallbacks/{family}.py")
)
