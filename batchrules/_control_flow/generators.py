"""Saves and restores the random generators that a function uses, unseen by other threads.

The process-wide generators are never rewound. When a thread inside `isolated` first uses one, the
thread takes the stream for itself, and the generator goes on with a new stream for the others. At
the end the generator gets the first stream back, unless another thread has begun on the new one.
So a program with one thread draws what it would draw without all this.
"""

import ctypes
import functools
import hashlib
import operator
import pickle
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from batchrules._control_flow import global_generators
from batchrules._control_flow.global_generators import (
    COMMON,
    GlobalGenerator,
    Pointer,
    keep_for_good,
)
from batchrules._core import hooks
from batchrules._core.transforms import is_traced

T = TypeVar("T")

_DEFAULT: Any = torch.default_generator
# The state of a CPU generator has its seed and position, these bytes, and spare normal draws.
_TWISTER = slice(24, 24 + 624 * 8)


class _Source(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    device: torch.device | None = None  # None if it is not torch's


def _of_generator(generator: torch.Generator) -> _Source:
    return _Source(generator.get_state, generator.set_state, generator.device)


def _of_stream(generator: GlobalGenerator, stream: int | None) -> _Source:
    return _Source(partial(generator.get_state, stream), partial(generator.set_state, stream))


@functools.cache
def _of_device(device: torch.device) -> _Source:
    module = torch.get_device_module(device)
    return _Source(
        lambda: module.get_rng_state(device),
        lambda state: module.set_rng_state(state, device),
        device,
    )


def _bytes(state: Any) -> bytes:
    if isinstance(state, Tensor):  # no op is called, since a transform or a mode would take it
        return ctypes.string_at(state.data_ptr(), state.nbytes)
    return pickle.dumps(state)


def _alike(first: Any, second: Any) -> bool:
    return first == second if isinstance(first, tuple) else _bytes(first) == _bytes(second)


def _unrelated_to(state: Tensor) -> Tensor:
    """Overwrites a CPU generator's state with a new stream. A seed would have only 32 bits."""
    words = hashlib.shake_128(_bytes(state)).digest(_TWISTER.stop - _TWISTER.start)
    rest = words.ljust(state.nbytes - _TWISTER.start, b"\0")
    ctypes.memmove(state.data_ptr() + _TWISTER.start, rest, len(rest))
    return state


class _Fork:
    """One thread's hold on the stream of a process-wide generator."""

    def __init__(self, common: _Source, own: _Source, unrelated_to: Callable[[Any], Any]) -> None:
        replace = partial(common.set_state, unrelated_to(common.get_state()))
        # No bytecode runs between these calls, so no other thread gets the interpreter.
        steps: list[Callable[[], Any]] = [common.get_state, replace, common.get_state]
        self.origin, _, self._left_at = map(operator.call, steps)
        self._common, self.own = common, own
        own.set_state(self.origin)

    def join(self) -> None:
        if _alike(self._common.get_state(), self._left_at):
            self._common.set_state(self.own.get_state())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forks: dict[object, _Fork] = {}  # by the process-wide generator
        self.generator: Any = torch.Generator()  # stands in for torch's


_thread = _Thread()
_isolated: set[int] = set()  # the threads
_hooked: set[GlobalGenerator] = set()
_switching = threading.RLock()


def is_isolated() -> bool:
    return threading.get_ident() in _isolated


def isolated(func: Callable[[], T]) -> T:
    """Runs `func` with generators that `States` can restore. Its draws must be hooked."""
    if is_isolated():
        return func()
    try:
        _isolate()
        result = func()
        _rejoin()
    except BaseException:
        _rejoin()
        raise
    return result


def _isolate() -> None:
    with _switching:
        _isolated.add(threading.get_ident())
        _set_default(_ALIAS)
        for generator in global_generators.in_use(_stream_of_thread):
            _hooked.add(generator)
            generator.switch(True)


def _rejoin() -> None:
    """It may be called again after an interrupt."""
    thread = threading.get_ident()
    global_generators.release(_switching)
    with _switching:
        for generator in _hooked:
            generator.recover()
        while _thread.forks:
            _thread.forks.popitem()[1].join()
        for generator in _hooked:
            generator.drop(thread)
        _isolated.discard(thread)
        if not _isolated:
            for generator in _hooked:
                generator.switch(False)
            _hooked.clear()
            _set_default(_DEFAULT)


def _stream_of_thread(generator: GlobalGenerator) -> int | None:
    if (thread := threading.get_ident()) not in _isolated:
        return COMMON
    if generator not in _thread.forks:
        common, own = _of_stream(generator, COMMON), _of_stream(generator, thread)
        _thread.forks[generator] = _Fork(common, own, generator.unrelated_to)
    return thread


def own_generator() -> torch.Generator | None:
    """The generator that stands in for the CPU's default one here, if any does."""
    if not is_isolated() or is_traced():
        return None
    if _DEFAULT not in _thread.forks:
        common, own = _of_generator(_DEFAULT), _of_generator(_thread.generator)
        _thread.forks[_DEFAULT] = _Fork(common, own, _unrelated_to)
    return _thread.generator


def is_default(generator: Any) -> bool:
    """Whether an op's `generator` argument means the default one. It may have a new wrapper."""
    return generator is None or generator._cdata in (_DEFAULT._cdata, _thread.generator._cdata)


class _Alias(torch.Generator):
    """It is the default generator to an op, and the thread's own one to Python.

    So `manual_seed`, `fork_rng` and checkpointing act on the generator that is drawn from.
    """

    def __init__(self) -> None:
        Pointer(self, super().__getattribute__("_cdata"), _DEFAULT._cdata).switch(True)
        keep_for_good(self)

    def __getattribute__(self, name: str) -> Any:
        own = own_generator() if hooks.ops_are_hooked() else None
        return getattr(own or _DEFAULT, name)


_ALIAS = _Alias()


def _set_default(generator: torch.Generator) -> None:
    vars(torch)["default_generator"] = vars(torch.random)["default_generator"] = generator


class States:
    """The present states of this thread's forks, and of the accelerators' default generators.

    The latter are rewound in place, because fused kernels draw from them and take no other.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        sources = {_of_device(x) for x in devices if x.type not in ("cpu", "meta")}
        if torch.cuda.is_initialized():  # the function may move its arguments there
            sources.add(_of_device(torch.device("cuda", torch.cuda.current_device())))
        sources.update(fork.own for fork in _thread.forks.values())
        self._saved = {source: source.get_state() for source in sources}

    @property
    def _states(self) -> dict[_Source, Any]:
        """A generator that was forked since then was at its fork's origin."""
        return {fork.own: fork.origin for fork in _thread.forks.values()} | self._saved

    def add(self, generator: torch.Generator) -> None:
        """Take in a generator of the user's, before its first draw."""
        if (source := _of_generator(generator)) not in self._states:
            self._saved[source] = source.get_state()

    def now(self) -> "States":
        """The present states of the same generators."""
        states = object.__new__(States)
        states._saved = {source: source.get_state() for source in self._states}
        return states

    def restore(self) -> None:
        assert is_isolated(), "Draws can be undone only inside Draws.isolated."
        for source, state in self._states.items():
            if not _alike(state, source.get_state()):
                source.set_state(state)

    def torch_has_moved(self) -> bool:
        return any(not _alike(at, x.get_state()) for x, at in self._states.items() if x.device)

    def others_have_moved(self) -> bool:
        return any(not _alike(at, x.get_state()) for x, at in self._states.items() if not x.device)

    def _unlike(self, other: "States") -> list[_Source]:
        mine, its = self._states, other._states
        return [x for x in mine.keys() & its.keys() if not _alike(mine[x], its[x])]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, States) and not self._unlike(other)

    def reseed_where_unlike(self, other: "States") -> None:
        """Of two states of one stream, nothing tells which is further on. Start a new stream."""
        for source in self._unlike(other):
            if source.device is not None:
                both = _bytes(self._states[source]) + _bytes(other._states[source])
                seed = int.from_bytes(hashlib.sha256(both).digest()[:7], "little")
                source.set_state(torch.Generator(source.device).manual_seed(seed).get_state())
