"""Binds the functions that the C++ library exports."""

import ctypes
from typing import Any

from batchrules._build.loader import library


def function(name: str, result: Any = None, *arguments: Any) -> Any:
    """Returns `batchrules_{name}`, given the C types of its result and of its arguments."""
    return ctypes.PYFUNCTYPE(result, *arguments)((f"batchrules_{name}", library))
