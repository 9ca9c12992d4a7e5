"""Gives the batchrules::ctc_* ops their kernels on devices other than the CPU.

A backend is a module with a dict `KERNELS`, from an op's name to a function. That gets a `Call`,
whose shapes are checked, and then the op's leading tensors. Labels and lengths are the backend's to
check. A line at the end of this file installs it.
"""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchrules._ops.ctc import checks, torch_ops
from batchrules._ops.ctc.call import ARGUMENT_COUNT, Call


def _checked(name: str, kernel: Callable[..., Any], *args: Any) -> Any:
    checks.check_shapes(name, args)
    operands = args[:-ARGUMENT_COUNT]
    call = Call(*args[-ARGUMENT_COUNT:], operands=operands)
    return kernel(call, *operands)


def register(key: str, kernels: Mapping[str, Callable[..., Any]]) -> torch.library.Library:
    """Use a backend for a dispatch key, for as long as the returned library lives."""
    library = torch.library.Library("batchrules", "IMPL", key)
    with warnings.catch_warnings(action="ignore"):  # torch warns when a CPU kernel is replaced
        for name, kernel in kernels.items():
            library.impl(name, functools.partial(_checked, name, kernel))
    return library


_libraries = [register("CompositeExplicitAutograd", torch_ops.KERNELS)]
if os.environ.get("BATCHRULES_CTC_NATIVE") == "1":
    _libraries.append(register("CPU", torch_ops.KERNELS))
