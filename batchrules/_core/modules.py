"""Sees a module being called, and `functional_call` put tensors into one and take them out again.

Torch has no hook for the second. Global module hooks slow every module down, and make a compiled
one warn and compile again. So two methods are replaced for as long as anyone listens.
"""

import threading
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils._named_member_accessor import NamedMemberAccessor

from batchrules._core import autograd

_frames: Any = torch._C._dynamo.eval_frame
_swap, _call = NamedMemberAccessor.swap_tensors_dict, nn.Module._call_impl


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


class Listener(Protocol):
    swaps: list[Swap]  # each is appended once it is made
    known: set[int]  # the ids of modules that it need not meet again

    def meet(self, module: nn.Module) -> None:
        """The module is about to be called, or to have its tensors swapped."""


_lock = threading.Lock()
_listeners: dict[int, tuple[Listener, ...]] = {}  # by thread


def _swap_and_tell(
    self: NamedMemberAccessor, named_tensors: dict[str, Tensor], allow_missing: bool = False
) -> tuple[dict[str, Tensor], list[str]]:
    if torch.compiler.is_dynamo_compiling():  # a compiled graph holds its own parameters
        return _swap(self, named_tensors, allow_missing)
    listeners = _listeners.get(threading.get_ident(), ())
    for listener in listeners:
        if id(self.module) not in listener.known:
            _tell(listener, self.module)
    old, missing = _swap(self, named_tensors, allow_missing)
    swap = Swap(autograd.next_node_number(), self, dict(old), dict(named_tensors))
    for listener in listeners:
        listener.swaps.append(swap)
    return old, missing


def _tell_and_call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        for listener in _listeners.get(threading.get_ident(), ()):
            if id(self) not in listener.known:
                _tell(listener, self)
    return _call(self, *args, **kwargs)


def _tell(listener: Listener, module: nn.Module) -> None:
    listener.meet(module)


def _never_compile(function: Any, callees: Any) -> None:
    """The compiler may still take the function into a caller's graph."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    _frames.set_code_exec_strategy(function.__code__, strategy)


_never_compile(_swap_and_tell, _frames._FrameAction.SKIP)
_never_compile(_tell, _frames._FrameAction.SKIP)
_never_compile(_tell_and_call, _frames._FrameAction.DEFAULT)


def listen(listeners: tuple[Listener, ...]) -> None:
    """From now on these, and no others, hear of what this thread does."""
    with _lock:
        _listeners[threading.get_ident()] = listeners
        if not listeners:
            del _listeners[threading.get_ident()]
        _replace(nn.Module, "_call_impl", _call, _tell_and_call)
        _replace(NamedMemberAccessor, "swap_tensors_dict", _swap, _swap_and_tell)


def _replace(owner: type, name: str, original: Any, ours: Any) -> None:
    """Leaves the method alone if someone else has replaced it."""
    if vars(owner)[name] is (original if _listeners else ours):
        setattr(owner, name, ours if _listeners else original)


def parametrization_cache() -> dict[Any, Any] | None:
    """Inside `parametrize.cached()`, the dict in which torch keeps the modules' weights."""
    return parametrize._cache if parametrize._cache_enabled else None
