"""Saves tensors before they are edited, and puts them back.

It reads and writes through aliases that have no version, so autograd sees none of it.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._control_flow.state.edits import Edit, have_equal_values
from batchrules._core import attempt, storages, transforms


class _Binding(NamedTuple):
    """What `x.data = y` and `resize_` change, and the class, which a lazy parameter changes."""

    view: Tensor
    kind: type


def _place(view: Tensor) -> Hashable:
    return storages.storage_id(view), view.storage_offset(), view.shape, view.stride(), view.dtype


def _bind(tensor: Any, binding: _Binding) -> None:
    with attempt.unseen():
        tensor.data, tensor.__class__ = binding


def _write(view: Tensor, values: Tensor) -> None:
    with attempt.unseen(), torch.inference_mode(view.is_inference()):
        view.copy_(values)


def can_save(tensor: Tensor) -> bool:
    if transforms.is_traced() or transforms.is_wrapped(tensor):
        return False
    with attempt.unseen():
        return tensor.layout == torch.strided and not tensor.is_nested


class Journal:
    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[Tensor, Tensor]] = {}  # a view and its old values
        # A tensor that has died was a temporary view, and no state.
        self._bindings: dict[int, tuple[weakref.ref[Tensor], _Binding]] = {}

    def __bool__(self) -> bool:
        return bool(self._bindings)

    def save(self, tensor: Tensor, values: Tensor | None = None) -> None:
        """`values` are the old ones, if it has been edited already."""
        with attempt.unseen():
            view = tensor.data
            if (place := _place(view)) not in self._values:
                self._values[place] = view, view.clone() if values is None else values
        self.save_binding(tensor)

    def save_binding(self, tensor: Tensor) -> None:
        if id(tensor) not in self._bindings or self._bindings[id(tensor)][0]() is None:
            with attempt.unseen():
                self._bindings[id(tensor)] = (
                    weakref.ref(tensor),
                    _Binding(tensor.data, type(tensor)),
                )

    def has(self, tensor: Tensor) -> bool:
        """Whether it, or any part of its storage, is saved."""
        views = (view for view, _ in self._values.values())
        return id(tensor) in self._bindings or any(storages.share_memory(tensor, x) for x in views)

    def _rebound(self) -> list[tuple[Tensor, _Binding, _Binding]]:
        found = []
        with attempt.unseen():
            for reference, old in self._bindings.values():
                if (tensor := reference()) is not None:
                    new = _Binding(tensor.data, type(tensor))
                    if (_place(new.view), new.kind) != (_place(old.view), old.kind):
                        found.append((tensor, old, new))
        return found

    def edits(self) -> list[Edit]:
        """The `old` of each is a view, which has the old values once `undo` has run."""
        edits = [
            Edit(id(tensor), old, new, functools.partial(_bind, tensor, new), tensor)
            for tensor, old, new in self._rebound()
        ]
        for place, (view, _) in self._values.items():
            with attempt.unseen():
                values = view.clone()
            edits.append(Edit(place, view, values, functools.partial(_write, view, values), view))
        return edits

    def undo(self) -> None:
        for tensor, old, _ in self._rebound():
            _bind(tensor, old)
        for view, values in reversed(self._values.values()):  # views may overlap
            if not have_equal_values(view, values):  # it may be read-only, if its op raised
                _write(view, values)
        self._values, self._bindings = {}, {}
