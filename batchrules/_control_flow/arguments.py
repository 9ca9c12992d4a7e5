"""Cuts the arguments of a mapped call down to a group of examples, or to one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._core import autograd, overrides, storages, transforms

Rows = Sequence[int]  # places in the batch, in rising order


@dataclass
class Arguments:
    """The flat arguments of one call."""

    size: int
    leaves: list[Any]
    dims: list[int | None]
    rebuild: Callable[[Sequence[Any]], Any]  # from leaves to what the function is called with
    structure: pytree.TreeSpec
    keywords: Any = None  # a pytree that the function gets besides

    @classmethod
    def of_tree(
        cls,
        size: int,
        leaves: list[Any],
        dims: list[int | None],
        structure: pytree.TreeSpec,
        keywords: Any = None,
    ) -> "Arguments":
        """`structure` is that of a tuple of arguments."""
        is_flat = structure.num_nodes == structure.num_children + 1 == len(leaves) + 1
        return cls(
            size, leaves, dims, tuple if is_flat else structure.unflatten, structure, keywords
        )

    def __post_init__(self) -> None:
        # The place among the leaves, the tensor and the batch dim of each batched argument.
        self.batched = [(i, self.leaves[i], d) for i, d in enumerate(self.dims) if d is not None]
        self._edits: list[tuple[int, Rows, Tensor, bool]] = []  # see `put_back`
        self._has_own_rows: dict[int, bool] = {}

    def why_only_a_loop(self) -> str:
        """Why vmap cannot wrap these arguments, or "" if it can."""
        for _, tensor, _ in self.batched:
            if has_own_functions(tensor):
                return f"an argument is a {type(tensor).__name__}, and vmap would drop its class"
            if tensor.layout not in (torch.strided, torch.sparse_coo, torch.jagged):
                return f"vmap cannot batch a tensor of layout {tensor.layout}"
        return ""

    def of_group(self, rows: Rows) -> list[Tensor]:
        """These rows of each batched argument."""
        if len(rows) == self.size:
            return [tensor for _, tensor, _ in self.batched]
        index = as_index(rows)
        return [_take(tensor, dim, index) for _, tensor, dim in self.batched]

    def with_batched(self, tensors: Sequence[Tensor]) -> Any:
        """What to call the function with, given a stand-in for each batched argument."""
        if len(tensors) == len(self.leaves):
            return self.rebuild(tensors)
        leaves = self.leaves.copy()
        for (place, _, _), tensor in zip(self.batched, tensors, strict=True):
            leaves[place] = tensor
        return self.rebuild(leaves)

    def of_examples(self, rows: Rows) -> Iterator[tuple[Sequence[Tensor], list[bool]]]:
        """Each row of the batched arguments, and which are copies. An edit reaches the caller's."""
        copied = [self._needs_copies(number) for number in range(len(self.batched))]
        columns = [
            self._copies(number, rows) if copied[number] else map(partial(tensor.select, dim), rows)
            for number, (_, tensor, dim) in enumerate(self.batched)
        ]
        return ((tensors, copied) for tensors in zip(*columns, strict=True))

    def _needs_copies(self, number: int) -> bool:
        """The backward of each select would fill a whole batch, and unbind's cannot be edited."""
        tensor = self.batched[number][1]
        has_backward = tensor.requires_grad and torch.is_grad_enabled()
        return has_backward and not has_own_functions(tensor) and self.can_edit_a_copy(number)

    def _copies(self, number: int, rows: Rows) -> Iterator[Tensor]:
        _, tensor, dim = self.batched[number]
        taken, version = _take(tensor, dim, as_index(rows)), autograd.version(tensor)
        copies, edits = [view.clone() for view in taken.unbind(dim)], len(self._edits)
        for row, copy in zip(rows, copies, strict=True):
            before = autograd.version(copy)
            yield copy
            if autograd.version(copy) != before:
                self.put_back(number, [row], copy.unsqueeze(dim))
        if len(self._edits) > edits or autograd.version(tensor) != version:
            return
        if transforms.is_transformed() or tensor.is_meta:
            return
        # An edit through `.data` or NumPy changes no version.
        edited = torch.stack([copy.detach() for copy in copies], dim)
        if not edited.equal(taken):
            self.put_back(number, rows, edited, through_data=True)

    def can_edit_a_copy(self, number: int) -> bool:
        """False if an edit of this batched argument would show in another example or argument."""
        _, tensor, _ = self.batched[number]
        if tensor.layout != torch.strided or transforms.overlaps_itself(tensor):
            return False
        return self._sharers[_memory(tensor)] == 1

    @cached_property
    def _sharers(self) -> Counter[int]:
        """How many of the arguments' tensors each storage has."""
        tensors = (
            x for x in self.leaves + pytree.tree_leaves(self.keywords) if isinstance(x, Tensor)
        )
        return Counter(_memory(x) for x in tensors if x.layout == torch.strided)

    def has_own_rows(self, number: int) -> bool:
        """Whether an edit of one row of this batched argument would show in no other example."""
        if number not in self._has_own_rows:
            is_own = self.can_edit_a_copy(number) or self._shares_only_within_rows(number)
            self._has_own_rows[number] = is_own
        return self._has_own_rows[number]

    def _shares_only_within_rows(self, number: int) -> bool:
        """As `ids[:, :-1]` and `ids[:, 1:]` do."""
        _, tensor, dim = self.batched[number]
        if tensor.layout != torch.strided or transforms.is_wrapped(tensor):
            return False
        step, starts, ends = tensor.stride(dim), [], []
        for leaf, at in zip(self.leaves, self.dims, strict=True):
            if isinstance(leaf, Tensor) and storages.share_memory(leaf, tensor):
                if at is None or leaf.stride(at) != step or leaf.dtype != tensor.dtype:
                    return False
                row = leaf.select(at, 0)
                reach = sum((size - 1) * x for size, x in zip(row.shape, row.stride(), strict=True))
                starts.append(row.storage_offset())
                ends.append(starts[-1] + reach)
        return max(ends) - min(starts) < step

    def put_back(self, number: int, rows: Rows, edited: Tensor, through_data: bool = False) -> None:
        """Keeps an edited copy of some rows for `write_edits`, as the call may start again."""
        self._edits.append((number, rows, edited, through_data))

    def drop_edits(self) -> None:
        self._edits = []

    def write_edits(self) -> None:
        for number, rows, edited, through_data in self._edits:
            _, tensor, dim = self.batched[number]
            tensor = tensor.data if through_data else tensor
            is_parameter = tensor.requires_grad and tensor.is_leaf  # it was edited under no_grad
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
                tensor.movedim(dim, 0)[as_index(rows)] = edited.movedim(dim, 0)
        self.drop_edits()


def has_own_functions(tensor: Tensor) -> bool:
    """Whether its class has a `__torch_function__`, which a transform's wrapper would lack."""
    return type(tensor) is not Tensor and overrides.overrides_functions(type(tensor))


def _memory(tensor: Tensor) -> int:
    return storages.storage_id(transforms.unwrap(tensor)[0])


def as_index(rows: Rows) -> slice | Tensor:
    """A slice if the rows follow one another."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return slice(rows[0], rows[-1] + 1)
    return torch.tensor(rows, device="cpu")


def _take(tensor: Tensor, dim: int, index: slice | Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return tensor.index_select(dim, torch.arange(tensor.size(dim), device=tensor.device)[index])
    # Unlike index_select, indexing keeps the order of the dims in memory.
    return tensor[index] if dim == 0 else tensor.movedim(dim, 0)[index].movedim(0, dim)
