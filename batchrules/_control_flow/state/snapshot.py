"""Copies what modules hold, finds what has changed, and puts it back.

It covers their attributes, the containers among those at any depth, and the attributes of other
objects that a module holds itself. Tensors are compared by identity: journal.py has their values.
"""

import functools
import itertools
import operator
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._control_flow.state.edits import Edit, has_hook_ids, has_state
from batchrules._core import attempt, autograd, transforms

_ABSENT: Any = type("Absent", (), {"__module__": "builtins"})()  # for a key that a dict lacks
_LARGEST_ARRAY = 1 << 20  # bytes; a larger NumPy array is taken to be data, and not state
_LARGEST_SPARE = 16 << 20  # bytes
_LEAF, _DICT, _SEQUENCE, _TUPLE, _ARRAY, _MODULE, _OBJECT = range(7)


def _classify(kind: type) -> int:
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    bases: list[Any] = [dict, (list, set, deque), tuple, array, nn.Module]
    found = (number for number, base in enumerate(bases, _DICT) if issubclass(kind, base))
    return next(found, _OBJECT if has_state(kind) else _LEAF)


_kind_of: Callable[[type], int] = functools.lru_cache(maxsize=1024)(_classify)
_chained = itertools.chain.from_iterable


class Snapshot:
    """`known` has the ids of what any snapshot of the call has taken in. This adds to it."""

    def __init__(self, known: set[int]) -> None:
        self._known = known
        self.ids: set[int] = set()  # of the modules, objects and containers in this one
        self.roots: list[nn.Module] = []  # modules that were not found inside another
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        # Each container, its copy and its module. The many that are empty need no copy.
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any], nn.Module | None]] = []
        self._sequences: list[tuple[Any, list[Any], nn.Module | None]] = []
        self._arrays: list[tuple[Any, Any, nn.Module | None]] = []
        self._empty: list[Any] = []
        self._views: list[Any] = []  # a live view of what each of those containers holds
        self._held: list[Any] = []  # all that they held, in one list
        self._spared = 0  # how much of that list `keep_spares` has looked at
        self._tensors: list[Tensor] = []
        self._spares: list[Tensor | None] = []
        self._versions: list[int] = []

    def add(self, root: Any) -> None:
        """Takes in a module with those inside it, or a container."""
        if isinstance(root, nn.Module):
            self.roots.append(root)
        pending: list[tuple[Any, int, nn.Module | None, bool]]
        known, ids, pending = self._known, self.ids, [(root, _kind_of(type(root)), None, True)]
        empty = self._empty
        for holder, kind, module, is_direct in pending:
            if (key := id(holder)) in known or key in ids or (kind == _OBJECT and not is_direct):
                continue
            if kind == _MODULE:
                self._modules.append(module := holder)
                self._classes.append(type(holder))
            if kind != _TUPLE:  # nothing here keeps a tuple alive
                ids.add(key)
            if kind >= _MODULE:
                is_direct, holder, kind = kind == _MODULE, vars(holder), _DICT
                ids.add(id(holder))
            for value in self._copy(holder, kind, module):
                # Most values are a module's empty tables of hooks.
                inner = _DICT if type(value) is OrderedDict else _kind_of(type(value))
                if _LEAF < inner <= _SEQUENCE and not value:
                    empty.append(value)
                elif inner:
                    pending.append((value, inner, module, is_direct))
        known |= ids

    def _copy(self, holder: Any, kind: int, module: nn.Module | None) -> Any:
        """Returns the values inside it."""
        if kind == _DICT:
            self._dicts.append((holder, dict(holder), module))
            holder = holder.values()
        elif kind == _SEQUENCE:
            self._sequences.append((holder, list(holder), module))
        elif kind == _TUPLE:
            return holder
        else:
            if holder.nbytes <= _LARGEST_ARRAY and holder.flags.writeable:
                self._arrays.append((holder, holder.copy(), module))
            return ()
        self._views.append(holder)
        self._held += holder
        return holder

    def has_changed(self) -> bool:
        if any(self._empty) or _differ(list(_chained(self._views)), self._held):
            return True
        return bool(self._arrays) and any(a.tobytes() != b.tobytes() for a, b, _ in self._arrays)

    def _changed(self) -> Iterator[tuple[Any, Any, nn.Module | None]]:
        """Each container that has changed, with its old contents and its module."""
        for holder, old, module in self._dicts:
            if list(holder) != list(old) or _differ(holder.values(), old.values()):
                yield holder, old, module
        yield from (x for x in self._sequences if _differ(x[0], x[1]))
        yield from (x for x in self._arrays if x[0].tobytes() != x[1].tobytes())
        for holder in {id(x): x for x in self._empty if x}.values():
            owners = (x for _, old, x in self._dicts if any(y is holder for y in old.values()))
            yield holder, {} if isinstance(holder, dict) else [], next(owners, None)

    def edits(self) -> list[Edit]:
        edits = [
            Edit((id(x), type), old, type(x), functools.partial(_become, x, type(x)), x)
            for x, old in zip(self._modules, self._classes, strict=True)
            if type(x) is not old
        ]
        for holder, old, module in self._changed():
            owner = None if module is None else weakref.ref(module)
            if not isinstance(holder, dict) or has_hook_ids(holder):
                new = holder.copy()
                apply = functools.partial(_refill, holder, new)
                edits.append(Edit(id(holder), old, new, apply, holder, None, owner))
                continue
            registers = module is not None and any(
                holder is x for x in (module._buffers, module._parameters)
            )
            for key in {**old, **holder}:
                was, new = old.get(key, _ABSENT), holder.get(key, _ABSENT)
                if new is not was:
                    apply = functools.partial(_assign, holder, key, new)
                    is_buffer = registers and isinstance(was, Tensor)
                    edit = Edit((id(holder), key), was, new, apply, holder, key, owner, is_buffer)
                    edits.append(edit)
        return edits

    def restore(self) -> None:
        for module, old in zip(self._modules, self._classes, strict=True):
            if type(module) is not old:
                _become(module, old)
        for holder, contents, _ in list(self._changed()):
            _refill(holder, contents)

    def keep_spares(self) -> None:
        """Compiled code edits a tensor with no op that the watch sees, and only its version tells.

        So before an example runs alone, this copies the tensors that are no parameters.
        """
        tensors = [x for x in self._held[self._spared :] if isinstance(x, Tensor)]
        self._spared = len(self._held)
        if tensors:
            with attempt.unseen():
                tensors = [x for x in tensors if _has_version(x)]
                self._tensors += tensors
                self._spares += [x.data.clone() if _needs_spare(x) else None for x in tensors]
                self._versions += map(autograd.version, tensors)

    def unseen_edits(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each tensor whose version has moved since the last look, and its spare if it has one."""
        before, self._versions = self._versions, list(map(autograd.version, self._tensors))
        if before == self._versions:
            return []
        rows = zip(self._tensors, self._spares, before, self._versions, strict=True)
        return [(tensor, spare) for tensor, spare, old, new in rows if old != new]


def _has_version(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (transforms.is_wrapped(tensor) or tensor.is_inference())


def _needs_spare(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and tensor.nbytes <= _LARGEST_SPARE


def name_of(roots: list[nn.Module], target: Any, key: Any = None) -> str | None:
    """The path from a root to a tensor's memory, to a container, or to a key of one."""
    for path, module in _chained(root.named_modules() for root in roots):
        prefix, tables = (
            path + "." if path else "",
            (module._parameters, module._buffers, vars(module)),
        )
        if target is module:
            return path or type(module).__name__
        if any(target is table for table in tables):
            return f"{prefix}{key}"
        for name, value in _chained(table.items() for table in tables):
            if _holds(value, target, depth=3):
                return prefix + name
    return None


def _holds(value: Any, target: Any, depth: int) -> bool:
    if isinstance(value, Tensor) and isinstance(target, Tensor):
        return value is target or transforms.share_memory(value, target)
    kind = _kind_of(type(value))
    if value is target or not depth or kind in (_LEAF, _ARRAY, _MODULE):
        return value is target
    inside = [vars(value)] if kind == _OBJECT else value.values() if kind == _DICT else value
    return any(_holds(each, target, depth - 1) for each in inside)


def _differ(first: Any, second: Any) -> bool:
    return len(first) != len(second) or any(map(operator.is_not, first, second))


def _become(module: nn.Module, kind: type) -> None:
    object.__setattr__(module, "__class__", kind)


def _assign(holder: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def _refill(holder: Any, contents: Any) -> None:
    if _kind_of(type(holder)) == _ARRAY:
        holder[...] = contents
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, value in contents.items():
            holder[key] = value
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
