"""Puts a link and its gate into the dispatcher, through csrc/core/registry.cpp."""

import ctypes
import weakref
from collections.abc import Iterator

from batchrules._core.native import function


class Gate(ctypes.Structure):
    """The conditions that a call must meet to reach a link, which csrc/core/gate.cpp checks."""

    _fields_ = (
        ("looped", ctypes.c_bool),  # The call belongs to a looped example, outside all transforms.
        ("forward_mode", ctypes.c_bool),  # An argument has a tangent.
        ("traced", ctypes.c_bool),  # A graph is being traced.
        ("vmapped", ctypes.c_bool),
        ("skips_plain_calls", ctypes.c_bool),  # An active transform would change the call.
        ("taken", ctypes.c_int64),  # One of these `Taken` derivatives is taken.
        ("any_of", ctypes.c_uint64),  # Each argument has a bit. `only_if` describes the rest.
        ("min_elements", ctypes.c_int64),
        ("stock_fails", ctypes.c_char_p),
    )


_Text, _Pointer = ctypes.c_char_p, ctypes.c_void_p
_links = function("links", _Text)
_new_slot = function(
    "new_slot", _Text, _Text, _Text, ctypes.c_int64, _Text, ctypes.POINTER(Gate), _Pointer
)
_define_proxy = function("define_proxy", _Text, _Text, _Text)
_install_slot = function("install_slot", _Text, _Pointer)
_remove_slot = function("remove_slot", None, _Pointer)
_delete_slot = function("delete_slot", None, _Pointer)


def links() -> Iterator[tuple[str, int, str, str]]:
    """Yields the op, stage, family and file of each C++ link, in the order that numbers them."""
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
    """One link on one dispatch key of one op.

    `kernel` is the number of a C++ link, or the name of an op whose CPU kernel answers each call.
    """

    def __init__(self, op: str, key: str, kernel: int | str, gate: Gate | None = None) -> None:
        self._slot = _Pointer()
        link = (kernel, None) if isinstance(kernel, int) else (0, kernel.encode())
        slot = ctypes.byref(self._slot)
        _check(_new_slot(op.encode(), key.encode(), *link, gate or Gate(), slot))
        weakref.finalize(self, _delete_slot, self._slot).atexit = False

    def install(self) -> None:
        _check(_install_slot(self._slot))

    def remove(self) -> None:
        _remove_slot(self._slot)
