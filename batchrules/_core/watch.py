"""Listens to the dispatcher, through csrc/core/watch.cpp."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchrules._build import loader
from batchrules._core import native, versions

Listener = Callable[[str], None]

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_library = loader.library
_library.batchrules_unwatch.argtypes = [ctypes.c_uint64]
_is_stashed = native.function("is_stashed", ctypes.c_bool, ctypes.c_char_p)
_drop_stashed = native.function("drop_stashed", None, ctypes.c_char_p)
_C: Any = torch._C  # its stubs lack some of the names used here


class _Channel:
    """One kind of event. Listeners are kept in torch's thread state, which autograd carries."""

    def __init__(self, function: str) -> None:
        self._key = function
        self._watch = ctypes.PYFUNCTYPE(ctypes.c_uint64, _Callback)((function, _library))
        self._callback = _Callback(self._deliver)

    def _listeners(self) -> list[Listener]:
        return _C._get_obj_in_tls(self._key) if _is_stashed(self._key.encode()) else []

    def _deliver(self, op: bytes) -> None:
        for listener in self._listeners():
            listener(op.decode())

    @contextlib.contextmanager
    def listen(self, listener: Listener) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._listeners():
                versions.stash(self._key, [])
                stack.callback(_drop_stashed, self._key.encode())
                stack.callback(_library.batchrules_unwatch, self._watch(self._callback))
            self._listeners().append(listener)
            stack.callback(self._listeners().remove, listener)
            yield


class _FallbackWarnings:
    """Holds both vmaps' process-wide warning flags on while any thread listens."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before = True, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = (
                    _library.batchrules_fallback_warns(),
                    _C._debug_only_are_vmap_fallback_warnings_enabled(),
                )
                self._set(True, True)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._set(*self._before)

    @staticmethod
    def _set(functorch: bool, legacy: bool) -> None:
        _C._functorch._set_vmap_fallback_warning_enabled(functorch)
        _C._debug_only_display_vmap_fallback_warnings(legacy)


_library.batchrules_fallback_warns.restype = ctypes.c_bool
_fallbacks = _Channel("batchrules_watch_fallbacks")
_ops = _Channel("batchrules_watch_ops")
_warnings = _FallbackWarnings()


@contextlib.contextmanager
def fallbacks(listener: Listener) -> Iterator[None]:
    """Calls `listener` with the name of each op that loops over a batch, as it starts to."""
    with _warnings, _fallbacks.listen(listener):
        yield


def ops(listener: Listener) -> contextlib.AbstractContextManager[None]:
    """Calls `listener` with the name of each op that is dispatched under a transform."""
    return _ops.listen(listener)
