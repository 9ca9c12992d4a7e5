"""The `aten` namespace for the keys of the tables, which works on every supported torch."""

from typing import Any

import torch
from torch._ops import OpOverload


class _Lenient:
    """As `torch.ops.aten`, but an op that this torch lacks is a placeholder, not an error."""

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
