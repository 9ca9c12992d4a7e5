"""Cuts the arguments of a mapped call down to a group of examples, or to one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._core import autograd, overrides, storages, transforms

Rows = Sequence[int]  # These are places in the batch, in rising order.


class Arguments:
    """Holds the flattened tuple of a call's arguments, and each leaf's batch dim or None.

    `keywords` is a pytree that the function gets besides. An argument's number is its place in
    `batched`.
    """

    def __init__(
        self,
        size: int,
        leaves: list[Any],
        dims: Sequence[int | None],
        structure: pytree.TreeSpec,
        keywords: Any = None,
    ) -> None:
        self.size, self.leaves, self.structure = size, leaves, structure
        self._dims, self._keywords = dims, keywords
        self._is_flat = structure.num_nodes == structure.num_children + 1 == len(leaves) + 1
        # Each batched argument has its place among the leaves, its tensor and its batch dim.
        self.batched = [(i, leaves[i], dim) for i, dim in enumerate(dims) if dim is not None]
        self._copied = [False] * len(self.batched)
        self._edits: list[tuple[int, Rows, Tensor, bool]] = []

    def why_only_a_loop(self) -> str:
        """Says why vmap cannot wrap these arguments, or returns "" if it can."""
        for _, tensor, _ in self.batched:
            if has_own_functions(tensor):
                return f"an argument is a {type(tensor).__name__}, and vmap would drop its class"
            if tensor.layout not in (torch.strided, torch.sparse_coo, torch.jagged):
                return f"vmap cannot batch a tensor of layout {tensor.layout}"
        return ""

    def with_batched(self, tensors: Sequence[Tensor]) -> Any:
        """Rebuilds the tuple of arguments, with these tensors in place of the batched ones."""
        leaves = self.leaves.copy()
        for (place, _, _), tensor in zip(self.batched, tensors, strict=True):
            leaves[place] = tensor
        return tuple(leaves) if self._is_flat else self.structure.unflatten(leaves)

    def of_group(self, rows: Rows) -> tuple[list[Tensor], list[bool]]:
        """Returns these rows of each batched argument, and whether each is a copy."""
        tensors = [tensor for _, tensor, _ in self.batched]
        if len(rows) != self.size:
            index = as_index(rows)
            tensors = [_take(tensor, dim, index) for _, tensor, dim in self.batched]
        pairs = zip(tensors, self._copied, strict=True)
        return [x.clone() if is_copied else x for x, is_copied in pairs], self._copied

    def copy_for_groups(self, number: int) -> bool:
        """Gives later attempts a copy of an argument to edit, and returns whether that can be done.

        From the second such argument on it copies them all, or each would cost one more attempt.
        """
        if not self._can_edit_a_copy(number):
            return False
        copies_all = any(self._copied)
        numbers = range(len(self.batched))
        self._copied = [i == number or (copies_all and self._can_edit_a_copy(i)) for i in numbers]
        return True

    def of_examples(self, rows: Rows) -> Iterator[tuple[Sequence[Tensor], list[bool]]]:
        """Yields each row of the batched arguments, and whether each tensor is a copy."""
        copied = [self._needs_copies(number) for number in range(len(self.batched))]
        columns = [
            self._copies(number, rows) if copied[number] else map(partial(tensor.select, dim), rows)
            for number, (_, tensor, dim) in enumerate(self.batched)
        ]
        return ((tensors, copied) for tensors in zip(*columns, strict=True))

    def _needs_copies(self, number: int) -> bool:
        """Returns whether rows must be copied, as the backward of `select` fills a whole batch."""
        tensor = self.batched[number][1]
        has_backward = tensor.requires_grad and torch.is_grad_enabled()
        return has_backward and not has_own_functions(tensor) and self._can_edit_a_copy(number)

    def _copies(self, number: int, rows: Rows) -> Iterator[Tensor]:
        """Yields a copy of each row, and sees to it that an edit of one reaches the argument."""
        _, tensor, dim = self.batched[number]
        taken, version = _take(tensor, dim, as_index(rows)), autograd.version(tensor)
        # Autograd forbids an edit of what `unbind` returns, so each row is cloned.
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

    def _can_edit_a_copy(self, number: int) -> bool:
        """Returns False if an edit of the argument would show in another example or argument."""
        _, tensor, _ = self.batched[number]
        if tensor.layout != torch.strided or transforms.overlaps_itself(tensor):
            return False
        return self._sharers[_memory(tensor)] == 1

    @cached_property
    def _sharers(self) -> Counter[int]:
        """Counts the tensors among the arguments that each storage has."""
        leaves = self.leaves + pytree.tree_leaves(self._keywords)
        tensors = (x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided)
        return Counter(map(_memory, tensors))

    def has_own_rows(self, number: int) -> bool:
        """Returns whether an edit of one row of the argument would show in no other example."""
        return self._can_edit_a_copy(number) or self._shares_only_within_rows(number)

    def _shares_only_within_rows(self, number: int) -> bool:
        """Recognises arguments such as `ids[:, :-1]` and `ids[:, 1:]`."""
        _, tensor, dim = self.batched[number]
        if tensor.layout != torch.strided or transforms.is_wrapped(tensor):
            return False
        step, starts, ends = tensor.stride(dim), [], []
        for leaf, at in zip(self.leaves, self._dims, strict=True):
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
            is_parameter = tensor.requires_grad and tensor.is_leaf  # It was edited under no_grad.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
                tensor.movedim(dim, 0)[as_index(rows)] = edited.movedim(dim, 0)
        self.drop_edits()


def has_own_functions(tensor: Tensor) -> bool:
    """Returns whether a tensor has a `__torch_function__`, which its wrapper would lack."""
    return type(tensor) is not Tensor and overrides.overrides_functions(type(tensor))


def _memory(tensor: Tensor) -> int:
    return storages.storage_id(transforms.unwrap(tensor)[0])


def as_index(rows: Rows) -> slice | Tensor:
    """Returns a slice if the rows follow one another, and otherwise a tensor."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return slice(rows[0], rows[-1] + 1)
    return torch.tensor(rows, device="cpu")


def _take(tensor: Tensor, dim: int, index: slice | Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return tensor.index_select(dim, torch.arange(tensor.size(dim), device=tensor.device)[index])
    # Unlike index_select, indexing keeps the order of the dims in memory.
    return tensor[index] if dim == 0 else tensor.movedim(dim, 0)[index].movedim(0, dim)
