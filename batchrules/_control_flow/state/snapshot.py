"""Copies a module's attributes, finds which have changed, and puts them back.

A holder is anything whose contents are copied: a container, a NumPy array, or an object with
attributes. Contents are compared by identity, so the values of tensors are left to journal.py.
"""

import functools
import itertools
import operator
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._control_flow.state.edits import ABSENT, Edit
from batchrules._control_flow.state.values import (
    are_equal,
    attributes_of,
    is_hook_table,
    is_users,
    kind_of,
)
from batchrules._core import autograd, transforms, watch

# An attribute that is larger or deeper than this is taken to be data, and is not copied.
_MOST_VALUES, _DEEPEST, _LARGEST_ARRAY_BYTES = 2000, 4, 1 << 20
_LARGEST_SPARE_BYTES = 16 << 20
# Python and the compiler keep notes on classes and tensors, under names that start like this.
_NOTES = "__", "_abc_", "_dynamo", "_torchdynamo"
_NO_CONTENTS: dict[type, Any] = {OrderedDict: {}, dict: {}, set: []}
_TABLES = "_parameters", "_buffers", "_modules"

_Copy = tuple[Any, Any, nn.Module | None]  # This is a holder, its old contents and its module.
_Spare = tuple[Tensor, Tensor]  # This is a view of a tensor's memory, and its old values.


class Snapshot:
    """Copies `root` and all that it holds, except what has its id in `known`, and adds to that."""

    def __init__(self, root: Any, known: set[int]) -> None:
        self._known = known
        self.ids: list[int] = []  # These are the ids that it has added.
        self.tensors: list[Tensor] = []
        self._copies: list[_Copy] = []
        self._classes: list[tuple[nn.Module, type]] = []  # A lazy module changes its class.
        # Live views of the holders show at little cost that none has changed. A few have no view.
        self._views: list[Any] = []
        self._viewless: list[_Copy] = []
        self._empty: list[Any] = []  # Most holders are empty, and need no view.
        self._spares: list[tuple[Tensor, _Spare | None]] | None = None
        self._versions: list[int] = []
        self._add_attribute(root, None)
        self._lengths, self._items = self._look()

    def _look(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._views)), list(itertools.chain.from_iterable(self._views))

    def _is_new(self, value: Any) -> bool:
        if (key := id(value)) in self._known:
            return False
        self._known.add(key)
        self.ids.append(key)
        return True

    def _add_attribute(self, value: Any, module: nn.Module | None) -> None:
        self._room = _MOST_VALUES
        self._add(value, module, _DEEPEST)

    def _add(self, value: Any, module: nn.Module | None, depth: int) -> None:
        kind = kind_of(type(value))
        if kind is None or not (kind == "tuple" or self._is_new(value)):
            return
        if kind == "module":
            self._add_module(value)
        elif kind == "tensor":
            self.tensors.append(value)
            if vars(value):
                self._add_contents(value, module, depth)
            else:
                self._empty.append(vars(value))
                self._copies.append((value, {}, module))
        elif kind == "array":
            if value.nbytes <= _LARGEST_ARRAY_BYTES and value.flags.writeable:
                self._copy(value, module)
        elif kind == "object" and type(value).__dictoffset__:
            self._add(vars(value), module, depth)
        else:
            self._add_contents(value, module, depth)

    def _add_contents(self, holder: Any, module: nn.Module | None, depth: int) -> None:
        size = len(holder) if isinstance(holder, (dict, list, set, deque, tuple)) else 0
        if depth and size <= self._room:
            self._room -= size
            contents = holder if isinstance(holder, tuple) else self._copy(holder, module)
            for each in contents.values() if isinstance(contents, dict) else contents:
                self._add(each, module, depth - 1)

    def _add_module(self, module: nn.Module) -> None:
        self._classes.append((module, type(module)))
        for name, value in self._copy(vars(module), module).items():
            if type(value) in _NO_CONTENTS and not value:  # Most are tables of hooks.
                self._empty.append(value)
                self._copies.append((value, _NO_CONTENTS[type(value)], module))
            elif name in _TABLES and isinstance(value, dict):
                self._add_each(value, module)
            elif kind_of(type(value)):
                self._add_attribute(value, module)
        if id(type(module)) not in self._known:
            for cls in filter(is_users, filter(self._is_new, type(module).__mro__)):
                self._add_each(cls, module)
        if "_c" in vars(module):  # A scripted module keeps its buffers in C++.
            for part in module.modules():
                self._add_each(part, part)

    def _add_each(self, holder: Any, module: nn.Module) -> None:
        """Copies a holder of any size, and treats each of its values as an attribute."""
        for value in self._copy(holder, module).values():
            self._add_attribute(value, module)

    def _copy(self, holder: Any, module: nn.Module | None) -> Any:
        self._copies.append((holder, contents := _contents(holder), module))
        if isinstance(holder, dict):
            self._views += holder, holder.values()
        elif isinstance(holder, (type, Tensor)):
            self._views += vars(holder), vars(holder).values()
        elif isinstance(holder, (list, set, deque)):
            self._views.append(holder)
        else:
            self._viewless.append(self._copies[-1])
        return contents

    def changed(self) -> list[_Copy]:
        lengths, items = self._look()
        looks_same = lengths == self._lengths and not _differ(items, self._items)
        copies = self._viewless if looks_same and not any(self._empty) else self._copies
        return [copy for copy in copies if _has_changed(copy[0], copy[1])]

    def undo(self) -> list[Edit]:
        """Puts everything back, and returns the edits that this has undone."""
        if not (changed := self.changed()):
            return []
        edits = []
        for x, old in self._classes:
            if (new := type(x)) is not old:
                become = functools.partial(object.__setattr__, x, "__class__")
                edits.append(Edit((id(x), type), old, new, functools.partial(become, new), x))
                become(old)
        for holder, contents, module in changed:
            edits += _edits(holder, contents, None if module is None else weakref.ref(module))
            _refill(holder, contents)
        return edits

    def keep_spares(self, is_edited: Callable[[Tensor], bool]) -> None:
        """Prepares for edits that the watch cannot see, which compiled code and NumPy make.

        It notes each tensor's version, and keeps a spare copy of those that are no parameters. A
        tensor that has been edited already gets none, since its old values are gone.
        """
        if self._spares is None:
            with watch.unseen():
                self._spares = [
                    (x, (x.data, x.data.clone()) if _needs_spare(x) and not is_edited(x) else None)
                    for x in filter(_has_version, self.tensors)
                ]
        self._versions = [autograd.version(tensor) for tensor, _ in self._spares]

    def unseen_edits(self) -> Iterator[tuple[Tensor, _Spare | None]]:
        """Yields each tensor that was edited since the last look, and its spare if it has one."""
        rows = zip(self._spares or (), self._versions, strict=False)
        for i, ((tensor, spare), before) in enumerate(rows):
            # An edit through NumPy moves no version, but `.numpy()` fixes the storage's size.
            exposed = spare and not spare[0].untyped_storage().resizable() and not are_equal(*spare)
            if exposed or autograd.version(tensor) != before:
                yield tensor, spare
                self._versions[i] = autograd.version(tensor)


