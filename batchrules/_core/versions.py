"""What differs between the versions of torch, for the Python. csrc/core/versions.h is its twin."""

import ctypes
import functools
import sys
from typing import Any

import torch
from torch._ops import OpOverload

_C: Any = torch._C  # its stubs lack some of the names used here

TESTED = ("2.11", "2.13", "2.14", "2.16")


def minor() -> str:
    """Such as "2.13"."""
    return ".".join(torch.__version__.split(".")[:2])


@functools.cache
def is_in_place(op: OpOverload) -> bool:
    """Whether it writes to its first argument and returns that.

    Newer versions have a tag for this, which they give to torch's own ops by their names.
    """
    if hasattr(torch.Tag, "inplace"):
        return torch.Tag.inplace in op.tags
    first = next(iter(op._schema.arguments), None)
    writes = first is not None and first.alias_info is not None and first.alias_info.is_write
    return writes and op.namespace == "aten" and op._schema.name.endswith("_")


def stash(key: str, value: list[Any]) -> None:
    """Keeps a new list in torch's thread state. 2.11 takes a reference that it was not given."""
    before = sys.getrefcount(value)
    _C._stash_obj_in_tls(key, value)
    if sys.getrefcount(value) == before:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
