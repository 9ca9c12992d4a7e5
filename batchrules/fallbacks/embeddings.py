"""`max_norm`, and the gradients of bags. The lookups are in csrc/rules/embeddings.cpp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, decompose, intercept, only_if
from batchrules._core.tables import aten
from batchrules._core.transforms import batch_levels, is_constant
from batchrules._ops.bags import MAX, bag_of_each, bag_terms
from batchrules.fallbacks._bounds import require_range
from batchrules.fallbacks._composites import composites
from batchrules.fallbacks._dims import fold

NO_PADDING = -1


def _starts(like: Batched, step: int) -> Tensor:
    """Returns (batch, 1), where each example starts if each takes up `step` places."""
    return torch.arange(like.batch_size, device=like.value.device).unsqueeze(1) * step


def _stacked(table: Batched, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Joins the tables into one, and moves valid (batch, L) indices to their rows in that."""
    if table.bdim is None:
        return table.value, indices
    return fold(table), indices + _starts(table, table.shape[0])


def renorm_(op: OpOverload, table: Batched, indices: Batched, limit: float, p: float) -> Any:
    """In a shared table, this scales the rows that any example uses, as a loop would."""
    if table.rank != 2 or indices.value.dtype not in (torch.int32, torch.int64):
        return NotImplemented  # stock has the error
    require_range(indices, 0, table.shape[0], "embedding with max_norm: input")
    if is_constant(table.value, indices.value):  # quicker than the op, whose kernel goes row by row
        tables, places = table.aligned(), (_starts(table, table.bdim is not None), indices.flat())
        found = tables[places]
        norms = found.norm(p, dim=2, keepdim=True).to(torch.promote_types(found.dtype, torch.float))
        tables[places] = (found * torch.where(norms > limit, limit / (norms + 1e-7), 1)).to(found)
        return table
    rows = op(*_stacked(table, indices.flat()), limit, p)
    if table.bdim is not None and not table.front().is_contiguous():  # `rows` may be a copy
        table.front().copy_(rows.view_as(table.front()).clone())
    return table


def renorm(table: Tensor, indices: Tensor, limit: float, p: float) -> Tensor:
    copy = indices.new_zeros((), dtype=table.dtype) + table  # batched if either is
    return aten.embedding_renorm_.default(copy, indices, limit, p)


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
    op: OpOverload,
    grad: Batched,
    table: Batched,
    indices: Batched,
    offsets: Batched,
    saved: Batched,
    mode: int,
    padding: int,
) -> Tensor:
    """The gradient of an index's weight is the product of its row with its bag's gradient."""
    own, bags = indices.front(), grad.shape[0]
    bag_of = bag_of_each(own, offsets.front(), saved.front())
    used = (bag_of >= 0) & (bag_of < bags) & (own != padding)
    own = own * used
    require_range(Batched(own, 0), 0, table.shape[0], "embedding_bag: input")
    rows, places = _stacked(table, own.long())
    grads = F.pad(fold(grad), (0, 0, 1, 0))  # an index that is not used takes the first row
    places, bag_of = places.flatten(), ((bag_of + _starts(grad, bags) + 1) * used).flatten()
    if is_constant(grads, rows, places, bag_of):  # the op has no derivative
        products = op(grads, rows, places, places[:0], bag_of, mode, NO_PADDING)
    else:
        products = (F.embedding(bag_of, grads) * F.embedding(places, rows)).sum(1)
    return products.view_as(used).where(used, 0)


RULES = {
    **composites(aten.embedding_bag.default, aten.embedding_bag.padding_idx),
    aten._embedding_bag_backward.default: decompose(bag_backward),
    aten._embedding_bag_dense_backward.default: decompose(bag_dense_backward),
    aten._embedding_bag_per_sample_weights_backward.default: bag_weights_backward,
    aten.embedding_backward.default: only_if(intercept(embedding_backward), any_of=("sparse",)),
    aten.embedding_renorm_.default: renorm_,
    aten.embedding_renorm.default: decompose(renorm),
}
