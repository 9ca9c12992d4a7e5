"""The process-wide switch, and the list of rules that it installs."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.compiler.config
from torch._ops import OpOverload

from batchrules._build import loader
from batchrules._control_flow.methods import METHODS
from batchrules._core.plumbing import Entry, install


class Rule(NamedTuple):
    """One line of `rules()`."""

    op: str  # as the dispatcher names it: "aten::ctc_loss.Tensor"
    family: str
    language: str  # "C++" or "Python"


_lock = threading.RLock()
_table: dict[OpOverload, tuple[str, Entry]] = {}  # op: its family and its Python rule
_libraries: dict[str, torch.library.Library] = {}  # by namespace; they hold the Python kernels
_enabled = _eager = False
# The switch before each open `disabled` block. One stack, as threads leave theirs in any order.
_suspended: list[tuple[bool, bool]] = []


def enable(eager: bool = False) -> None:
    """Turn the rules on, as importing batchrules does.

    With `eager=True`, `F.ctc_loss` outside transforms also runs on our kernel. The latest call
    decides, so a plain `enable()` turns that off again.
    """
    _switch(True, bool(eager))


def disable() -> None:
    """Turn the rules off, which restores stock's kernels."""
    _switch(False, False)


def is_enabled() -> bool:
    """Whether the rules are on."""
    return _enabled


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run a block on stock's kernels, in every thread, then put the switch back as it was."""
    with _lock:
        _suspended.append((_enabled, _eager))
        disable()
    try:
        yield
    finally:
        with _lock:
            _switch(*_suspended.pop())


def rules() -> list[Rule]:
    """Every rule, sorted by op, whether the rules are on or off."""
    native = [Rule(op, family, "C++") for op, family in loader.FAMILIES.items() if _find(op)]
    python = [Rule(op.name(), family, "Python") for op, (family, _) in _table.items()]
    return sorted(native + python)


def add(op: OpOverload, family: str, entry: Entry) -> None:
    """Put a Python rule in the table, in place of any that the op has."""
    with _lock:
        before = _enabled, _eager
        disable()
        _table[op] = family, entry
        _switch(*before)


@functools.cache
def _find(name: str) -> OpOverload | None:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(
        getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None
    )


def _switch(enabled: bool, eager: bool) -> None:
    global _enabled, _eager
    with _lock:
        if (enabled, eager) == (_enabled, _eager):
            return
        while _libraries and not enabled:
            _libraries.popitem()[1]._destroy()
        loader.switch(enabled, eager)
        if enabled and not _enabled:
            _install_table()
        for method in METHODS:
            method.switch(enabled)
        _enabled, _eager = enabled, eager
        # Tracing dispatches in Python, and remembers which kernel it found.
        for op in (*_table, *filter(None, map(_find, loader.FAMILIES))):
            op._dispatch_cache.clear()
        _tag_compile_caches()


def _tag_compile_caches() -> None:
    """torch.compile's caches on disk are keyed by the user's code alone, before any rule has run.

    Without a tag, a process that lacks batchrules could be handed code that calls our ops.
    """
    users_tag = torch.compiler.config.cache_key_tag.partition("+libbatchrules")[0]
    ours = f"+{loader.PATH.stem}-{_eager}" if _enabled else ""
    torch.compiler.config.cache_key_tag = users_tag + ours


def _install_table() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, (_, entry) in _table.items():
            if op.namespace not in _libraries:
                _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
            install(_libraries[op.namespace], op, entry)
