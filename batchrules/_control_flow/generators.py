"""Saves and restores the state of every random generator that a function may use."""

import ctypes
import functools
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from batchrules._core.transforms import outside_transforms

_CPU = torch.device("cpu")


class _Source(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    device: torch.device | None = None  # None if it is not torch's


def _of_generator(generator: torch.Generator) -> _Source:
    return _Source(generator.get_state, generator.set_state, generator.device)


@functools.cache
def _of_device(device: torch.device) -> _Source:
    if device.type in ("cpu", "meta"):
        return _of_generator(torch.default_generator)
    module = torch.get_device_module(device)
    return _Source(
        lambda: module.get_rng_state(device),
        lambda state: module.set_rng_state(state, device),
        device,
    )


def _numpy_state() -> Any:
    return sys.modules["numpy.random"].get_state(legacy=False)


_PYTHON = _Source(random.getstate, random.setstate)
_NUMPY = _Source(_numpy_state, lambda state: sys.modules["numpy.random"].set_state(state))

_TWISTER_BYTES = 625 * 4


@functools.lru_cache(maxsize=1)
def _of_numpys_stream(bit_generator: Any) -> _Source:
    """NumPy's state but for one spare normal draw, in a hundredth of the time."""
    if type(bit_generator).__name__ != "MT19937":
        return _NUMPY
    address = lambda: bit_generator.ctypes.state_address
    return _Source(
        lambda: ctypes.string_at(address(), _TWISTER_BYTES),
        lambda state: ctypes.memmove(address(), state, _TWISTER_BYTES),
    )


def _alike(source: _Source, first: Any, second: Any) -> bool:
    if source is _NUMPY:  # a dict that holds an array
        return pickle.dumps(first) == pickle.dumps(second)
    if source.device is None:
        return bool(first == second)
    with outside_transforms():
        return bool(first.equal(second))


class States:
    """The present states of torch's default generators, and of NumPy's and Python's global ones."""

    def __init__(self, devices: Iterable[torch.device], exact: bool = False) -> None:
        """Unless `exact`, NumPy's next normal draw after `restore` may be another."""
        sources = {_of_device(_CPU), *map(_of_device, devices), _PYTHON}
        if torch.cuda.is_initialized():  # the function may move its arguments there
            sources.add(_of_device(torch.device("cuda", torch.cuda.current_device())))
        if numpy := sys.modules.get("numpy.random"):
            sources.add(_NUMPY if exact else _of_numpys_stream(numpy.get_bit_generator()))
        self._states = {source: source.get_state() for source in sources}

    def add(self, generator: torch.Generator) -> None:
        """Take in a generator of the user's, before its first draw."""
        if (source := _of_generator(generator)) not in self._states:
            self._states[source] = source.get_state()

    def now(self) -> "States":
        """The present states of the same generators."""
        states = object.__new__(States)
        states._states = {source: source.get_state() for source in self._states}
        return states

    def restore(self) -> None:
        for source, state in self._states.items():
            source.set_state(state)

    def torch_has_moved(self) -> bool:
        return any(self._has_moved(source) for source in self._states if source.device)

    def others_have_moved(self) -> bool:
        return any(self._has_moved(source) for source in self._states if not source.device)

    def _has_moved(self, source: _Source) -> bool:
        return not _alike(source, self._states[source], source.get_state())

    def _unlike(self, other: "States") -> list[_Source]:
        shared = self._states.keys() & other._states.keys()
        return [x for x in shared if not _alike(x, self._states[x], other._states[x])]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, States) and not self._unlike(other)

    def reseed_where_unlike(self, other: "States") -> None:
        """Of two states of one stream, nothing tells which is further on. Start a new stream."""
        for source in self._unlike(other):
            if source.device is not None:
                with outside_transforms():
                    both = bytes(self._states[source].tolist() + other._states[source].tolist())
                seed = int.from_bytes(hashlib.sha256(both).digest()[:7], "little")
                source.set_state(torch.Generator(source.device).manual_seed(seed).get_state())
