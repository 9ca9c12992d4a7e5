"""Holds what differs between the versions of torch, as csrc/core/versions.h does for the C++."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload

from batchrules._build.toolchain import minor
from batchrules._core.schemas import has_kernel

_C: Any = torch._C  # its stubs lack some of the names used here
_UNCHANGED = contextlib.nullcontext()

VERSION = tuple(map(int, minor().split(".")))

# Stock's LSTM treats packed sequences of one length as a padded batch, and so uses oneDNN.
UNPACKS_EQUAL_LENGTHS = VERSION >= (2, 12)
# Stock's rule for the backward of `grid_sample` raises unless the image needs a gradient.
GRID_BACKWARD_NEEDS_IMAGE = VERSION < (2, 13)
# Stock's rule for `fill_` reads the storage of a batched value, and so raises if another
# transform wraps that.
FILL_READS_STORAGE = VERSION >= (2, 14)
# `to_out_variant` knows an op's out variant by this tag, if this version has one.
OUT_TAG = getattr(torch.Tag, "out", getattr(torch.Tag, "out_variant", None))

# The coverage table is for this version. It has every op that has a rule here, so only on it can a
# misspelt name be told from one that torch lacks.
REFERENCE = "2.13"
IS_REFERENCE = minor() == REFERENCE


@functools.cache
def is_in_place(op: OpOverload) -> bool:
    """Returns whether the op writes to its first argument and returns that.

    Newer versions have a tag for this, which they give to torch's own ops by their names.
    """
    if hasattr(torch.Tag, "inplace"):
        return torch.Tag.inplace in op.tags
    first = next(iter(op._schema.arguments), None)
    writes = first is not None and first.alias_info is not None and first.alias_info.is_write
    return writes and op.namespace == "aten" and op._schema.name.endswith("_")


def missing_from_stock(rules: dict[OpOverload, Any]) -> dict[OpOverload, Any]:
    """Drops the entries of a table for which this version of torch has a batch rule."""
    return {op: rule for op, rule in rules.items() if not has_kernel(op.name(), "FuncTorchBatched")}


def is_nondeterministic(entry: Any) -> bool:
    """Returns whether an OpInfo entry's result holds memory that nothing has written.

    Older versions do not mark these. On the CPU they are `empty` and its kin.
    """
    return entry.has_nondeterministic_output if VERSION >= (2, 13) else "empty" in entry.name


def stash(key: str, value: list[Any]) -> None:
    """Keeps a new list in torch's thread state. 2.11 takes a reference that it was not given."""
    before = sys.getrefcount(value)
    _C._stash_obj_in_tls(key, value)
    if sys.getrefcount(value) == before:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


_SNAPSHOT = _C.DispatchKey.PythonTLSSnapshot
_NEEDS_SNAPSHOT = VERSION < (2, 13)


def leaving_rule() -> contextlib.AbstractContextManager[Any]:
    """Use this block for ops that a rule runs outside its own transform.

    A rule runs with the snapshot key off. Before 2.13, a subclass or a dispatch mode then raises.
    """
    return _C._SetExcludeDispatchKeyGuard(_SNAPSHOT, False) if _NEEDS_SNAPSHOT else _UNCHANGED


@contextlib.contextmanager
def _outside_transforms_with_snapshot() -> Iterator[None]:
    with _C._DisableFuncTorch(), leaving_rule():
        yield


outside_transforms = _outside_transforms_with_snapshot if _NEEDS_SNAPSHOT else _C._DisableFuncTorch
