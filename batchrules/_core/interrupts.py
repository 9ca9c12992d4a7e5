"""Python's side of csrc/core/interrupt.cpp, which lets Ctrl-C stop a long kernel."""

import ctypes
import threading

import torch

from batchrules._build.loader import library


def _run_signal_handlers() -> None:
    """Python runs the handlers of pending signals whenever it enters a function."""


_ops = torch.library.Library("_batchrules", "FRAGMENT")
_ops.define("run_signal_handlers() -> ()")
_ops.impl("run_signal_handlers", _run_signal_handlers, "CPU")
library.batchrules_set_main_thread(ctypes.c_ulong(threading.main_thread().ident or 0))
