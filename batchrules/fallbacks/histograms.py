"""Histograms. Each finds a bin for every value, with the kernel's own rounding, and counts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._control_flow.agreement import agreed_int
from batchrules._core.plumbing import Batched
from batchrules._core.tables import aten
from batchrules._core.transforms import is_readable, is_traced
from batchrules.fallbacks._bounds import can_wait_for, require
from batchrules.fallbacks._composites import composites, under_vmap

_DTYPES = (torch.float32, torch.float64)  # in other dtypes, the kernel's rounding cannot be matched


def _totals(places: Tensor, weights: Tensor, bins: int) -> Tensor:
    """Sums each row's weights by bin. Those at index `bins` are out of range, and dropped."""
    zeros = weights.new_zeros(places.shape[0], bins + 1)
    return zeros.scatter_add(1, places, weights.expand_as(places))[:, :bins].contiguous()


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
    index = torch.arange(bins + 1, dtype=values.dtype, device=values.device)
    lower = index < (bins + 1) // 2
    ends, steps = torch.where(lower, low, high), torch.where(lower, index, index - bins)
    return torch.addcmul(ends, (high - low) / bins, steps)


def _search(values: Tensor, edges: Tensor) -> Tensor:
    """Finds the bin of each value that has one. The last bin includes its right edge."""
    above = torch.searchsorted(edges.contiguous(), values.contiguous(), right=True)
    return (above - 1).clamp(0, edges.shape[1] - 2)


def _interpolate(values: Tensor, edges: Tensor) -> Tensor:
    """Finds bins between even edges, quicker than a search. A guess is at most one bin off."""
    bins, low, high = edges.shape[1] - 1, edges[:, :1], edges[:, -1:]
    guess = ((values - low) * bins / (high - low)).nan_to_num().clamp(0, bins - 1).long()
    below, above = values < edges.gather(1, guess), values >= edges[:, 1:].gather(1, guess)
    return (guess + (above.char() - below.char())).clamp(0, bins - 1)


def _count(
    columns: Sequence[Tensor],
    edges: Sequence[Tensor],
    weight: Batched | None,
    density: bool,
    locate: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """`columns` and `edges` have an entry for each coordinate, with a row for each example."""
    bins = [each.shape[1] - 1 for each in edges]
    places = inside = None
    for values, bounds, count in zip(columns, edges, bins, strict=True):
        place = locate(values, bounds)
        within = values.clamp(bounds[:, :1], bounds[:, -1:]) == values
        places = place if places is None else place.add(places, alpha=count)
        inside = within if inside is None else inside & within
    assert places is not None and inside is not None
    weights = columns[0].new_ones(()) if weight is None else weight.flat()
    counts = _totals(places.where(inside, math.prod(bins)), weights, math.prod(bins))
    if density:
        counts = counts / counts.sum(1, keepdim=True)
    counts = counts.unflatten(1, bins)
    for dim, bounds in enumerate(edges if density else ()):
        sizes = [count if d == dim else 1 for d, count in enumerate(bins)]
        counts = counts / bounds.diff().unflatten(1, sizes)
    return counts


def _valid(points: Batched, bins: Sequence[int | Batched], weight: Batched | None) -> bool:
    dtype = points.value.dtype
    edges = [each for each in bins if isinstance(each, Batched)]
    return (
        dtype in _DTYPES
        and all(each > 0 for each in bins if not isinstance(each, Batched))
        and all(e.rank == 1 and e.shape[0] > 1 and e.value.dtype == dtype for e in edges)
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
    if not _valid(self, [bins], weight):
        return NotImplemented
    values = self.flat()
    if isinstance(bins, Batched):
        edges, locate = bins.front().clone(), _search
    else:
        edges, locate = _even_edges(op, values, bins, range), _interpolate
    return _count([values], [edges], weight, density, locate), edges


def _valid_dd(points: Batched, bins: Sequence[int | Batched], weight: Batched | None) -> bool:
    return points.rank >= 2 and 0 < len(bins) == points.shape[-1] and _valid(points, bins, weight)


def _columns(points: Batched) -> Sequence[Tensor]:
    return points.front().flatten(1, -2).permute(2, 0, 1).contiguous().unbind()


def edges_dd(op: OpOverload, self: Batched, bins: list[int], *, range: Any, **kwargs: Any) -> Any:
    if not _valid_dd(self, bins, None):
        return NotImplemented
    if range is not None and len(range) != 2 * len(bins):
        return NotImplemented
    return [
        _even_edges(op, values, count, range and range[2 * d : 2 * d + 2])
        for d, (values, count) in enumerate(zip(_columns(self), bins, strict=True))
    ]


def count_dd(
    op: OpOverload, self: Batched, bins: list[Batched], *, weight: Batched | None, density: bool
) -> Any:
    if not _valid_dd(self, bins, weight):
        return NotImplemented
    return _count(_columns(self), [each.front() for each in bins], weight, density, _search)


def histogram_dd(self: Tensor, bins: Any, span: Any, weight: Tensor | None, density: bool) -> Any:
    """Torch's own definition finds the edges a second time, in an op that has no rule."""
    # The helpers take a batch, so they get this example as a batch of one.
    points = Batched(self[None], 0, 1)
    weights = None if weight is None else Batched(weight[None], 0, 1)
    bins = bins if isinstance(bins, list) else [bins] * points.value.shape[-1]
    if not _valid_dd(points, bins, weights):
        return NotImplemented
    edges = aten._histogramdd_bin_edges.default(self, bins, range=span)
    rows = [each[None] for each in edges]
    return _count(_columns(points), rows, weights, density, _interpolate)[0], edges


def histc(op: OpOverload, self: Batched, bins: int, lowest: float, highest: float) -> Any:
    if not _valid(self, [bins], None) or not -math.inf < lowest <= highest < math.inf:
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
    return _totals(places.long(), values.new_ones(()), bins)


def bincount(op: OpOverload, self: Batched, weights: Batched | None, minlength: int) -> Any:
    dtype = self.value.dtype
    if self.rank != 1 or dtype == torch.bool or dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    if is_traced() or minlength < 0 or (weights is not None and weights.shape != self.shape):
        return NotImplemented
    places = self.front().long()
    if not self.shape[0]:
        return places.new_zeros(self.batch_size, minlength)
    if not is_readable(places):
        _refuse_negative(places)
    lengths = Batched((places.amax(1) + 1).clamp(min=minlength), 0)
    bins = agreed_int(lengths, "the length of bincount's result", if_empty=minlength)
    amounts = places.new_ones(self.shape) if weights is None else weights.front()
    if weights is not None and amounts.dtype != torch.float32:
        amounts = amounts.double()
    zeros = amounts.new_zeros(()).expand(self.batch_size, bins)
    try:
        return zeros.scatter_add(1, places, amounts.expand_as(places))
    except RuntimeError:
        _refuse_negative(places)  # the CPU's kernel checks the range, which saves a pass
        raise


def _refuse_negative(places: Tensor) -> None:
    least, name = Batched(places.amin(1), 0), "bincount: least input"
    require(least.value >= 0, least, name, "none may be negative", RuntimeError, wait=True)


RULES = {
    aten.bincount.default: bincount,
    aten.histc.default: histc,
    aten.histogram.bin_ct: histogram,
    aten.histogram.bins_tensor: histogram,
    aten._histogramdd_bin_edges.default: edges_dd,
    aten._histogramdd_from_bin_tensors.default: count_dd,
    aten.histogramdd.default: under_vmap(histogram_dd),
    aten.histogramdd.int_bins: under_vmap(histogram_dd),
    **composites(aten.histogramdd.TensorList_bins),
}
