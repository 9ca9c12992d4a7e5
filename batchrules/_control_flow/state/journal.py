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
        self._spares: dict[Hashable, tuple[Tensor, Tensor]] = {}  # These have older values still.
        # The references are weak, because a tensor that dies was a temporary view and no state.
        self._bindings: dict[int, tuple[weakref.ref[Tensor], _Binding]] = {}

    def __bool__(self) -> bool:
        return bool(self._bindings)

    def save(self, tensor: Tensor) -> None:
        """Saves its values and its binding."""
        with watch.unseen():
            view = tensor.data
            if (place := _place(view)) not in self._values:
                self._values[place] = view, view.clone()
        self.save_binding(tensor)

    def save_spare(self, view: Tensor, values: Tensor) -> None:
        """Takes the old values of a view that may have been edited without a `save`."""
        with watch.unseen():
            self._spares.setdefault(_place(view), (view, values))
        self.save_binding(view)

    def save_binding(self, tensor: Tensor) -> None:
        if id(tensor) not in self._bindings or self._bindings[id(tensor)][0]() is None:
            with watch.unseen():
                self._bindings[id(tensor)] = weakref.ref(tensor), (tensor.data, type(tensor))

    def has(self, tensor: Tensor) -> bool:
        """Returns whether the tensor, or any part of its storage, has been saved."""
        saved = (self._values | self._spares).values()
        shares = (storages.share_memory(tensor, view) for view, _ in saved)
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
            # A view stands for its own old values, which it holds again after the loops below.
            edits += [_edit_of(place, view) for place, (view, _) in self._values.items()]
            unsaved = {place: _edit_of(place, view) for place, (view, _) in self._spares.items()}
        for view, values in reversed(self._values.values()):  # The views may overlap.
            if not are_equal(view, values):  # If its op raised, the view may be read-only.
                _write(view, values)
        for place, (view, values) in reversed(self._spares.items()):
            if not are_equal(view, values):  # Otherwise the saved edits were the only ones.
                _write(view, values)
                edits.append(unsaved[place])
        self._values, self._spares, self._bindings = {}, {}, {}
        return edits


def _place(view: Tensor) -> Hashable:
    return storages.storage_id(view), view.storage_offset(), view.shape, view.stride(), view.dtype


def _edit_of(place: Hashable, view: Tensor) -> Edit:
    now = view.clone()
    return Edit(place, view, now, functools.partial(_write, view, now), view)


def _bind(tensor: Tensor, binding: _Binding) -> None:
    with watch.unseen():
        tensor.data, tensor.__class__ = binding


def _write(view: Tensor, values: Tensor) -> None:
    with watch.unseen(), torch.inference_mode(view.is_inference()):
        view.copy_(values)
