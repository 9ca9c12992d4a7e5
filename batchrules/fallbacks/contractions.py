"""einsum and bilinear, contracted in the order that is cheapest once the batch is counted."""

import functools
import itertools
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, intercept, only_if
from batchrules._core.tables import aten
from batchrules._core.transforms import batches_and_derivative
from batchrules.fallbacks._composites import composites

Shapes = tuple[tuple[int, ...], ...]
Batches = tuple[tuple[int, int], ...]  # the level and the size of each vmap that runs over a tensor
# An operand is its example's shape, its batches, and the level of its innermost derivative or 0.
Operand = tuple[tuple[int, ...], Batches, int]

# benchmarks/contractions.py measures these two thresholds.
# A count of multiplications is a rough guide, so a new path must win by this factor.
_MIN_GAIN = 1.1
# At most this many elements of bilinear's intermediate are held at once.
_BLOCK_ELEMENTS = 1 << 21


def einsum(equation: str, operands: list[Tensor], *, path: list[int] | None) -> Any:
    if path is None:  # there are two operands at most, or the user has turned planning off
        return NotImplemented
    try:
        better = _replan(
            equation, tuple(path), *[(x.shape, *batches_and_derivative(x)) for x in operands]
        )
    except TypeError:  # a symbolic size has no hash, and planning with it would freeze it
        return NotImplemented
    # Some steps promote dtypes and others refuse to, so a mix may work in torch's order alone.
    if better is None or len({x.dtype for x in operands}) > 1:
        return NotImplemented
    return aten.einsum.default(equation, operands, path=better)


@functools.lru_cache(maxsize=1024)
def _replan(equation: str, path: tuple[int, ...], *operands: Operand) -> list[int] | None:
    """Returns a cheaper path than the given one, or None."""
    # Under vmap(grad(f)) a shared weight has a gradient for each example, so multiplying such
    # weights together first would save nothing. Count them as batched.
    every = sorted({batch for _, own, _ in operands for batch in own})
    batches = [[b for b in every if b in own or b[0] < inside] for _, own, inside in operands]
    if all(own == every for own in batches):  # each order costs the same multiple
        return None
    import opt_einsum

    shapes = [shape for shape, _, _ in operands]
    label = lambda levels: "".join(opt_einsum.get_symbol(1000 + level) for level, _ in levels)
    full = [(*dict(own).values(), *shape) for own, shape in zip(batches, shapes, strict=True)]
    try:
        terms, output, _ = opt_einsum.parser.parse_einsum_input([equation, *shapes], shapes=True)
        inputs = map(str.__add__, map(label, batches), terms.split(","))
        batched = f"{','.join(inputs)}->{label(every)}{output}"
        plan = functools.partial(opt_einsum.contract_path, batched, *full, shapes=True)
        _, given = plan(optimize=list(zip(path[::2], path[1::2], strict=True)))
        steps, best = plan(optimize=torch.backends.opt_einsum.strategy or "auto")
    except (ValueError, IndexError, KeyError):
        return None  # torch has the error messages
    gains = float(best.opt_cost) * _MIN_GAIN < float(given.opt_cost)
    return _flat_path(steps) if gains else None


def _flat_path(steps: Sequence[tuple[int, ...]]) -> list[int] | None:
    """Converts a path for aten::einsum, or returns None if a step does not join a pair."""
    return [*itertools.chain(*steps)] if all(len(step) == 2 for step in steps) else None


def trilinear(op: OpOverload, *args: Any) -> Any:
    """Bilinear and its derivatives call this op, which multiplies and sums three tensors."""
    operands: Sequence[Batched] = args[:3]
    rank = operands[0].rank + len(args[3])

    def without(dims: list[int]) -> str:
        return "".join(
            string.ascii_lowercase[d] for d in range(rank) if not {d, d - rank} & {*dims}
        )

    terms = [without(dims) for dims in args[3:6]]
    if [len(term) for term in terms] != [x.rank for x in operands] or len({*"".join(terms)}) < rank:
        return NotImplemented
    terms = [
        term if x.bdim is None else "B" + term for term, x in zip(terms, operands, strict=True)
    ]
    tensors = [x.value if x.bdim is None else x.aligned() for x in operands]
    equation = f"{','.join(terms)}->B{without(args[6])}"
    try:
        path, split, step = _plan_blocks(equation, tuple(x.shape for x in tensors))
    except TypeError:  # a symbolic size has no hash
        path, split, step = None, "", 0

    if split:
        pieces = [
            x.split(step, term.index(split)) if _spans(x, term, split) else itertools.repeat(x)
            for x, term in zip(tensors, terms, strict=True)
        ]
        blocks = [aten.einsum.default(equation, xs, path=path) for xs in zip(*pieces, strict=False)]
        result = torch.cat(blocks, equation.partition("->")[2].index(split))
    else:
        result = aten.einsum.default(equation, tensors, path=path)
    # Under autocast, the op narrows its products but returns the dtype of its operands.
    return result.to(tensors[0].dtype).contiguous()


def _spans(tensor: Tensor, term: str, label: str) -> bool:
    return label in term and tensor.shape[term.index(label)] > 1


@functools.lru_cache(maxsize=1024)
def _plan_blocks(equation: str, shapes: Shapes) -> tuple[list[int] | None, str, int]:
    """Returns the path and, if the intermediate is large, a label to split and its block size."""
    import opt_einsum

    try:
        steps, plan = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="optimal")
    except ValueError:
        return None, "", 0  # torch has the error messages
    intermediate, result = plan.size_list[0], plan.size_list[-1]
    labels = plan.contraction_list[0][2].partition("->")[2]
    kept = [label for label in plan.output_subscript if label in labels]
    split = max(kept, key=plan.size_dict.__getitem__, default="")
    if intermediate <= max(_BLOCK_ELEMENTS, result) or not split or plan.size_dict[split] == 1:
        return _flat_path(steps), "", 0
    return _flat_path(steps), split, max(1, plan.size_dict[split] * _BLOCK_ELEMENTS // intermediate)


RULES = {
    aten.einsum.default: only_if(intercept(einsum), any_of=("path",)),
    **composites(aten.bilinear.default),
    aten._trilinear.default: trilinear,
}
