"""`embedding` and `embedding_bag`. Batched tables become one, and the indices move to match."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import (
    Batched,
    decompose,
    intercept,
    only_if,
)
from batchrules._core.tables import aten
from batchrules._core.transforms import batch_levels, is_constant
from batchrules._ops.bags import MAX, bag_of_each, bag_terms, per_index
from batchrules.fallbacks._bounds import require, require_range
from batchrules.fallbacks._composites import composites
from batchrules.fallbacks._dims import fold

NO_PADDING = -1
# With a smaller gradient, stock's rule is quicker: "embedding, per-sample" in the benchmark.
_MIN_TERMS = 1 << 15


def _is_lookup(table: Batched, *indices: Batched) -> bool:
    """Whether the table and the indices are valid. If not, stock raises its own error."""
    return table.rank == 2 and all(i.value.dtype in (torch.int32, torch.int64) for i in indices)


def _starts(like: Batched, step: int) -> Tensor:
    """(batch, 1): the offset of each example when each takes up `step` places."""
    return torch.arange(like.batch_size, device=like.value.device).unsqueeze(1) * step


def _stacked(table: Batched, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Joins the tables into one, and moves valid (batch, L) indices to their rows in that."""
    if table.bdim is None:
        return table.value, indices
    return fold(table), indices + _starts(table, table.shape[0])


def _look_up(table: Batched, indices: Tensor, padding: int, by_freq: bool, sparse: bool) -> Tensor:
    """(batch, L) to (batch, L, D), with derivatives that are right from outside the vmap too."""
    rows, places = _stacked(table, indices)
    if by_freq:
        # Frequencies must be counted within each example. So build a second table with a row for
        # each lookup, in which an example's equal indices all point to the first of their rows.
        places = places.contiguous()
        in_order = places.sort().values.contiguous()
        rows = aten.embedding.default(rows, in_order.flatten(), NO_PADDING, False, sparse)
        places = torch.searchsorted(in_order, places) + _starts(table, places.shape[1])
    found = aten.embedding.default(rows, places, NO_PADDING, by_freq, sparse and not by_freq)
    if not 0 <= padding < table.shape[0] or is_constant(table.value):
        return found
    # Each example's padding row passes tangents but takes no gradient, as in a table of its own.
    padding_rows = table.aligned()[:, padding].unsqueeze(1)
    zero = torch.zeros((), dtype=torch.long, device=indices.device)
    frozen = aten.embedding.default(padding_rows.flatten().unsqueeze(0), zero, 0)
    return frozen.view_as(padding_rows).where((indices == padding).unsqueeze(2), found)


def embedding(
    op: OpOverload, table: Batched, indices: Batched, padding: int, by_freq: bool, sparse: bool
) -> Any:
    if not _is_lookup(table, indices):
        return NotImplemented
    require_range(indices, 0, table.shape[0], "embedding: input")
    by_freq = by_freq and not is_constant(table.value)  # it changes only the gradient
    found = _look_up(table, indices.flat().contiguous(), padding, by_freq, sparse)
    return found.view(table.batch_size, *indices.shape, table.shape[1])


def renorm_(op: OpOverload, table: Batched, indices: Batched, limit: float, p: float) -> Any:
    """In a shared table, this scales the rows that any example uses, as a loop would."""
    if not _is_lookup(table, indices):
        return NotImplemented
    require_range(indices, 0, table.shape[0], "embedding with max_norm: input")
    rows, places = _stacked(table, indices.flat())
    if is_constant(rows, places):  # quicker than the op, whose kernel goes row by row
        places = places.flatten()
        found = rows.index_select(0, places)
        norms = found.norm(p, dim=1, keepdim=True).to(torch.promote_types(rows.dtype, torch.float))
        scaled = found * torch.where(norms > limit, limit / (norms + 1e-7), 1)
        rows.index_put_((places,), scaled.to(rows.dtype))
    else:
        op(rows, places, limit, p)
    if table.bdim is not None and not table.front().is_contiguous():  # `rows` may be a copy
        table.front().copy_(rows.view_as(table.front()).clone())
    return table


def renorm(table: Tensor, indices: Tensor, limit: float, p: float) -> Tensor:
    copy = indices.new_zeros((), dtype=table.dtype) + table  # batched if either is
    return aten.embedding_renorm_.default(copy, indices, limit, p)


def _check_offsets(offsets: Batched, length: int) -> None:
    values = offsets.aligned()
    ok = torch.cat([values[:, :1] == 0, values[:, 1:] >= values[:, :-1]], 1) & (values <= length)
    shown = Batched(values[0], None) if offsets.bdim is None else Batched(values, 0)
    demand = "offsets must start at 0, never decrease, and not exceed the length of the input"
    require(ok.view_as(shown.value), shown, "embedding_bag: offsets", demand, RuntimeError)


