"""Puts the results of the passes together, in the batch's order."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._control_flow.arguments import Rows, as_index
from batchrules._control_flow.state.values import are_equal
from batchrules._core import mapping, transforms
from batchrules._core.plumbing import Batched

_LARGE_ROW_BYTES = 1 << 14  # A row of this size is worth a copy of its own.
_LARGE_BYTES = 1 << 26  # A result of this size is allocated first, so an absurd one fails at once.


class Result(NamedTuple):
    """Holds what a pass returned, flattened. Each tensor among the leaves is a `Batched`."""

    leaves: list[Any]
    structure: pytree.TreeSpec

    @classmethod
    def of_example(cls, value: Any) -> "Result":
        leaves, structure = mapping.flatten_result(value)
        return cls([Batched(x, None, 1) if isinstance(x, Tensor) else x for x in leaves], structure)


class Stack:
    """Gives what `torch.stack` would give for each tensor among a loop's results.

    With `keep_layout`, each example is laid out as vmap gave it, which spares a transposing copy.
    """

    def __init__(self, name: str, size: int, out_dims: Any = 0, keep_layout: bool = False) -> None:
        self._name, self._size, self._out_dims = name, size, out_dims
        self._keep_layout = keep_layout
        self._structure: pytree.TreeSpec | None = None
        self._columns: list[_Stacked | _Shared] = []

    def add(self, rows: Rows, result: Result) -> None:
        leaves = self._matched(rows[0] if rows else 0, *result)
        for column, leaf in zip(self._columns, leaves, strict=True):
            column.add(rows, leaf)

    def result(self) -> Any:
        assert self._structure is not None
        leaves = [column.result() for column in self._columns]
        return leaves[0] if self._structure is mapping.LEAF else self._structure.unflatten(leaves)

    def _matched(self, row: int, leaves: list[Any], structure: pytree.TreeSpec) -> list[Any]:
        """Returns the leaves in the order of the first result's. That result makes the columns."""
        if self._structure is None:
            self._structure, self._first_row = structure, row
            dims = mapping.flatten_out_dims(self._out_dims, structure)
            if dims is None:
                raise ValueError(
                    f"{self._name}: out_dims is not compatible with the structure of the result. "
                    f"out_dims is {self._out_dims}, and the result is like {_outline(structure)}."
                )
            self._columns = [
                _Shared(self._name)
                if dim is None
                else _Stacked(self._name, self._size, dim, self._keep_layout)
                for dim in dims
            ]
        if structure is self._structure or structure == self._structure:
            return leaves
        if structure.num_nodes == self._structure.num_nodes:  # A dict's keys may be in any order.
            with contextlib.suppress(ValueError):
                return self._structure.flatten_up_to(structure.unflatten(leaves))
        raise RuntimeError(
            f"{self._name}: every example must give a result of the same structure, but that "
            f"of example {self._first_row} is like {_outline(self._structure)} and that of "
            f"example {row} is like {_outline(structure)}."
        )


def _outline(structure: pytree.TreeSpec) -> str:
    return repr(structure.unflatten([...] * structure.num_leaves)).replace("Ellipsis", "*")


class _Stacked:
    """Builds one tensor of the result. To save memory, it copies each part in as it comes."""

    def __init__(self, name: str, size: int, dim: int, keep_layout: bool) -> None:
        self._name, self._size, self._dim, self._keep_layout = name, size, dim, keep_layout
        self._first: tuple[int, tuple[int, ...]] | None = None  # This is a row and its shape.
        self._whole: Tensor | None = None
        # These parts are joined at the end, as they are small or cannot be copied in cheaply.
        self._held: list[Tensor] = []
        self._held_rows: list[int] = []

    def add(self, rows: Rows, leaf: Any) -> None:
        if not isinstance(leaf, Batched):
            raise ValueError(
                f"{self._name}: the function must only return Tensors, but its result holds "
                f"{type(leaf)}. For a value that all examples share, set its out_dims to None."
            )
        is_alone = len(rows) == 1 and leaf.bdim is None
        part = leaf.value.unsqueeze(0) if is_alone else leaf.front()
        if len(rows) == self._size and not is_alone:
            self._whole = part
            return
        self._check_shape(rows[0], part.shape[1:])
        row_bytes = part.numel() // len(rows) * part.element_size()
        is_small = row_bytes < _LARGE_ROW_BYTES and row_bytes * self._size < _LARGE_BYTES
        if (is_small and len(rows) == 1) or not _is_plain(part):
            self._held.append(part)
            self._held_rows += rows
        elif isinstance(index := as_index(rows), slice) or row_bytes < _LARGE_ROW_BYTES:
            whole = self._whole_for(part)
            whole[index] = part if isinstance(index, slice) else part.to(whole.dtype)
        else:
            for row, values in zip(rows, part, strict=True):  # This beats index_put_ by far.
                self._whole_for(part)[row] = values

    def _check_shape(self, row: int, shape: tuple[int, ...]) -> None:
        self._first = self._first or (row, shape)
        if shape != self._first[1]:
            (a, first), (b, second) = sorted([self._first, (row, shape)])
            raise RuntimeError(
                f"{self._name}: every example must give a result of the same shape, but example "
                f"{a} gives {tuple(first)} and example {b} gives {tuple(second)}. Pad the results "
                "to one shape, or reduce them."
            )

    def _whole_for(self, part: Tensor) -> Tensor:
        """Returns the whole, after allocating it or widening its dtype to take this part."""
        if self._whole is None:
            order = list(range(part.dim()))
            if self._keep_layout and 0 not in part.stride()[1:]:
                order[1:] = sorted(order[1:], key=part.stride, reverse=True)
            sizes = self._size, *part.shape[1:]
            self._whole = torch.empty_permuted(sizes, order, dtype=part.dtype, device=part.device)
        elif self._whole.dtype != part.dtype:
            self._whole = self._whole.to(torch.promote_types(self._whole.dtype, part.dtype))
        return self._whole

    def result(self) -> Tensor:
        whole = self._with_held() if self._held else self._whole
        assert whole is not None
        return whole.movedim(0, self._dim) if self._dim else whole

    def _with_held(self) -> Tensor:
        part = torch.cat(self._held)
        if self._whole is None and self._held_rows == list(range(self._size)):
            return part
        index = torch.tensor(self._held_rows, device=part.device)
        if self._whole is None:
            return part.index_select(0, index.argsort())
        whole = self._whole_for(part)
        return whole.index_copy_(0, index, part.to(whole.dtype))


def _is_plain(tensor: Tensor) -> bool:
    """Returns whether copying it into a part of another tensor costs no more than the copy."""
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided
    return ordinary and not tensor.requires_grad and not transforms.is_transformed()


class _Shared:
    """Holds a leaf of the result whose out_dims is None, and checks that the examples agree."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first: list[Any] = []

    def add(self, rows: Rows, leaf: Any) -> None:
        values = [leaf]
        if isinstance(leaf, Batched):
            values = [leaf.value] if leaf.bdim is None else list(leaf.value.unbind(leaf.bdim))
        self._first = self._first or values[:1]
        if not values or not all(x is self.result() or are_equal(x, self.result()) for x in values):
            raise ValueError(
                f"{self._name}: out_dims is None for a result that differs between the examples."
            )

    def result(self) -> Any:
        return self._first[0]
