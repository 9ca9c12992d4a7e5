"""Python's side of csrc/core/registry.cpp."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

from batchrules._build.loader import library


def function(name: str, result: Any = None, *arguments: Any) -> Any:
    """One that the C++ library exports, given the C types of its result and arguments."""
    return ctypes.PYFUNCTYPE(result, *arguments)((f"batchrules_{name}", library))


class Filter(ctypes.Structure):
    """Which calls reach a Python rule. As in csrc/core/filter.h."""

    _fields_ = (
        ("any_of", ctypes.c_uint64),
        ("min_elements", ctypes.c_int64),
        ("vmapped", ctypes.c_bool),
        ("skips_plain_calls", ctypes.c_bool),
        ("stock_fails", ctypes.c_char_p),
    )


_Text, _Pointer = ctypes.c_char_p, ctypes.c_void_p
_links = function("links", _Text)
_new_slot = function("new_slot", _Text, _Text, _Text, ctypes.POINTER(_Pointer))
_add_link = function("add_link", None, _Pointer, ctypes.c_int64)
_define_proxy = function("define_proxy", _Text, _Text, _Text)
_add_proxy = function("add_proxy", None, _Pointer, _Text)
_add_gate = function("add_gate", None, _Pointer, ctypes.c_bool)
_add_derivative_gate = function("add_derivative_gate", None, _Pointer, ctypes.c_int64)
_add_looped_gate = function("add_looped_gate", None, _Pointer)
_add_filter = function("add_filter", _Text, _Pointer, ctypes.POINTER(Filter))
_install_slot = function("install_slot", _Text, _Pointer)
_remove_slot = function("remove_slot", None, _Pointer)
_delete_slot = function("delete_slot", None, _Pointer)

# How often csrc/rules/values.cpp has found that the examples agree, on this thread.
answers_given = function("answers_given", ctypes.c_int64)


def links() -> Iterator[tuple[str, int, str, str]]:
    """The op, stage, family and file of each C++ link, in the order that numbers them."""
    for line in _links().decode().splitlines():
        op, stage, family, file = line.split(" ", 3)
        yield op, int(stage), family, "csrc/" + file.rpartition("/csrc/")[2]


def _check(message: bytes | None) -> None:
    if message:
        raise RuntimeError(message.decode())


def define_proxy(op: str, name: str) -> None:
    """Defines an op of this name, for good, with the schema of `op`."""
    _check(_define_proxy(op.encode(), name.encode()))


class Slot:
    """The C++ kernels that one link puts on one dispatch key of one op, each on top of the last."""

    def __init__(self, op: str, key: str) -> None:
        self._slot = _Pointer()
        _check(_new_slot(op.encode(), key.encode(), ctypes.byref(self._slot)))
        weakref.finalize(self, _delete_slot, self._slot).atexit = False

    def add_link(self, number: int) -> None:
        _add_link(self._slot, number)

    def add_proxy(self, name: str) -> None:
        """Answers each call with the CPU kernel of the op of this name."""
        _add_proxy(self._slot, name.encode())

    def add_gate(self, only_if_traced: bool) -> None:
        """Lets only calls in forward mode reach the link."""
        _add_gate(self._slot, only_if_traced)

    def add_derivative_gate(self, taken: int) -> None:
        """Lets only calls of which one of these derivatives is taken reach the link."""
        _add_derivative_gate(self._slot, taken)

    def add_looped_gate(self) -> None:
        """Lets only the calls of a looped example reach the link."""
        _add_looped_gate(self._slot)

    def add_filter(self, calls: Filter) -> None:
        _check(_add_filter(self._slot, calls))

    def install(self) -> None:
        _check(_install_slot(self._slot))

    def remove(self) -> None:
        _remove_slot(self._slot)
