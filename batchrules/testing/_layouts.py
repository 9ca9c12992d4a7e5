"""The ways to batch a function's arguments."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules.testing._example import ROWS, Rows
from batchrules.testing._transforms import Problem

_MAX_GROUPS = 6  # up to here every mix is tried: 63 of them


class Level(NamedTuple):
    """One vmap."""

    size: int
    in_dims: tuple[int | None, ...]


Layout = tuple[Level, ...]  # outermost first


def basic(problem: Problem) -> Layout:
    """Every argument is batched, at the front."""
    return (Level(ROWS, (0,) * len(problem.rows)),)


def empty(problem: Problem) -> list[Layout]:
    """Every argument is batched, and the batch has no examples."""
    return [(Level(0, (0,) * len(problem.rows)),)]


def harder(problem: Problem) -> list[Layout]:
    """Lists other mixes of batched arguments, other batch dims, sizes 0 and 1, and nestings."""
    count = len(problem.rows)
    ranks = [rows[0].dim() for rows in problem.rows]

    def level(size: int, batched: set[int], dims: list[int] | None = None) -> Level:
        if batched & set(range(problem.primals)):  # else each example would write to one tensor
            batched = batched | set(problem.example.mutated)
        dims = dims or [0] * count
        return Level(size, tuple(dims[i] if i in batched else None for i in range(count)))

    everything, first = set(range(count)), {0}
    rest = everything - first or first
    layouts: list[Layout] = [(level(ROWS, mix),) for mix in _mixes(problem)]
    layouts += [
        (level(ROWS, everything, ranks),),
        (level(ROWS, everything, [(i + 1) % (rank + 1) for i, rank in enumerate(ranks)]),),
        (level(ROWS, first, ranks),),
        (level(ROWS, rest, ranks),),
        (level(2, everything), level(ROWS, everything)),
        (level(2, first), level(ROWS, rest, ranks)),
        (level(2, rest), level(ROWS, first)),
    ]
    layouts += [(level(size, mix),) for size in (1, 0) for mix in (everything, first, rest)]
    return [layout for layout in dict.fromkeys(layouts) if layout != basic(problem)]


def _mixes(problem: Problem) -> Iterator[set[int]]:
    """Yields the sets of arguments to batch. The cotangents or tangents go together."""
    groups = [{i} for i in range(problem.primals)]
    if vectors := set(range(problem.primals, len(problem.rows))):
        groups.append(vectors)
    sizes = range(1, len(groups)) if len(groups) <= _MAX_GROUPS else (1, len(groups) - 1)
    for size in sizes:
        for chosen in itertools.combinations(groups, size):
            yield set().union(*chosen)


def stack(parts: list[Tensor], size: int, dim: int = 0) -> Tensor:
    """Stacks the parts. With `size` 0, the result is an empty batch of `parts[0]`."""
    return torch.stack(parts, dim) if size else parts[0].unsqueeze(dim).narrow_copy(dim, 0, 0)


def argument(rows: Rows, index: int, layout: Layout, row: int = 0) -> Tensor:
    """Builds the batched argument at `index`.

    The example at positions (i, j) of two vmaps that batch it gets `rows[(i + j) % ROWS]`.
    """
    if not layout:
        return rows[row % ROWS]
    size, dim = layout[0].size, layout[0].in_dims[index]
    if dim is None:
        return argument(rows, index, layout[1:], row)
    return stack([argument(rows, index, layout[1:], row + i) for i in range(size or 1)], size, dim)


def describe(layout: Layout) -> str:
    return " around ".join(f"batch size {size}, in_dims={dims}" for size, dims in layout)
