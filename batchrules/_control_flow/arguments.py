"""Cuts the arguments of a mapped call down to a group of examples, or to one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._core import autograd, transforms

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

    def of_group(self, rows: Rows) -> list[Tensor]:
        """These rows of each batched argument."""
        if len(rows) == self.size:
            return [tensor for _, tensor, _ in self.batched]
        index = as_index(rows)
        return [_take(tensor, dim, index) for _, tensor, dim in self.batched]

    def with_batched(self, tensors: Sequence[Tensor]) -> Any:
        """What to call the function with, given a stand-in for each batched argument."""
        leaves = self.leaves.copy()
        for (place, _, _), tensor in zip(self.batched, tensors, strict=True):
            leaves[place] = tensor
        return self.rebuild(leaves)

    def of_examples(self, rows: Rows) -> Iterator[Any]:
        """What to call the function with for each row. An edit reaches the caller's tensor."""
        columns = [self._examples(number, rows) for number in range(len(self.batched))]
        all_batched = len(self.batched) == len(self.leaves)
        return map(self.rebuild if all_batched else self.with_batched, zip(*columns, strict=True))

    def _examples(self, number: int, rows: Rows) -> Iterator[Tensor]:
        _, tensor, dim = self.batched[number]
        has_backward = tensor.requires_grad and torch.is_grad_enabled()
        if not (has_backward and self.can_edit_a_copy(number)):
            yield from map(functools.partial(tensor.select, dim), rows)
            return
        # The backward of each select would fill a whole batch. Unbind's results cannot be edited.
        taken, version = _take(tensor, dim, as_index(rows)), autograd.version(tensor)
        copies = [view.clone() for view in taken.unbind(dim)]
        for row, copy in zip(rows, copies, strict=True):
            before = autograd.version(copy)
            yield copy
            if autograd.version(copy) != before:
                self.put_back(number, [row], copy.unsqueeze(dim))
        if autograd.version(tensor) != version or transforms.is_transformed() or tensor.is_meta:
            return
        # An edit through `.data` or NumPy changes no version.
        edited = torch.stack([copy.detach() for copy in copies])
        if not edited.equal(taken.movedim(dim, 0)):
            tensor.data.movedim(dim, 0)[as_index(rows)] = edited

    def can_edit_a_copy(self, number: int) -> bool:
        """False if an edit of this batched argument would show in another example or argument."""
        place, tensor, _ = self.batched[number]
        if tensor.layout != torch.strided:
            return False
        others = self.leaves[:place] + self.leaves[place + 1 :] + pytree.tree_leaves(self.keywords)
        return not transforms.overlaps(tensor, [x for x in others if isinstance(x, Tensor)])

    def put_back(self, number: int, rows: Rows, edited: Tensor) -> None:
        """Writes an edited copy of some rows into the caller's tensor."""
        _, tensor, dim = self.batched[number]
        is_parameter = tensor.requires_grad and tensor.is_leaf  # it was edited under no_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
            tensor.movedim(dim, 0)[as_index(rows)] = edited.movedim(dim, 0)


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
