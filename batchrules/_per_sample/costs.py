"""Chooses between a gradient's factors and forming it, and says how much is formed at a time.

Time is counted in multiplications inside a matrix product. The constants are from the models of
benchmarks/clipping.py on a CPU. No choice here changes a result beyond rounding.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from batchrules._per_sample.factors.factored import Piece
    from batchrules._per_sample.factors.uses import Use

# The Python for one use's factors takes as long as forming so many elements, over all examples.
FEWEST_FACTORED = 1 << 17
FORMING_COST = 32  # of an element that autograd forms
MEMORY_COST = 128  # of an element that is formed from factors, written and read twice
# Gradients that have factors, but are quicker formed by autograd, may fill so many elements plus
# half as many as the factors.
ROOM = 1 << 22
BUSIEST_EXPERT = 4  # is expected to get so many times its share of the rows
FORMED_BYTES = 16 << 20  # of the gradients that are formed from factors at one time
# With no chunk_size, a group's gradients that have no factors may take so much, or half as much as
# the parameters if that is more.
GROUP_BYTES = 24 << 20


def may_be_factored(weight: Tensor, examples: int) -> bool:
    """Whether a weight is large enough for its uses to be worth finding."""
    return weight.numel() * examples >= FEWEST_FACTORED


def is_worth_reporting(weight: Tensor, examples: int) -> bool:
    """Whether `audit` should say that a weight's gradients have no factors."""
    return examples > 1 and weight.numel() >= FEWEST_FACTORED // 2


def kept_as_factors(uses: dict[int, list["Use"]], weights: list[Tensor], examples: int) -> set[int]:
    """Chooses among the weights that have factors, by position. Autograd forms the others.

    Autograd forms a weight's whole gradient at each of its uses, and then adds those up.
    """
    formed = {i: weights[i].numel() * sum(x.steps > 0 for x in each) for i, each in uses.items()}
    sizes = {i: sum(use.size for use in each) for i, each in uses.items()}
    kept = {i for i in uses if sizes[i] < max(formed[i], weights[i].numel())}
    # Gram matrices of many steps take longer than the gradient itself, so form what has room.
    room = ROOM + sum(sizes[i] for i in kept) * examples // 2
    ratios = {i: _gram_cost(uses[i]) / formed[i] for i in sorted(kept) if formed[i]}
    for i in sorted(ratios, key=ratios.__getitem__, reverse=True):
        if ratios[i] > FORMING_COST and (needed := weights[i].numel() * examples) <= room:
            room -= needed
            kept.remove(i)
    return kept


def _gram_cost(uses: list["Use"]) -> int:
    return sum(use.steps for use in uses) * sum(use.steps * use.width for use in uses)


def norms_need_forming(pieces: list["Piece"], elements: int) -> bool:
    """Whether forming a weight of so many `elements` is quicker than its Gram matrices."""
    cost = 0
    for piece in pieces:
        stacked, m, n = piece.place.sizes
        cost += stacked * piece.steps * (piece.steps * (m + n) + piece.lookups * n)
    return cost > MEMORY_COST * elements


def products_need_forming(
    pairs: Iterable[tuple["Piece", "Piece"]], count: int, others: int
) -> bool:
    """Whether forming is quicker for the products of `count` examples with `others`."""
    by_factors = formed = 0
    for x, y in pairs:
        stacked, m, n = x.place.sizes
        crossed = x.steps * y.lookups + y.steps * x.lookups
        each_pair = x.steps * y.steps * (m + n + MEMORY_COST // 2) + crossed * (n + MEMORY_COST)
        by_factors += stacked * count * others * each_pair
        making = count * (x.steps + MEMORY_COST) + others * (y.steps + MEMORY_COST)
        formed += stacked * m * n * (making + count * others)
    return by_factors >= formed


def formed_at_once(bytes_each: int) -> int:
    """How many examples' gradients to form from their factors at one time."""
    return max(FORMED_BYTES // bytes_each, 1)


def largest_group(bytes_each: int, weights: list[Tensor]) -> int:
    """How many examples may run at once, if autograd forms so many bytes for each."""
    allowed = max(GROUP_BYTES, sum(x.numel() * x.itemsize for x in weights) // 2)
    return max(allowed // bytes_each, 2)
