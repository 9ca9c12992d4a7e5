"""Lets the global generators of NumPy and `random` hold a separate stream for each thread.

Neither has a hook, and replacing a module's functions would miss `from random import random`. So
for the length of a call, a few pointers inside these objects are replaced through ctypes.
"""

import _random
import ctypes
import functools
import hashlib
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any

COMMON = None  # the stream of the threads that have none of their own


class Pointer:
    """The field of a C object that holds the address `old`, and at times `new` in its place."""

    def __init__(self, owner: object, old: int, new: int) -> None:
        count = type(owner).__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
        self._fields = (ctypes.c_void_p * count).from_address(id(owner))
        self._place, self._old, self._new = list(self._fields).index(old), old, new

    def switch(self, on: bool) -> None:
        """Leaves the field alone if its owner has put something else there."""
        if self._fields[self._place] in (self._old, self._new):
            self._fields[self._place] = self._new if on else self._old


def keep_for_good(value: object) -> None:
    """A `Pointer` counts no references. This adds one that is never given up."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class GlobalGenerator:
    """A generator that holds one stream at a time. The states of the others are set aside.

    While it is switched on, each use of the generator runs in `with self`, which takes a lock and
    loads the stream that `stream_of_thread` names.
    """

    def __init__(self, stream_of_thread: Callable[[Any], Hashable], lock: Any) -> None:
        self._stream_of_thread, self._lock = stream_of_thread, lock
        self._loaded: Hashable = COMMON
        self._aside: dict[Hashable, Any] = {}
        self._is_loading = False

    def switch(self, on: bool) -> None:
        raise NotImplementedError

    def unrelated_to(self, state: Any) -> Any:
        """A state of a new stream, seeded by `state`."""
        raise NotImplementedError

    def _read(self) -> Any:
        raise NotImplementedError

    def _write(self, state: Any) -> None:
        raise NotImplementedError

    def __enter__(self) -> None:
        held = False
        try:
            held = self._lock.acquire()
            if not self._is_loading:
                self._load(self._stream_of_thread(self))
        except BaseException:
            if held:
                self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def get_state(self, stream: Hashable) -> Any:
        with self._lock:
            return self._aside[stream] if stream in self._aside else self._unhooked(self._read)

    def set_state(self, stream: Hashable, state: Any) -> None:
        with self._lock:
            self._aside[stream] = state
            if stream == self._loaded:
                self._load(stream)

    def drop(self, stream: Hashable) -> None:
        with self._lock:
            self._load(COMMON)
            self._aside.pop(stream, None)

    def recover(self) -> None:
        """Undo what an interrupt has left of this thread's last use."""
        if self._lock._is_owned():
            self._is_loading = False
        release(self._lock)

    def _load(self, stream: Hashable) -> None:
        """A state that is set aside counts over the loaded one, so any step may be the last."""
        if stream in self._aside:
            self._aside[self._loaded] = self.get_state(self._loaded)
            self._loaded = stream
            self._unhooked(self._write, self._aside[stream])
            del self._aside[stream]

    def _unhooked(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            self._is_loading = True
            result = method(*args)
            self._is_loading = False
        except BaseException:
            self._is_loading = False
            raise
        return result

    def _hooked(self, func: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return func(*args, **kwargs)

        return run


def release(lock: Any) -> None:
    """Let go of an `RLock`, however often this thread has taken it."""
    while lock._is_owned():
        lock.release()


class _MethodDef(ctypes.Structure):
    """CPython's `PyMethodDef`. A built-in method points to one, right after its header."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_void_p),
    )


# For METH_NOARGS and METH_O, a C function that calls the method's object with those arguments.
_CALLERS = {4: ctypes.pythonapi.PyObject_CallObject, 8: ctypes.pythonapi.PyObject_CallOneArg}


class Pythons(GlobalGenerator):
    """The generator's class gets one more base, in front of the C class that all methods end in."""

    def __init__(self, stream_of_thread: Callable[[Any], Hashable]) -> None:
        super().__init__(stream_of_thread, threading.RLock())
        self._generator: Any = vars(random)["_inst"]
        self._plain = type(self._generator)
        names = "random", "getrandbits", "seed", "getstate", "setstate"
        methods = {name: self._hooked(getattr(_random.Random, name)) for name in names}
        members = {
            "gauss_next": property(  # the second of a pair of normal draws
                self._hooked(lambda it: it.__dict__["gauss_next"]),
                self._hooked(lambda it, value: it.__dict__.update(gauss_next=value)),
            ),
            "__call__": lambda it, *bits: methods["getrandbits" if bits else "random"](it, *bits),
            "__reduce__": lambda it: (self._plain, (), it.getstate()),
        }
        base = type("Hooks", (_random.Random,), methods)
        self._class = type("Random", (self._plain, base), members)
        # These two were bound straight to the C class. Each is made to call `__call__`.
        bound = [
            x for x in (random.random, random.getrandbits) if type(x) is types.BuiltinMethodType
        ]
        self._definitions: list[_MethodDef] = []
        self._pointers = list(map(self._redirected, bound))

    def _redirected(self, method: object) -> Pointer:
        old = ctypes.c_size_t.from_address(id(method) + object.__basicsize__).value
        new = _MethodDef.from_buffer_copy(_MethodDef.from_address(old))
        new.function = ctypes.cast(_CALLERS[new.flags], ctypes.c_void_p)
        self._definitions.append(new)
        return Pointer(method, old, ctypes.addressof(new))

    def switch(self, on: bool) -> None:
        if on:
            self._generator.__class__ = self._class
        for pointer in self._pointers:
            pointer.switch(on)
        if not on:
            self._generator.__class__ = self._plain

    def unrelated_to(self, state: Any) -> Any:
        return random.Random(_seed_from(state)).getstate()

    def _read(self) -> Any:
        return self._generator.getstate()

    def _write(self, state: Any) -> None:
        self._generator.setstate(state)


class NumPys(GlobalGenerator):
    """The generator draws inside `with self.lock`, and this object takes the place of that lock."""

    def __init__(self, stream_of_thread: Callable[[Any], Hashable], bit_generator: Any) -> None:
        lock = bit_generator.lock
        is_reentrant = isinstance(lock, type(threading.RLock()))
        super().__init__(stream_of_thread, lock if is_reentrant else threading.RLock())
        self._module, self._bit_generator = sys.modules["numpy.random"], bit_generator
        self._generator = self._module.mtrand._rand
        self._pointer = Pointer(self._generator, id(lock), id(self))
        keep_for_good(self)  # `set_bit_generator` would give up a reference to it
        # These take no lock in the versions of NumPy whose lock is not reentrant.
        names = () if is_reentrant else ("seed", "get_state", "set_state")
        self._functions = {name: getattr(self._module, name) for name in names}
        self._wrappers = {name: self._hooked(func) for name, func in self._functions.items()}

    def switch(self, on: bool) -> None:
        self._pointer.switch(on)
        vars(self._module).update(self._wrappers if on else self._functions)

    def unrelated_to(self, state: Any) -> Any:
        bit_generator = type(self._bit_generator)(_seed_from(state))
        return self._module.RandomState(bit_generator).get_state(legacy=False)

    def _read(self) -> Any:
        return self._generator.get_state(legacy=False)

    def _write(self, state: Any) -> None:
        self._generator.set_state(state)


def _seed_from(state: Any) -> int:
    return int.from_bytes(hashlib.sha256(pickle.dumps(state)).digest())


_pythons, _numpys = functools.cache(Pythons), functools.lru_cache(maxsize=1)(NumPys)


def in_use(stream_of_thread: Callable[[Any], Hashable]) -> list[GlobalGenerator]:
    """Python's generator, and NumPy's if NumPy has been imported."""
    generators: list[GlobalGenerator] = [_pythons(stream_of_thread)]
    if numpy := sys.modules.get("numpy"):
        generators.append(_numpys(stream_of_thread, numpy.random.get_bit_generator()))
    return generators
