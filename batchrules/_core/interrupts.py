"""Lets Ctrl-C stop a long kernel, through csrc/core/interrupt.cpp, and cleans up after one."""

import contextlib
import ctypes
import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from batchrules._core import native

T = TypeVar("T")


def cleaning_up(func: Callable[[], T], clean_up: Callable[[BaseException], None]) -> T:
    """Calls `func`. If it raises, `clean_up` runs twice, as an interrupt may stop the first run."""
    try:
        try:
            return func()
        except BaseException as error:
            clean_up(error)
            raise
    except BaseException as error:
        clean_up(error)
        raise


def free_frames(error: BaseException) -> None:
    """Frees the locals of the frames that an error has left.

    An interrupt may leave one of torch's context managers suspended there. It exits when it is
    freed, which must happen before the thread's state is put back, and not at some later time.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A debugger's trace function may raise as its frame returns, which is then not among those.
    for frame in filter(None, (*frames, *(last.f_back for last in frames[-1:]))):
        with contextlib.suppress(RuntimeError):  # The frame is still running.
            frame.clear()
            _ = frame.f_locals  # Reading it drops the copy that a trace function has made.


def _run_signal_handlers() -> None:
    """Python runs the handlers of pending signals whenever it enters a function."""


_ops = torch.library.Library("_batchrules", "FRAGMENT")
_ops.define("run_signal_handlers() -> ()")
_ops.impl("run_signal_handlers", _run_signal_handlers, "CPU")
native.function("set_main_thread", None, ctypes.c_ulong)(threading.main_thread().ident or 0)
