"""Ops whose result is a Python value, or has a shape that depends on values.

Each needs the examples to agree, but on as little as possible: on how many elements a mask selects
and not on which, on a truth value and not on the number. See also csrc/rules/values.cpp.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._control_flow.agreement import agreed_int, agreed_value
from batchrules._core.plumbing import Batched, intercept
from batchrules._core.schemas import composite_kernel
from batchrules._core.tables import aten
from batchrules._core.transforms import batch_levels, is_traced, outside_transforms
from batchrules.fallbacks._bounds import require
from batchrules.fallbacks._composites import composites
from batchrules.fallbacks._dims import shifted

_TRUTH = "a tensor's truth value"


def _as_python(answers: Tensor | Batched, question: str, if_empty: Any) -> Any:
    value = agreed_value(answers, question)
    with outside_transforms():
        return if_empty if value is None else value.tolist()


def _only_element(self: Batched) -> Batched:
    return Batched(self.front().reshape(self.batch_size), 0)


def item(op: OpOverload, self: Batched) -> Any:
    if (count := math.prod(self.shape)) != 1:
        raise RuntimeError(f"a Tensor with {count} elements cannot be converted to Scalar")
    if self.value.dtype == torch.bool:  # under grad, `if tensor:` arrives here
        return _as_python(_only_element(self), _TRUTH, if_empty=False)
    return _as_python(_only_element(self), "the result of .item()", if_empty=0)


def is_nonzero(op: OpOverload, self: Batched) -> bool:
    if (count := math.prod(self.shape)) != 1:
        amount = "more than one value" if count else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")
    return bool(agreed_int(Batched(self.value.bool(), self.bdim), _TRUTH))


def _all_match(op: OpOverload, matches: Tensor, batch_size: int) -> bool:
    """Whether all of an example's `matches` are true. The examples must agree on that.

    An empty batch answers True, so that it passes torch's own checks of their input.
    """
    answers = Batched(matches, 0, batch_size).flat().all(1)
    return bool(agreed_int(Batched(answers, 0), f"the result of {op.name()}", if_empty=True))


def equal(op: OpOverload, self: Batched, other: Batched) -> bool:
    if self.shape != other.shape:
        return False
    return _all_match(op, self.aligned() == other.aligned(), self.batch_size)


def allclose(op: OpOverload, self: Batched, other: Batched, *tolerances: Any) -> bool:
    close = torch.isclose(self.aligned(other.rank), other.aligned(self.rank), *tolerances)
    return _all_match(op, close, self.batch_size)


def _if_not_traced(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a rule that reads values decline in a trace, where stock's loop works."""

    @functools.wraps(rule)
    def run(*args: Any) -> Any:
        return NotImplemented if is_traced() else rule(*args)

    return run


def _agreed_count(masks: Tensor) -> int:
    """Counts the elements that each example's mask selects. The batch dim is first."""
    counts = masks.unsqueeze(-1).flatten(1).sum(1)
    return agreed_int(Batched(counts, 0), "how many elements a mask selects")


def nonzero(op: OpOverload, self: Batched) -> Tensor:
    masks = self.front().bool()
    count = _agreed_count(masks)
    places = masks.nonzero()[:, 1:].reshape(self.batch_size, count, self.rank)
    return places.mT.contiguous().mT  # the op lays its result out column by column


def masked_select(op: OpOverload, self: Batched, mask: Batched) -> Any:
    if mask.value.dtype != torch.bool:
        return NotImplemented
    values, chosen = torch.broadcast_tensors(self.front(mask.rank), mask.aligned(self.rank))
    if mask.bdim is not None:
        count = _agreed_count(chosen)
        return op(values, chosen).reshape(self.batch_size, count)
    # Stock searches a shared mask once for each example, and fails on an empty batch.
    places = mask.value.expand(chosen.shape[1:]).flatten().nonzero().squeeze(1)
    return Batched(values, 0, self.batch_size).flat().index_select(1, places)


def _count_changes(changes: Tensor) -> Tensor:
    """Numbers the runs along dim 1, given where each item differs from the one before it."""
    return torch.constant_pad_nd(changes, (0, 0) * (changes.dim() - 2) + (1, 0)).cumsum(1)


def _runs(rows: Tensor) -> Tensor:
    """Numbers each row of (batch, rows, columns) by the run of equal rows that it is in."""
    return _count_changes((rows[:, 1:] != rows[:, :-1]).any(2))


def _ranks(rows: Tensor) -> Tensor:
    """Numbers each row of (batch, rows, columns) by how many distinct rows sort before it."""
    while True:
        ordered, order = rows.sort(1)
        runs = _count_changes(ordered[:, 1:] != ordered[:, :-1])
        ranks = runs.scatter(1, order, runs)  # within each column
        if ranks.shape[2] == 1:
            return ranks.squeeze(2)
        # Merge each pair of columns into one number that sorts as the pair does, and repeat.
        ranks = torch.constant_pad_nd(ranks, (0, ranks.shape[2] % 2))
        rows = ranks[..., ::2] * ranks.shape[1] + ranks[..., 1::2]


