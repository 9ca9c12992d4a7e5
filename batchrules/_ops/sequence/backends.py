"""Gives our ops their kernels on devices other than the CPU.

A backend is a module with a dict `KERNELS`, from an op's name to a function of that op's arguments.
The function checks them. Each op's `__init__.py` installs its backends.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchrules._build import loader  # noqa: F401 (defines the ops)

Kernels = Mapping[str, Callable[..., Any]]


def register(key: str, kernels: Kernels) -> torch.library.Library:
    """Uses a backend for a dispatch key, for as long as the returned library lives."""
    library = torch.library.Library("batchrules", "IMPL", key)
    with warnings.catch_warnings(action="ignore"):  # torch warns when a CPU kernel is replaced
        for name, kernel in kernels.items():
            library.impl(name, kernel)
    return library


def register_default(kernels: Kernels, cpu_variable: str) -> list[torch.library.Library]:
    """Uses a backend on each device that has no other, and on the CPU if the variable is 1."""
    libraries = [register("CompositeExplicitAutograd", kernels)]
    if os.environ.get(cpu_variable) == "1":
        libraries.append(register("CPU", kernels))
    return libraries