def _has_version(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (transforms.is_wrapped(tensor) or tensor.is_inference())


def _needs_spare(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and tensor.nbytes <= _LARGEST_SPARE_BYTES


def _contents(holder: Any) -> Any:
    """Copies what a holder holds into a dict, a list or an array."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, (list, set, deque)):
        return list(holder)
    if isinstance(holder, (type, Tensor)):
        return {name: x for name, x in vars(holder).items() if not name.startswith(_NOTES)}
    if isinstance(holder, nn.Module):
        return dict(holder.named_buffers(recurse=False, remove_duplicate=False))
    return holder.copy() if kind_of(type(holder)) == "array" else attributes_of(holder)


def _differ(first: Any, second: Any) -> bool:
    return len(first) != len(second) or any(map(operator.is_not, first, second))


def _has_changed(holder: Any, old: Any) -> bool:
    new = _contents(holder)
    if isinstance(old, dict):
        return list(new) != list(old) or _differ(new.values(), old.values())
    return _differ(new, old) if isinstance(old, list) else not are_equal(new, old)


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> list[tuple[Any, Any, Any]]:
    rows = ((name, old.get(name, ABSENT), new.get(name, ABSENT)) for name in old | new)
    return [(name, was, now) for name, was, now in rows if was is not now]


def _edits(holder: Any, old: Any, module: weakref.ref[nn.Module] | None) -> Iterator[Edit]:
    """Yields an edit for each name that has changed, or one for a holder that has no names."""
    if not isinstance(old, dict) or is_hook_table(holder):
        redo = functools.partial(_refill, holder, new := holder.copy())
        yield Edit(id(holder), old, new, redo, holder, None, module)
        return
    for name, was, now in _differences(old, _contents(holder)):
        redo = functools.partial(_assign, holder, name, now)
        yield Edit((id(holder), name), was, now, redo, holder, name, module)


def _assign(holder: Any, name: Any, value: Any) -> None:
    if value is ABSENT:
        holder.pop(name, None) if isinstance(holder, dict) else delattr(holder, name)
    elif isinstance(holder, dict):
        holder[name] = value
    else:
        setattr(holder, name, value)


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(contents, dict):
        if isinstance(holder, dict) and list(holder) != list(contents):
            holder.clear()  # This restores the order of the keys too.
        for name, _, value in _differences(_contents(holder), contents):
            _assign(holder, name, value)
    elif kind_of(type(holder)) == "array":
        holder[...] = contents
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
