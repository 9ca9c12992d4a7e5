"""Histograms. Each finds a bin for every value, with the kernel's own rounding, and counts."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._control_flow.agreement import agreed_int
from batchrules._core.plumbing import Batched
from batchrules._core.tables import aten, overloads
from batchrules._core.transforms import is_traced
from batchrules.fallbacks._bounds import can_wait_for, require
from batchrules.fallbacks._composites import under_vmap

_DTYPES = (torch.float32, torch.float64)  # in other dtypes, the kernel's rounding cannot be matched
# On longer examples, stock's loop beats one scatter for all. The case "bincount, long examples" of
# benchmarks/rules.py measures this.
_MAX_SCATTERED_ROW = 3000


def _limits(op: OpOverload, values: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Returns the range of each row, widened by `margin` if it is one point."""
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    finite = torch._is_all_true(high.maximum(-low) < math.inf)
    message = f"{op.name()}: the range of an example is not finite"
    if not can_wait_for(finite):
        torch._assert_async(finite, message)
    elif not finite:
        raise RuntimeError(message)
    point = low == high
    return low.add(point, alpha=-margin), high.add(point, alpha=margin)


def _even_edges(op: OpOverload, values: Tensor, bins: int, span: Sequence[float] | None) -> Tensor:
    if span is not None or not values.shape[1]:
        edges = torch.histogram(torch.empty(0, dtype=values.dtype), bins, range=span).bin_edges
        return edges.to(values.device).repeat(values.shape[0], 1)
    # Linspace steps from the nearer end, and the edges must round as its do.
    low, high = _limits(op, values, 0.5)
    step, half = (high - low) / bins, (bins + 1) // 2
    counting = partial(torch.arange, dtype=values.dtype, device=values.device)
    halves = low.addcmul(step, counting(half)), high.addcmul(step, counting(half - bins, 1))
    return torch.cat(halves, 1)


def _search(values: Tensor, edges: Tensor) -> Tensor:
    """Finds the bin of each value that has one. The last bin includes its right edge."""
    above = torch.searchsorted(edges.contiguous(), values.contiguous(), right=True)
    return (above - 1).clamp(0, edges.shape[1] - 2)


