"""Loads the C++ library, which defines the batchrules:: ops, and talks to its registry."""

import ctypes

from batchrules._build import cache
from batchrules._build import toolchain

toolchain.warn_if_untested()
PATH = cache.library()
try:
    # PyDLL keeps the GIL, so no other Python thread starts an op halfway through a switch.
    _library = ctypes.PyDLL(str(PATH))
except OSError as error:
    message = f"batchrules cannot load its compiled library. Delete {PATH.parent} to rebuild it."
    raise ImportError(message) from error
_library.batchrules_switch.argtypes = [ctypes.c_bool, ctypes.c_bool]
_library.batchrules_switch.restype = ctypes.c_char_p
_library.batchrules_kernels.restype = ctypes.c_char_p
# How often csrc/rules/values.cpp has found that the examples agree, on this thread.
answers_given = ctypes.PYFUNCTYPE(ctypes.c_int64)(("batchrules_answers_given", _library))

# The family of each op that has a C++ kernel, by the op's name.
FAMILIES: dict[str, str] = dict(map(str.split, _library.batchrules_kernels().decode().splitlines()))


def switch(enabled: bool, eager: bool) -> None:
    if error := _library.batchrules_switch(enabled, eager):
        raise RuntimeError(error.decode())
