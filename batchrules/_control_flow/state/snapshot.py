"""Copies what modules hold, finds what has changed, and puts it back.

It covers their attributes, and the containers and objects among those. Tensors are compared by
identity: journal.py has their values.
"""

import functools
import itertools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from batchrules._control_flow.state.edits import ABSENT, Edit, have_equal_values
from batchrules._control_flow.state.holders import (
    MOST_VALUES,
    Attributes,
    ClassAttributes,
    Kind,
    attributes_of,
    has_hook_ids,
    is_users,
    kind_of,
)
from batchrules._core import attempt, autograd, transforms

_LARGEST_ARRAY = 1 << 20  # bytes; a larger NumPy array is taken to be data
_LARGEST_SPARE = 16 << 20  # bytes
_DEEPEST = 4  # containers and objects between a module and a value
_NOTES = "__", "_abc_", "_dynamo", "_torchdynamo"  # prefixes of attributes that tools keep
_PLAIN = frozenset({OrderedDict, dict, set})
_TABLES = "_parameters", "_buffers", "_modules"  # of a module, which are taken in at any size

Owner = nn.Module | None  # the module that a container belongs to


class Snapshot:
    """`known` has the ids of what any snapshot of the call has taken in. This adds to it."""

    def __init__(self, known: set[int]) -> None:
        self._known = known
        self.ids: list[int] = []  # of the modules, objects and containers in this one
        self.roots: list[nn.Module] = []  # modules that were not found inside another
        self._classes: list[tuple[nn.Module, type]] = []  # a lazy module changes its own
        self._copies: list[tuple[Any, Any, Owner]] = []  # each container and what it held
        self._arrays: list[tuple[Any, Any, Owner]] = []
        self._empty: list[Any] = []  # the many containers that need no copy
        self._of_tensors: list[dict[str, Any]] = []  # the `__dict__` of each tensor
        # To see any change quickly: a live view of each container, and all that those held.
        self._views: list[Any] = []
        self._held: list[Any] = []
        self._room = 0  # for values, in the attribute that is being copied
        self._spared = 0  # how much of `_held` has been looked at by `keep_spares`
        self._tensors: list[Tensor] = []
        self._spares: list[tuple[Tensor, Tensor]] = []
        self._versions: list[int] = []

    def add(self, root: Any) -> None:
        """Takes in a module with those inside it, or a container."""
        if isinstance(root, nn.Module):
            self.roots.append(root)
        self._add_attribute(root, None)

    def _add_attribute(self, value: Any, module: Owner) -> None:
        self._room = MOST_VALUES
        self._add(value, module, _DEEPEST)

    def _is_new(self, holder: Any) -> bool:
        if (key := id(holder)) in self._known:
            return False
        self._known.add(key)
        self.ids.append(key)
        return True

    def _add_module(self, module: nn.Module) -> None:
        self._classes.append((module, type(module)))
        empty = self._empty
        for name, value in self._copied(vars(module), module).items():
            if type(value) not in _PLAIN:
                if kind_of(type(value)):
                    self._add_attribute(value, module)
            elif not value:  # most are tables of hooks
                empty.append(value)
            elif name in _TABLES:
                for each in self._copied(value, module).values():
                    self._add_attribute(each, module)
            else:
                self._add_attribute(value, module)
        classes = () if id(type(module)) in self._known else type(module).__mro__
        for cls in filter(is_users, filter(self._is_new, classes)):
            for name, value in self._copied(ClassAttributes(cls), module).items():
                if not name.startswith(_NOTES):
                    self._add_attribute(value, module)
        if "_c" in vars(module):  # it is scripted, and keeps its buffers in C++
            for part in module.modules():
                names = [name for name, _ in part.named_buffers(recurse=False)]
                self._copied(Attributes(part, names), part)

    def _add(self, value: Any, module: Owner, depth: int) -> None:
        kind = kind_of(type(value))
        if kind is Kind.TENSOR:
            self._of_tensors.append(value := vars(value))
            if not value:
                self._empty.append(value)
                return
            kind = Kind.DICT
        if kind is None or not (kind is Kind.TUPLE or self._is_new(value)):
            return
        if kind is Kind.MODULE:
            self._add_module(value)
        elif kind is Kind.ARRAY:
            if value.nbytes <= _LARGEST_ARRAY and value.flags.writeable:
                self._arrays.append((value, value.copy(), module))
        elif depth:
            holder = attributes_of(value) if kind is Kind.OBJECT else value
            if len(holder) <= self._room:
                self._room -= len(holder)
                contents = holder if kind is Kind.TUPLE else self._copied(holder, module)
                for each in contents.values() if isinstance(contents, dict) else contents:
                    self._add(each, module, depth - 1)

    def _copied(self, holder: Any, module: Owner) -> Any:
        is_mapping = isinstance(holder, (dict, Attributes))
        contents = dict(holder) if is_mapping else list(holder)
        self._copies.append((holder, contents, module))
        self._views.append(holder.values() if is_mapping else holder)
        self._held += self._views[-1]
        return contents

    def has_changed(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        if any(self._empty) or _differ(now, self._held):
            return True
        return bool(self._arrays) and any(a.tobytes() != b.tobytes() for a, b, _ in self._arrays)

    def _changed(self) -> Iterator[tuple[Any, Any, Owner]]:
        """Each container that has changed, with its old contents and its module."""
        filled = {id(x): x for x in self._empty if x}.values()
        copies: list[tuple[Any, Any, Owner]]
        copies = [(x, {} if isinstance(x, dict) else [], self._owner_of(x)) for x in filled]
        of_tensors = set(map(id, self._of_tensors))
        for holder, old, module in self._copies + copies:
            if isinstance(holder, ClassAttributes) or id(holder) in of_tensors:
                # Python and the compiler keep their own notes there, which are no state.
                notes = {key: value for key, value in holder.items() if key.startswith(_NOTES)}
                old = {key: x for key, x in old.items() if not key.startswith(_NOTES)} | notes
                has_changed = _differ(holder.values(), [old.get(key, ABSENT) for key in holder])
                has_changed |= len(old) != len(holder)
            elif isinstance(old, dict):
                has_changed = list(holder) != list(old) or _differ(holder.values(), old.values())
            else:
                has_changed = _differ(holder, old)
            if has_changed:
                yield holder, old, module
        yield from (x for x in self._arrays if x[0].tobytes() != x[1].tobytes())

    def _owner_of(self, holder: Any) -> Owner:
        return next((x for x, _ in self._classes if id(holder) in map(id, vars(x).values())), None)

    def edits(self) -> list[Edit]:
        edits = [
            Edit((id(x), type), old, type(x), functools.partial(_become, x, type(x)), x)
            for x, old in self._classes
            if type(x) is not old
        ]
        for holder, old, module in self._changed():
            owner = None if module is None else weakref.ref(module)
            place = id(holder.owner if isinstance(holder, Attributes) else holder)
            if not isinstance(old, dict) or has_hook_ids(holder):
                new = holder.copy()
                apply = functools.partial(_refill, holder, new)
                edits.append(Edit(place, old, new, apply, holder, None, owner))
                continue
            for key in {**old, **holder}:
                was, new = old.get(key, ABSENT), holder.get(key, ABSENT)
                if new is not was:
                    apply = functools.partial(_assign, holder, key, new)
                    edits.append(Edit((place, key), was, new, apply, holder, key, owner))
        return edits

    def restore(self) -> None:
        for module, old in self._classes:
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
                self._spares += [(x, x.data.clone()) for x in tensors if _needs_spare(x)]
                self._versions += map(autograd.version, tensors)

    def unseen_edits(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each tensor that has been edited since the last look, and its spare if it has one."""
        before, self._versions = self._versions, list(map(autograd.version, self._tensors))
        # An edit through NumPy moves no version, but `.numpy()` leaves a mark on the storage.
        edited = [
            (tensor, spare)
            for tensor, spare in self._spares
            if not tensor.untyped_storage().resizable() and not have_equal_values(tensor, spare)
        ]
        if before == self._versions:
            return [*edited]
        spares = {id(tensor): spare for tensor, spare in self._spares}
        rows = zip(self._tensors, before, self._versions, strict=True)
        return [*edited, *((x, spares.get(id(x))) for x, old, new in rows if old != new)]


def _has_version(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (transforms.is_wrapped(tensor) or tensor.is_inference())


def _needs_spare(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and tensor.nbytes <= _LARGEST_SPARE


def _differ(first: Any, second: Any) -> bool:
    return len(first) != len(second) or any(map(operator.is_not, first, second))


def _become(module: nn.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


def _assign(holder: MutableMapping[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(contents, dict):
        if isinstance(holder, dict) and list(holder) != list(contents):
            holder.clear()  # for the order of the keys
        for key in {**holder, **contents}:
            if holder.get(key, ABSENT) is not (value := contents.get(key, ABSENT)):
                _assign(holder, key, value)
    elif kind_of(type(holder)) is Kind.ARRAY:
        holder[...] = contents
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