def bag(
    op: OpOverload,
    table: Batched,
    indices: Batched,
    offsets: Batched,
    by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Batched | None,
    include_last_offset: bool,
    padding: int,
) -> Any:
    if not (
        _is_lookup(table, indices, offsets)
        and indices.rank == offsets.rank == 1
        and offsets.shape[0] >= int(include_last_offset)
        and (weights is None or weights.shape == indices.shape)
    ):
        return NotImplemented
    batch, (length,), (bags,) = table.batch_size, indices.shape, offsets.shape
    _check_offsets(offsets, length)
    if include_last_offset:  # what follows the last offset goes into one more bag, to be dropped
        used = torch.arange(length, device=offsets.value.device) < offsets.front()[:, -1:]
        indices = Batched(indices.front().where(used, 0), 0, batch)
        if weights is not None:
            weights = Batched(weights.front().where(used, 0), 0, batch)
    require_range(indices, 0, table.shape[0], "embedding_bag: input")

    own = indices.front()
    if by_freq and mode != MAX:
        rows = _look_up(table, own, NO_PADDING, True, sparse).flatten(0, 1)
        places = torch.arange(batch * length, device=own.device).view(batch, length)
        rows, skipped, sparse = F.pad(rows, (0, 0, 0, 1)), batch * length, False
    else:
        (rows, places), skipped = _stacked(table, own), padding
    if padding >= 0:  # the kernel skips one row, so all padding points to it
        places = places.where(own != padding, skipped)
    taken = slice(None if bags else 0)  # the kernel crashes on indices that are in no bag
    pooled, bag_of, sizes, winners = aten._embedding_bag.default(
        rows,
        places.flatten()[taken].contiguous(),
        (offsets.front() + _starts(table, length)).flatten().contiguous(),
        False,
        mode,
        sparse,
        None if weights is None else fold(weights)[taken],
        False,
        skipped if padding >= 0 else NO_PADDING,
    )

    def own_bags(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (batch, bags))[:, : bags - int(include_last_offset)]

    bag_of = bag_of.view(batch, bag_of.shape[0] // batch) - _starts(table, bags)  # may be empty
    sizes = own_bags(sizes)
    winners = own_bags(winners) % table.shape[0] if mode == MAX else torch.zeros_like(sizes)
    return own_bags(pooled).contiguous(), bag_of, sizes, winners


def _refuse_sparse(sparse: bool) -> None:
    if sparse:
        raise NotImplementedError(
            "vmap cannot batch the sparse gradient of an embedding table. Pass sparse=False."
        )


def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_freq: bool, sparse: bool
) -> Any:
    if sparse and not batch_levels(grad) | batch_levels(indices):
        return NotImplemented
    _refuse_sparse(sparse)
    return aten.embedding_dense_backward.default(grad, indices, rows, padding, by_freq)


def dense_backward(
    op: OpOverload, grad: Batched, indices: Batched, rows: int, padding: int, by_freq: bool
) -> Tensor:
    require_range(indices, 0, rows, "embedding_dense_backward: indices")
    batch, own, width = grad.batch_size, indices.flat(), grad.shape[-1]
    places = own + _starts(grad, rows)
    terms = grad.front().reshape(places.numel(), width)
    if terms.is_cpu and not by_freq and is_constant(terms, places):  # quicker than the op's kernel
        tables = terms.new_zeros(batch * rows, width).index_add_(0, places.flatten(), terms)
        tables = tables.view(batch, rows, width)
        if 0 <= padding < rows:
            tables[:, padding] = 0
        return tables
    if padding >= 0:
        places = places.where(own != padding, padding)
    return op(terms, places.flatten(), batch * rows, padding, by_freq).view(batch, rows, width)


def bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    _refuse_sparse(sparse)
    bag_of = bag_of_each(indices, offsets, bag_of)
    return bag_dense_backward(
        grad, indices, bag_of, sizes, winners, rows, by_freq, mode, weights, padding
    )


def bag_dense_backward(
    grad: Tensor,
    indices: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_freq: bool,
    mode: int,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    bags, width = grad.shape
    if mode == MAX:
        filled = sizes[:bags, None] > 0
        grad, winners = grad.where(filled, 0), winners.where(filled, 0).long()
        return grad.new_zeros(rows, width).scatter_add_(0, winners, grad)
    terms, used = bag_terms(grad, indices, bag_of, sizes, mode, weights, padding)
    indices = indices.where(used, 0).long()
    if by_freq:
        counts = indices.new_zeros(rows).scatter_add(0, indices, used.long())
        terms = terms / counts.gather(0, indices).clamp(min=1).unsqueeze(1)
    return aten.embedding_dense_backward.default(terms, indices, rows, NO_PADDING, False)


def bag_weights_backward(
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_of: Tensor,
    mode: int,
    padding: int,
) -> Tensor:
    bag_of = bag_of_each(indices, offsets, bag_of)
    used = (bag_of >= 0) & (bag_of < grad.shape[0]) & (indices != padding)
    found = F.embedding(indices.where(used, 0), table)
    return (per_index(grad, bag_of, used) * found).sum(1).where(used, 0)


RULES = {
    **composites(aten.embedding_bag.default, aten.embedding_bag.padding_idx),
    aten._embedding_bag.default: bag,
    aten._embedding_bag_forward_only.default: bag,
    aten._embedding_bag_backward.default: decompose(bag_backward),
    aten._embedding_bag_dense_backward.default: decompose(bag_dense_backward),
    aten._embedding_bag_per_sample_weights_backward.default: decompose(bag_weights_backward),
    aten.embedding.default: only_if(embedding, stock_fails="embedding"),
    aten.embedding_backward.default: only_if(intercept(embedding_backward), any_of=("sparse",)),
    aten.embedding_dense_backward.default: only_if(
        dense_backward, min_elements=_MIN_TERMS, stock_fails="unusual_lookups"
    ),
    aten.embedding_renorm_.default: renorm_,
    aten.embedding_renorm.default: decompose(renorm),
}
