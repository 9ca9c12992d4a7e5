"""Puts the results of groups and of single examples together, in the batch's order."""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._control_flow.arguments import Rows, as_index
from batchrules._control_flow.attempts import Result
from batchrules._core import mapping, transforms
from batchrules._core.plumbing import Batched

_STREAMED_BYTES = 1 << 14  # below this, one stack at the end beats a copy for each example
_HELD_BYTES = 1 << 26  # a larger result is allocated first, so that an absurd one fails at once


class Stack:
    """What `torch.stack` gives for each tensor among a loop's results.

    With `keep_layout`, each example is laid out as vmap gave it, which spares a transposing copy.
    """

    def __init__(self, name: str, size: int, out_dims: Any = 0, keep_layout: bool = False) -> None:
        self._keep_layout = keep_layout
        self._name, self._size, self._out_dims = name, size, out_dims
        self._structure: pytree.TreeSpec | None = None
        self._columns: list[_Stacked | _Shared] = []
        self._first_row = 0

    def add_group(self, rows: Rows, result: Result) -> None:
        leaves = self._match(rows[0] if rows else 0, result.leaves, result.structure)
        for column, leaf in zip(self._columns, leaves, strict=True):
            column.add_group(rows, leaf)

    def add_example(self, row: int, result: Any) -> None:
        if self._structure is mapping.LEAF and isinstance(result, Tensor):
            self._columns[0].add_example(row, result)
        else:
            self.add_leaves(row, *mapping.flatten_result(result))

    def add_leaves(self, row: int, leaves: list[Any], structure: pytree.TreeSpec) -> None:
        """One example's result, already flattened."""
        leaves = self._match(row, leaves, structure)
        for column, leaf in zip(self._columns, leaves, strict=True):
            column.add_example(row, leaf)

    def result(self) -> Any:
        assert self._structure is not None
        leaves = [each.result() for each in self._columns]
        return leaves[0] if self._structure is mapping.LEAF else self._structure.unflatten(leaves)

    def _match(self, row: int, leaves: list[Any], structure: pytree.TreeSpec) -> list[Any]:
        """The leaves, in the order of the first result's."""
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
        if structure.num_nodes == self._structure.num_nodes:  # a dict's keys may be in any order
            with contextlib.suppress(ValueError):
                return self._structure.flatten_up_to(structure.unflatten(leaves))
        raise RuntimeError(
            f"{self._name}: every example must give a result of the same structure, but that "
            f"of example {self._first_row} is like {_outline(self._structure)} and that of "
            f"example {row} is like {_outline(structure)}."
        )


def _outline(structure: pytree.TreeSpec) -> str:
    return repr(pytree.tree_unflatten([...] * structure.num_leaves, structure)).replace(
        "Ellipsis", "*"
    )


class _Stacked:
    """One tensor of the result. Where it can, it holds the whole and one part at a time."""

    def __init__(self, name: str, size: int, dim: int, keep_layout: bool) -> None:
        self._name, self._size, self._dim, self._keep_layout = name, size, dim, keep_layout
        self._first: tuple[int, tuple[int, ...]] | None = None  # a row and its shape
        self._whole: Tensor | None = None
        self._groups: list[tuple[Rows, Tensor]] = []  # not yet in the whole
        self._examples: dict[int, Tensor] = {}  # likewise

    def add_group(self, rows: Rows, leaf: Any) -> None:
        self._check_type(leaf, Batched)
        part = leaf.front()
        if len(rows) == self._size:
            self._whole = part
            return
        self._check_shape(rows[0], part.shape[1:])
        if not _is_plain(part):
            self._groups.append((rows, part))
            return
        whole, runs = self._whole_for(part), _runs(rows)
        if len(runs) > 2 and part.nbytes < _STREAMED_BYTES * len(runs):
            whole[as_index(rows)] = part.to(whole.dtype)
            return
        for place, length in runs:  # a copy is several times faster than index_put_
            whole.narrow(0, rows[place], length).copy_(part.narrow(0, place, length))

    def add_example(self, row: int, leaf: Any) -> None:
        if not (self._first and isinstance(leaf, Tensor) and leaf.shape == self._first[1]):
            self._check_type(leaf, Tensor)
            self._check_shape(row, leaf.shape)
        size = leaf.numel() * leaf.element_size()
        if (size >= _STREAMED_BYTES or size * self._size >= _HELD_BYTES) and _is_plain(leaf):
            self._whole_for(leaf[None])[row] = leaf
        else:
            self._examples[row] = leaf

    def _check_type(self, leaf: Any, expected: type) -> None:
        if not isinstance(leaf, expected):
            raise ValueError(
                f"{self._name}: the function must only return Tensors, but its result holds "
                f"{type(leaf)}. For a value that all examples share, set its out_dims to None."
            )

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
        if self._examples:
            self._groups.append((list(self._examples), torch.stack(list(self._examples.values()))))
        whole = self._with_groups() if self._groups else self._whole
        assert whole is not None
        return whole.movedim(0, self._dim) if self._dim else whole

    def _with_groups(self) -> Tensor:
        rows = [row for group, _ in self._groups for row in group]
        parts = [part for _, part in self._groups]
        part = torch.cat(parts) if len(parts) > 1 else parts[0]
        if rows == list(range(self._size)):
            return part
        index = torch.tensor(rows, device=part.device)
        if self._whole is None:
            return part.index_select(0, index.argsort())
        whole = self._whole_for(part)
        return whole.index_copy_(0, index, part.to(whole.dtype))


def _runs(rows: Rows) -> list[tuple[int, int]]:
    """Where in `rows` each stretch of adjacent rows starts, and its length."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return [(0, len(rows))]
    starts = [0, *(i for i in range(1, len(rows)) if rows[i] != rows[i - 1] + 1), len(rows)]
    return [(start, stop - start) for start, stop in itertools.pairwise(starts)]


def _is_plain(tensor: Tensor) -> bool:
    """Whether copying it into a part of another tensor costs no more than the copy."""
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided
    return ordinary and not tensor.requires_grad and not transforms.is_transformed()


class _Shared:
    """A part of the result for which out_dims is None."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._values: list[Any] = []

    def add_group(self, rows: Rows, leaf: Any) -> None:
        if not isinstance(leaf, Batched):
            self._add(leaf)
        elif leaf.bdim is None:
            self._add(leaf.value)
        elif not rows:
            self._refuse()
        else:
            for value in leaf.value.unbind(leaf.bdim):
                self._add(value)

    def add_example(self, row: int, leaf: Any) -> None:
        self._add(leaf)

    def _add(self, value: Any) -> None:
        if not self._values:
            self._values.append(value)
        elif value is not self._values[0] and not _equal(value, self._values[0]):
            self._refuse()

    def _refuse(self) -> None:
        raise ValueError(
            f"{self._name}: out_dims is None for a result that differs between the examples."
        )

    def result(self) -> Any:
        return self._values[0]


def _equal(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and bool(first == second)
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
