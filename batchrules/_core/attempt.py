"""Python's side of csrc/core/attempt.cpp, which watches one batched call of a user's function."""

import ctypes
import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from batchrules._build import loader
from batchrules._core.hooks import skip_in_higher_order_ops

_library = loader.library
_library.batchrules_begin_attempt.restype = _library.batchrules_end_attempt.restype = None
_hooks = torch.library.Library("_batchrules", "IMPL")
skip_in_higher_order_ops("TESTING_ONLY_GenericMode")  # the key of the watch

# Checkpointing raises this through the user's code once it has recomputed all that it needs.
StopRecomputation = checkpoint._StopRecomputationError


class Verdict(enum.IntEnum):
    """Why an attempt must be abandoned."""

    NONE = 0
    SPLIT = 1
    FAILED = 2
    REFUSED = 3
    FRESH_WRITE = 4
    ARGUMENT_WRITE = 5
    GENERATOR = 6
    TOO_LARGE = 7  # set by Python alone


class Record(ctypes.Structure):
    """What the watch is told and what it finds. It watches the ops of a `with` block."""

    _fields_ = (
        ("level", ctypes.c_int64),
        ("batch_size", ctypes.c_int64),
        ("draws_differ", ctypes.c_bool),
        ("stop_at_generator", ctypes.c_bool),
        ("batched_origins", ctypes.c_char_p),
        ("argument_count", ctypes.c_int64),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("copied", ctypes.POINTER(ctypes.c_bool)),
        ("verdict", ctypes.c_int64),
        ("argument", ctypes.c_int64),
        ("asked_for_index", ctypes.c_bool),
        ("may_be_recomputed", ctypes.c_bool),
        ("ops", ctypes.c_int64),
        ("elements", ctypes.c_int64),
        ("text", ctypes.c_char * 256),
    )

    def set_arguments(self, tensors: Sequence[Tensor], copied: Sequence[bool]) -> None:
        """The tensors must outlive the start of the block."""
        self.argument_count = count = len(tensors)
        self.arguments = (ctypes.c_void_p * count)(*[tensor._cdata for tensor in tensors])
        self.copied = (ctypes.c_bool * count)(*copied)

    def __enter__(self) -> None:
        _library.batchrules_begin_attempt(ctypes.byref(self))

    def __exit__(self, *_: object) -> None:
        _library.batchrules_end_attempt()


def on_mask_selection(select: Callable[[Tensor, Tensor, bool], Any]) -> None:
    """Lets `select(input, mask, flatten)` stand in for `input[mask]` and `masked_select`.

    It is called in a watched block, for a batched mask, and returns None to let the op run. It is
    not called in a backward pass that the block starts.
    """
    _hooks.impl("select_ragged", select, "CPU")