def _interpolate(values: Tensor, edges: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Finds bins between even edges, quicker than a search. A guess is at most one bin off."""
    bins = edges.shape[1] - 1
    guess = ((values - low) * bins / (high - low)).nan_to_num().clamp(0, bins - 1).long()
    below, above = values < edges.gather(1, guess), values >= edges[:, 1:].gather(1, guess)
    return (guess + (above.char() - below.char())).clamp(0, bins - 1)


def _histogram(
    op: OpOverload,
    columns: Sequence[Tensor],
    bins: Sequence[int | Batched],
    span: Sequence[float] | None,
    weight: Batched | None,
    density: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Returns the counts, as (batch, *bins), and the edges along each coordinate.

    `columns` holds the (batch, points) values of each coordinate, and `bins` its number of bins or
    their edges. `span` has two limits for each coordinate.
    """
    places = inside = None
    edges = []
    for d, (values, given) in enumerate(zip(columns, bins, strict=True)):
        is_even = not isinstance(given, Batched)
        if isinstance(given, Batched):
            own = given.front().clone()
        else:
            own = _even_edges(op, values, given, span and span[2 * d : 2 * d + 2])
        low, high = own[:, :1], own[:, -1:]
        place = _interpolate(values, own, low, high) if is_even else _search(values, own)
        within = values.clamp(low, high) == values
        places = place if places is None else place.add(places, alpha=own.shape[1] - 1)
        inside = within if inside is None else inside & within
        edges.append(own)
    assert places is not None and inside is not None
    weights = inside.to(columns[0].dtype) if weight is None else weight.flat().where(inside, 0)
    sizes = [each.shape[1] - 1 for each in edges]
    counts = weights.new_zeros(places.shape[0], math.prod(sizes)).scatter_add(1, places, weights)
    if density:
        counts = counts / counts.sum(1, keepdim=True)
    counts = counts.unflatten(1, sizes)
    for dim, own in enumerate(edges if density else ()):
        shape = [size if d == dim else 1 for d, size in enumerate(sizes)]
        counts = counts / own.diff().unflatten(1, shape)
    return counts, edges


def _valid(
    points: Batched,
    bins: Sequence[int | Batched],
    span: Sequence[float] | None,
    weight: Batched | None,
) -> bool:
    dtype = points.value.dtype
    edges = [each for each in bins if isinstance(each, Batched)]
    return (
        dtype in _DTYPES
        and all(each > 0 for each in bins if not isinstance(each, Batched))
        and all(e.rank == 1 and e.shape[0] > 1 and e.value.dtype == dtype for e in edges)
        and (span is None or len(span) == 2 * len(bins))
        and (weight is None or weight.value.dtype == dtype)
        and (weight is None or math.prod(weight.shape) * len(bins) == math.prod(points.shape))
    )


def histogram(
    op: OpOverload,
    self: Batched,
    bins: int | Batched,
    *,
    weight: Batched | None,
    density: bool,
    range: list[float] | None = None,
) -> Any:
    if not _valid(self, [bins], range, weight):
        return NotImplemented
    counts, (edges,) = _histogram(op, [self.flat()], [bins], range, weight, density)
    return counts, edges


def histogram_dd(
    op: OpOverload, self: Tensor, bins: Any, span: Any, weight: Tensor | None, density: bool
) -> Any:
    """`bins` is a count for all coordinates, or a list with a count or the edges for each."""
    if self.dim() < 2 or not self.shape[-1]:
        return NotImplemented
    # The helpers take a batch, so they get this example as a batch of one.
    batch = lambda x: Batched(x[None], 0, 1) if isinstance(x, Tensor) else x
    bins = list(map(batch, bins)) if isinstance(bins, list) else [bins] * self.shape[-1]
    if len(bins) != self.shape[-1] or not _valid(batch(self), bins, span, batch(weight)):
        return NotImplemented
    points = self.detach().flatten(0, -2)[None]
    columns = [x.clone(memory_format=torch.contiguous_format) for x in points.unbind(2)]
    counts, edges = _histogram(op, columns, bins, span, batch(weight), density)
    return counts[0], [each[0] for each in edges]


def histc(op: OpOverload, self: Batched, bins: int, lowest: float, highest: float) -> Any:
    if not _valid(self, [bins], None, None) or not -math.inf < lowest <= highest < math.inf:
        return NotImplemented
    values = self.flat().detach()
    if not values.shape[1]:
        return values.new_zeros(self.batch_size, bins)
    if lowest == highest:  # this asks for each example's own range
        low, high = _limits(op, values, 1)
    else:
        low, high = values.new_full((), lowest), values.new_full((), highest)
    # A lone point that is too large for the margin gives 0 / 0, and belongs in the middle.
    places = ((values - low) * bins / (high - low)).nan_to_num(bins // 2).clamp(max=bins - 1)
    if lowest != highest:
        places = torch.where((values >= low) & (values <= high), places, bins)
    zeros = values.new_zeros(self.batch_size, bins + 1)  # the last bin takes what is out of range
    counts = zeros.scatter_add(1, places.long(), values.new_ones(()).expand_as(places))
    return counts[:, :bins].contiguous()


def bincount(op: OpOverload, self: Batched, weights: Batched | None, minlength: int) -> Any:
    dtype = self.value.dtype
    if self.rank != 1 or dtype == torch.bool or dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    if is_traced() or minlength < 0 or (weights is not None and weights.shape != self.shape):
        return NotImplemented
    if self.value.is_cpu and self.batch_size and self.shape[0] > _MAX_SCATTERED_ROW:
        return NotImplemented
    places = self.front().long()
    if not self.shape[0]:
        return places.new_zeros(self.batch_size, minlength)
    least, name = Batched(places.amin(1), 0), "bincount: least input"
    require(least.value >= 0, least, name, "none may be negative", RuntimeError, wait=True)
    lengths = Batched((places.amax(1) + 1).clamp(min=minlength), 0)
    bins = agreed_int(lengths, "the length of bincount's result", if_empty=minlength)
    amounts = places.new_ones(self.shape) if weights is None else weights.front()
    if weights is not None and amounts.dtype != torch.float32:
        amounts = amounts.double()
    return amounts.new_zeros(self.batch_size, bins).scatter_add(
        1, places, amounts.expand_as(places)
    )


RULES = {
    aten.bincount.default: bincount,
    aten.histc.default: histc,
    aten.histogram.bin_ct: histogram,
    aten.histogram.bins_tensor: histogram,
    **{
        op: under_vmap(partial(histogram_dd, op))
        for op in overloads("histogramdd", "default", "int_bins", "TensorList_bins")
    },
}
