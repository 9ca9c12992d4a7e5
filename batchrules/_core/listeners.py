"""Listens to the dispatcher, through csrc/core/listeners.cpp."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchrules._core import native, versions

Listener = Callable[[str], None]

_C: Any = torch._C  # its stubs lack some of the names used here
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_stop_listening = native.function("stop_listening", None, ctypes.c_uint64)
_is_stashed = native.function("is_stashed", ctypes.c_bool, ctypes.c_char_p)
_drop_stashed = native.function("drop_stashed", None, ctypes.c_char_p)
_fallback_warns = native.function("fallback_warns", ctypes.c_bool)


class _Channel:
    """One kind of event. Listeners are kept in torch's thread state, which autograd carries."""

    def __init__(self, function: str) -> None:
        self._key, self._callback = f"batchrules_{function}", _Callback(self._deliver)
        self._start_listening = native.function(function, ctypes.c_uint64, _Callback)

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
                stack.callback(_stop_listening, self._start_listening(self._callback))
            self._listeners().append(listener)
            stack.callback(self._listeners().remove, listener)
            yield


# In this block, a listener gets the name of each op that is dispatched under a transform.
ops = _Channel("listen_to_ops").listen

_fallbacks, _lock = _Channel("listen_to_fallbacks"), threading.Lock()
# An op that loops shows only by its warning, so both vmaps' process-wide flags must be on. These
# are the flags before each open block. They form one stack, as threads leave theirs in any order.
_flags_before: list[tuple[bool, bool]] = []


@contextlib.contextmanager
def fallbacks(listener: Listener) -> Iterator[None]:
    """Calls `listener` with the name of each op that loops over a batch, as it starts to."""
    with _lock:
        older_warns = _C._debug_only_are_vmap_fallback_warnings_enabled()
        _flags_before.append((_fallback_warns(), older_warns))
        _set_flags(True, True)
    try:
        with _fallbacks.listen(listener):
            yield
    finally:
        with _lock:
            _set_flags(*_flags_before.pop())


def _set_flags(warns: bool, older_warns: bool) -> None:
    _C._functorch._set_vmap_fallback_warning_enabled(warns)
    _C._debug_only_display_vmap_fallback_warnings(older_warns)
