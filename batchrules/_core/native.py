"""Python's side of csrc/core/registry.cpp."""

import ctypes
from collections.abc import Iterator
from typing import Any

from batchrules._build.loader import library


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((f"batchrules_{name}", library))


class Filter(ctypes.Structure):
    """Which calls reach a Python rule. As in csrc/core/filter.h."""

    _fields_ = (
        ("any_of", ctypes.c_uint64),
        ("min_elements", ctypes.c_int64),
        ("loops_up_to", ctypes.c_int64),
        ("vmapped", ctypes.c_bool),
        ("skips_plain_calls", ctypes.c_bool),
        ("before_transforms", ctypes.c_bool),
        ("stock_fails", ctypes.c_char_p),
        ("loop_fails", ctypes.c_char_p),
    )


_Text, _Pointer = ctypes.c_char_p, ctypes.c_void_p
_links = _function("links", _Text)
_open_slot = _function("open_slot", _Text, _Text, _Text, ctypes.POINTER(_Pointer))
_install_link = _function("install_link", _Text, _Pointer, ctypes.c_int64)
_install_gate = _function("install_gate", _Text, _Pointer, ctypes.c_bool)
_install_derivative_gate = _function("install_derivative_gate", _Text, _Pointer, ctypes.c_int64)
_install_looped_gate = _function("install_looped_gate", _Text, _Pointer)
_install_filter = _function("install_filter", _Text, _Pointer, ctypes.POINTER(Filter))
_close_slot = _function("close_slot", None, _Pointer)

# Whether no call counts as small. It returns the earlier value.
set_any_size = _function("set_any_size", ctypes.c_bool, ctypes.c_bool)
# How often csrc/rules/values.cpp has found that the examples agree, on this thread.
answers_given = _function("answers_given", ctypes.c_int64)


def links() -> Iterator[tuple[str, int, str, str]]:
    """The op, stage, family and file of each C++ link, in the order that numbers them."""
    for line in _links().decode().splitlines():
        op, stage, family, file = line.split(" ", 3)
        yield op, int(stage), family, "csrc/" + file.rpartition("/csrc/")[2]


def _check(message: bytes | None) -> None:
    if message:
        raise RuntimeError(message.decode())


class Slot:
    """One dispatch key of one op. `close` brings back the kernel that it had when this was made."""

    def __init__(self, op: str, key: str) -> None:
        self._slot = _Pointer()
        _check(_open_slot(op.encode(), key.encode(), ctypes.byref(self._slot)))

    def install_link(self, number: int) -> None:
        _check(_install_link(self._slot, number))

    def install_gate(self, only_if_traced: bool) -> None:
        """Lets only calls in forward mode reach what has been installed since this was made."""
        _check(_install_gate(self._slot, only_if_traced))

    def install_derivative_gate(self, taken: int) -> None:
        """As `install_gate`, for calls of which one of these derivatives is taken."""
        _check(_install_derivative_gate(self._slot, taken))

    def install_looped_gate(self) -> None:
        """As `install_gate`, for the calls of a looped example."""
        _check(_install_looped_gate(self._slot))

    def install_filter(self, calls: Filter) -> None:
        """Likewise for the calls that a filter lets through."""
        _check(_install_filter(self._slot, calls))

    def close(self) -> None:
        _close_slot(self._slot)
