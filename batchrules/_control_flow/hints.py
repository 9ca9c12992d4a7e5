"""What earlier calls have taught about a function. It saves time, and never changes a result."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

from batchrules import _audit


@dataclass
class Hints:
    # The ops that make a tensor into which examples write; see Origin in csrc/splitting/storages.h.
    batched_origins: bytes = b""
    follows_draws: bool = False  # whether it is abandoned after a random draw
    assigns_data: bool = False  # whether it has `x.data = y`
    gathers_indices: bool | None = None  # whether it has x[label]; None until that is tried
    most_at_once: int | None = None  # examples, if memory limits them
    warned: set[str] = field(default_factory=set)

    def batch_origin(self, origin: bytes) -> bool:
        """From now on give each example its own result of this op. False if that was tried."""
        kind = origin.rpartition(b" [")[0]
        known = self.batched_origins.splitlines()
        if origin in known or kind in known:
            return False
        sizes_vary = any(line.startswith(kind + b" [") for line in known)
        self.batched_origins += (kind if sizes_vary else origin) + b"\n"
        return True

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            _audit.warn(message)


_hints: weakref.WeakKeyDictionary[Any, dict[str, Hints]] = weakref.WeakKeyDictionary()


def hints_for(func: Any, entry_point: str) -> Hints:
    """They outlive the wrapper, as `vmap(f)(x)` makes a new one for each call."""
    if inspect.ismethod(func):  # `model.forward` is a new object each time
        func, entry_point = func.__self__, f"{entry_point} of {func.__func__!r}"
    try:
        return _hints.setdefault(func, {}).setdefault(entry_point, Hints())
    except TypeError:  # it has no hash, or takes no weak reference
        return Hints()
