"""Lets torch's `to_out_variant` find the `.out` overloads of our ops, for any caller but Inductor.

Inductor would call them in place of the ops. That costs a copy, and its code for such a call fails
on dynamic shapes and on results that are not used. It has no switch for this, and asks the same
question as everyone else: whether the overload's `tags` hold the tag.
"""

import sys
from typing import Any

import torch

from batchrules._core import native, schemas, versions  # noqa: F401 (it loads our ops)


def _is_lowering() -> bool:
    """Returns whether Inductor is turning a graph into code in this thread."""
    state = sys.modules.get("torch._inductor.virtualized")
    return state is not None and not isinstance(state.V.graph, state.NullHandler)


class _Tags(list[torch.Tag]):
    def __contains__(self, tag: object) -> bool:
        return super().__contains__(tag) and not (tag == versions.OUT_TAG and _is_lowering())


def _tag_all(tag: torch.Tag) -> None:
    for name in schemas.all_names():
        if name.startswith("batchrules::") and name.endswith(".out"):
            op: Any = schemas.find(name)
            op._tags = _Tags([*op.tags, tag])


if versions.OUT_TAG is not None:
    _tag_all(versions.OUT_TAG)
