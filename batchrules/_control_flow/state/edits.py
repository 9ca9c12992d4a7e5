"""An edit is one change that a pass has made to state."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from batchrules import _audit
from batchrules._control_flow.state.values import are_equal, is_hook_table

ABSENT = object()  # This stands for the value of a key or an attribute that does not exist.


class Edit(NamedTuple):
    """`target` is a tensor or anything that holds values, and `name` the key or attribute in it.

    `place` is equal in passes that edit the same thing. `module` is the one that has the target.
    """

    place: Hashable
    old: Any
    new: Any
    redo: Callable[[], object]
    target: Any
    name: Any = None
    module: weakref.ref[nn.Module] | None = None

    def is_of_tensor(self) -> bool:
        """Returns whether it changes a tensor's values or `.data`, and not an attribute."""
        return isinstance(self.target, Tensor) and self.name is None

    def matters(self) -> bool:
        """Returns whether a later example could tell that the edit was made."""
        return not are_equal(self.old, self.new)

    def only_fills(self) -> bool:
        """Returns whether it sets what was unset, as a cache does or a model that adds hooks."""
        is_first_hook = is_hook_table(self.target) and not self.old
        return self.old is None or self.old is ABSENT or is_first_hook


Edits = dict[Hashable, Edit]  # The keys are the places.


class Changed(BaseException):
    """Ends a policy that does not allow the edit with this target and name."""

    def __init__(self, target: Any, name: Any = None) -> None:
        self.target, self.name, self.line = target, name, _audit.users_line()


def require_equal(first: Edits, second: Edits) -> None:
    for place, edit in (first | second).items():
        if place not in first or place not in second or not are_equal(first[place].new, edit.new):
            raise Changed(edit.target, edit.name)
