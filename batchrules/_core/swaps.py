"""Sees `functional_call` put tensors into a module and take them out again.

Torch has no hook for that. Global module hooks miss the calls of a compiled module, and make it
compile again each time that they are added. So one method is replaced for the length of a block.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils._named_member_accessor import NamedMemberAccessor

from batchrules._core import autograd

_frames: Any = torch._C._dynamo.eval_frame
_swap = NamedMemberAccessor.swap_tensors_dict


class Swap(NamedTuple):
    node_number: int  # of the first autograd node made after it
    accessor: NamedMemberAccessor
    old: dict[str, Tensor]
    new: dict[str, Tensor]

    @property
    def module(self) -> nn.Module:
        return self.accessor.module

    def undo(self) -> None:
        # In reverse, as two names may lead to one place.
        _swap(self.accessor, dict(reversed(self.old.items())), allow_missing=True)

    def redo(self) -> None:
        _swap(self.accessor, self.new, allow_missing=True)


_lock = threading.Lock()
_recordings: dict[int, tuple[int, list[Swap]]] = {}  # by the list's id, with its thread


def _swap_and_record(
    self: NamedMemberAccessor, named_tensors: dict[str, Tensor], allow_missing: bool = False
) -> tuple[dict[str, Tensor], list[str]]:
    old, missing = _swap(self, named_tensors, allow_missing)
    if not torch.compiler.is_dynamo_compiling():  # a compiled graph holds its own parameters
        swap = Swap(autograd.next_node_number(), self, dict(old), dict(named_tensors))
        for thread, swaps in list(_recordings.values()):
            if thread == threading.get_ident():
                swaps.append(swap)
    return old, missing


# The compiler may take it into a caller's graph, but must not compile it by itself.
_frames.set_code_exec_strategy(
    _swap_and_record.__code__,
    _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP),
)


@contextlib.contextmanager
def recorded() -> Iterator[list[Swap]]:
    """A block that lists this thread's swaps, in order."""
    swaps: list[Swap] = []
    accessor: Any = NamedMemberAccessor
    with _lock:
        _recordings[id(swaps)] = threading.get_ident(), swaps
        accessor.swap_tensors_dict = _swap_and_record
    try:
        yield swaps
    finally:
        with _lock:
            del _recordings[id(swaps)]
            if not _recordings:
                accessor.swap_tensors_dict = _swap
