"""The Python table: rules for ops that stock vmap would loop over, and the way to add one.

Each module here without a leading underscore is one family of ops, with a dict named `RULES`.
Only the names in `__all__` are public.
"""

import importlib
import pkgutil

from torch._ops import OpOverload

from batchrules._core import registry
from batchrules._core.plumbing import Batched, Entry, decompose
from batchrules.fallbacks._shapes import fold_into_dim0, pointwise

__all__ = ["Batched", "decompose", "fold_into_dim0", "pointwise", "register"]


def register(op: OpOverload, rule: Entry) -> None:
    """Give `op` a batch rule, which follows the process-wide switch and shows in `rules()`.

    `rule` is a shape (`pointwise`, `fold_into_dim0`), `decompose(fn)`, or a function
    `rule(op, *args, **kwargs)` that gets a `Batched` for each tensor and returns tensors whose
    first dim is the batch.
    """
    if not isinstance(op, OpOverload):
        raise TypeError(f"op must be one overload, such as torch.ops.aten.sin.default, not {op!r}")
    if not callable(rule) and not isinstance(rule, decompose):
        raise TypeError(f"rule must be a function or decompose(fn), not {rule!r}")
    registry.add(op, "user", rule)


def _families() -> dict[str, dict[object, Entry]]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    return {name: importlib.import_module(f"{__name__}.{name}").RULES for name in names}


for _family, _rules in _families().items():
    for _op, _rule in _rules.items():
        if isinstance(_op, OpOverload):  # else this torch version lacks it
            registry.add(_op, _family, _rule)