def _distinct(
    self: Batched, dim: int | None, group: Callable[[Tensor], Tensor], *wanted: bool
) -> list[Tensor]:
    """Returns the distinct elements or slices, then the inverse and the counts if `wanted`."""
    items = self.flat() if dim is None else self.front().movedim(shifted(dim, self.rank), 1)
    batch, length, *rest = items.shape
    rows = items.reshape(batch, length, math.prod(rest))
    groups = group(rows)
    size = agreed_int(Batched(groups.amax(1) + 1, 0), "how many values are unique")
    if size == 0:  # there are no examples, so no group has a place to be written to
        groups, rows = groups[:, :0], rows[:, :0]
    places = torch.arange(groups.shape[1], device=groups.device).expand_as(groups)
    zeros = groups.new_zeros(batch, size)
    firsts = zeros.scatter_reduce(1, groups, places, "amin", include_self=False)
    values = rows.gather(1, firsts[..., None].expand(-1, -1, rows.shape[2]))
    values = values.reshape(batch, size, *rest)
    inverse = groups if size else groups.new_empty(batch, length)
    if dim is None:
        inverse = inverse.reshape(batch, *self.shape)
    else:
        values = values.movedim(1, shifted(dim, self.rank))
    none = groups.new_empty(batch, 0)
    counts = zeros.scatter_add(1, groups, torch.ones_like(groups)) if any(wanted[1:]) else none
    extras = inverse, counts
    return [values, *(each if asked else none for each, asked in zip(extras, wanted, strict=False))]


def _handling_empty_examples(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Examples with no elements are all alike, so the op's results for one serve every one."""

    @functools.wraps(rule)
    def run(op: OpOverload, self: Batched, *args: Any) -> Any:
        if 0 not in self.shape:
            return rule(self, *args)
        return [Batched(each, None) for each in op(self.value.new_empty(self.shape), *args)]

    return run


@_handling_empty_examples
def unique(self: Batched, sort: bool, *wanted: bool) -> list[Tensor]:
    return _distinct(self, None, _ranks, *wanted)


@_handling_empty_examples
def unique_dim(self: Batched, dim: int, *_: bool) -> list[Tensor]:
    return _distinct(self, dim, _ranks, True, True)


@_handling_empty_examples
def unique_consecutive(self: Batched, inverse: bool, counts: bool, dim: int | None) -> list[Tensor]:
    if dim is None or (dim == 0 and self.rank == 1):
        return _distinct(self, None, _runs, inverse, counts)
    return _distinct(self, dim, _runs, True, True)


def repeat_interleave(op: OpOverload, repeats: Batched, *, output_size: int | None) -> Any:
    if repeats.rank != 1 or repeats.value.dtype not in (torch.int, torch.long):
        return NotImplemented
    if output_size is None and is_traced():
        return NotImplemented
    counts = repeats.front()
    totals = Batched(counts.sum(1), 0)
    name = "repeat_interleave: repeats"
    demand, wait = "it cannot be negative", output_size is None
    require(repeats.value >= 0, repeats, name, demand, RuntimeError, wait)
    if (size := output_size) is None:
        size = agreed_int(totals, "the sum of repeat_interleave's repeats")
    else:
        require(totals.value == size, totals, f"{name}' sum", "output_size is not", RuntimeError)
    # The index goes up by one wherever a run ends.
    ends = counts.cumsum(1)
    steps = counts.new_zeros(repeats.batch_size, size + 1).scatter_add(
        1, ends, counts.new_ones(()).expand_as(ends)
    )
    return steps[:, :size].cumsum(1, dtype=counts.dtype)


def tensor_split(self: Tensor, cuts: Tensor, dim: int) -> Any:
    """Torch's own definition reads the memory of `cuts`, which no transform's wrapper has."""
    if cuts.dim() > 1 or cuts.dtype != torch.long or (is_traced() and not batch_levels(cuts)):
        return composite_kernel(aten.tensor_split.tensor_indices_or_sections)(self, cuts, dim)
    if_empty = [0] * len(cuts) if cuts.dim() else 1
    return self.tensor_split(_as_python(cuts, "where tensor_split cuts", if_empty), dim)


def one_hot(labels: Tensor, num_classes: int) -> Any:
    """Torch's own definition reads the least and the greatest label, to check them."""
    if not batch_levels(labels) or labels.dtype != torch.long or 0 in labels.shape:
        return NotImplemented
    name = "one_hot: labels"
    if num_classes == -1:
        require(labels >= 0, labels, name, "class values must be non-negative", RuntimeError)
        question = "one_hot's number of classes, as num_classes is not given"
        num_classes = agreed_int(labels.amax() + 1, question)
    else:
        demand = "class values must be non-negative and smaller than num_classes"
        require((labels >= 0) & (labels < num_classes), labels, name, demand, RuntimeError)
    classes = torch.arange(num_classes, device=labels.device)
    return (labels.contiguous().unsqueeze(-1) == classes).long()


RULES = {
    aten.item.default: item,
    aten._local_scalar_dense.default: item,
    aten.is_nonzero.default: is_nonzero,
    aten.equal.default: equal,
    aten.allclose.default: allclose,
    aten.nonzero.default: nonzero,
    aten.argwhere.default: _if_not_traced(nonzero),
    aten.masked_select.default: masked_select,
    aten._unique2.default: unique,
    aten.unique_dim.default: unique_dim,
    aten.unique_consecutive.default: unique_consecutive,
    aten.repeat_interleave.Tensor: repeat_interleave,
    aten.tensor_split.tensor_indices_or_sections: intercept(tensor_split),
    aten.one_hot.default: intercept(one_hot),
    **composites(aten.narrow.Tensor, aten.nonzero_numpy.default, aten.where.default),
}
