"""Saves tensors before they are edited, and puts them back.

It reads and writes through `.data`, so autograd sees none of it.
"""

import functools
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from batchrules._control_flow.state.edits import Edit
from batchrules._control_flow.state.values import are_equal
from batchrules._core import storages, transforms, watch

# A binding is a tensor's `.data`, which `resize_` changes too, and its class, which a lazy
# parameter changes.
_Binding = tuple[Tensor, type]


def can_save(tensor: Tensor) -> bool:
    if transforms.is_traced() or transforms.is_wrapped(tensor):
        return False
    with watch.unseen():
        return tensor.layout == torch.strided and not tensor.is_nested


class Journal:
    """Holds the old values and bindings of the tensors that were saved since the last `undo`."""

    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[Tensor, Tensor]] = {}  # Each is a view and its values.
        # The references are weak, because a tensor that dies was a temporary view and no state.
        self._bindings: dict[int, tuple[weakref.ref[Tensor], _Binding]] = {}

    def __bool__(self) -> bool:
        return bool(self._bindings)

    def save(self, tensor: Tensor, values: Tensor | None = None) -> None:
        """Saves its values and its binding. If it has been edited already, pass its old values."""
        with watch.unseen():
            view = tensor.data
            if (place := _place(view)) not in self._values:
                self._values[place] = view, view.clone() if values is None else values
        self.save_binding(tensor)

    def save_binding(self, tensor: Tensor) -> None:
        if id(tensor) not in self._bindings or self._bindings[id(tensor)][0]() is None:
            with watch.unseen():
                self._bindings[id(tensor)] = weakref.ref(tensor), (tensor.data, type(tensor))

    def has(self, tensor: Tensor) -> bool:
        """Returns whether the tensor, or any part of its storage, has been saved."""
        shares = (storages.share_memory(tensor, view) for view, _ in self._values.values())
        return id(tensor) in self._bindings or any(shares)

    def undo(self) -> list[Edit]:
        """Puts the tensors back, and returns the edits that this has undone."""
        if not self:
            return []
        edits = []
        with watch.unseen():
            for key, (reference, old) in self._bindings.items():
                if (tensor := reference()) is None:
                    continue
                new = tensor.data, type(tensor)
                if _place(new[0]) != _place(old[0]) or new[1] is not old[1]:
                    edits.append(Edit(key, old, new, functools.partial(_bind, tensor, new), tensor))
                    _bind(tensor, old)
            # A view stands for its own old values, which it holds again after the second loop.
            for place, (view, _) in self._values.items():
                now = view.clone()
                edits.append(Edit(place, view, now, functools.partial(_write, view, now), view))
        for view, values in reversed(self._values.values()):  # The views may overlap.
            if not are_equal(view, values):  # If its op raised, the view may be read-only.
                _write(view, values)
        self._values, self._bindings = {}, {}
        return edits


def _place(view: Tensor) -> Hashable:
    return storages.storage_id(view), view.storage_offset(), view.shape, view.stride(), view.dtype


def _bind(tensor: Tensor, binding: _Binding) -> None:
    with watch.unseen():
        tensor.data, tensor.__class__ = binding


def _write(view: Tensor, values: Tensor) -> None:
    with watch.unseen(), torch.inference_mode(view.is_inference()):
        view.copy_(values)
