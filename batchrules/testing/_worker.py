"""Runs the OpInfo checks in another process, so that a crash or a hang costs one result."""

import functools
import importlib
import multiprocessing
import signal
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, Self

import torch

from batchrules.testing._derivatives import DERIVATIVES
from batchrules.testing._outcomes import Finding
from batchrules.testing._transforms import TRANSFORMS

_OPINFO = "batchrules.testing._opinfo"
_TIMEOUT_SECONDS = 600


class Worker:
    """Use it in a `with` block. Its process starts at the first call, and again after a crash."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def names(self) -> list[str]:
        return self.call(_opinfo, "names")

    def check(self, name: str) -> list[Finding]:
        batching = self.findings(lambda transforms: self.call(_opinfo, "check", name, transforms))
        return batching + self.check_derivatives(name)

    def check_derivatives(self, name: str) -> list[Finding]:
        run = functools.partial(self.call, _opinfo, "check_derivatives", name)
        return self.findings(run, tuple(DERIVATIVES))

    def survey(self, name: str, stock: bool) -> list[Finding]:
        return self.findings(lambda ts: self.call(_opinfo, "survey", name, ts, stock))

    def findings(
        self,
        run: Callable[[Sequence[str]], list[Finding]],
        transforms: Sequence[str] = tuple(TRANSFORMS),
    ) -> list[Finding]:
        """Runs the transforms together, or after a crash one by one, to see which it was."""
        try:
            return run(transforms)
        except BrokenProcessPool:
            if len(transforms) == 1:
                return [Finding(transforms[0], "crash", "the process died or timed out")]
        return [finding for each in transforms for finding in self.findings(run, [each])]

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self._pool is None:
            # Forked from a clean server: a restart is quick, and owes nothing to this process.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([_OPINFO])
            self._pool = ProcessPoolExecutor(1, context)
        try:
            return self._pool.submit(_in_time, fn, *args).result()
        except BrokenProcessPool:
            self._stop()
            raise

    def _stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def _in_time(fn: Callable[..., Any], *args: Any) -> Any:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    signal.alarm(_TIMEOUT_SECONDS)  # unhandled, so it ends the process
    try:
        return fn(*args)
    finally:
        signal.alarm(0)


def _opinfo(function: str, *args: Any) -> Any:
    return getattr(importlib.import_module(_OPINFO), function)(*args)
