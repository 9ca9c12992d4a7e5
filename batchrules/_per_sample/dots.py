"""Inner products between the gradients of two groups of examples."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batchrules._core import transforms
from batchrules._per_sample.clipping import in_blocks, memory_order, row_products
from batchrules._per_sample.factors.factored import MEMORY_COST, Factored, Piece
from batchrules._per_sample.factors.terms import Lookup, Product
from batchrules._per_sample.measuring import MOST_CANCELLATION, Grad, Gradients, some_of

# Elements of one operand, or of one matrix of products between positions, that are held at once.
ELEMENTS_AT_ONCE = 1 << 24
# Fetching two rows that match costs as much as so many products of rows inside a matrix product.
# From the recommender of benchmarks/clipping.py.
PAIR_COST = 128
STRIP_ROWS = 128  # fewer make the matrix products slow; from the speech models there


def cheaper_by_factors(first: Gradients, second: Gradients) -> list[int]:
    """The positions of the parameters whose gradients are better not formed."""
    return [i for i, pair in enumerate(zip(first, second, strict=True)) if _pairs_of_pieces(*pair)]


def are_precise(grads: list[Factored]) -> Tensor:
    """For each example: whether products of its factors neither cancel nor leave their range.

    If that holds for each of two examples with itself, it holds for the two together.
    """
    device, limits = grads[0].param.device, torch.finfo(grads[0].dtype)
    pairs = [torch.stack(grad.squares()).to(device) for grad in grads]
    squares, sizes = functools.reduce(torch.add, pairs)
    most = (MOST_CANCELLATION * squares).clamp_(max=limits.max)
    precise = sizes.clamp(min=limits.tiny / limits.eps) <= most
    if precise.all():
        return precise
    return precise | torch.stack([grad.is_zero().to(device) for grad in grads]).all(0)


def inner_products(first: Gradients, second: Gradients, zeros: Tensor, among: set[int]) -> Tensor:
    """`zeros` has the result's shape and dtype: a row for each example of `first`.

    Only the parameters `among` may go without being formed, and `are_precise` must hold for them.
    """
    table, limits = _summed(first, second, zeros, among), torch.finfo(zeros.dtype)
    if zeros.dtype == torch.float64 or transforms.is_transformed() or transforms.is_traced():
        return table
    # A sum that is not finite, or is tiny, may have had terms that were out of range.
    sizes = table.abs()
    doubtful = (sizes.clamp(limits.tiny / limits.eps, limits.max) != sizes) & (sizes != 0)
    if not doubtful.any():
        return table
    rows, columns = (doubtful.any(dim).nonzero()[:, 0] for dim in (1, 0))
    first, second = some_of_each(first, rows), some_of_each(second, columns)
    again = _summed(first, second, zeros.new_zeros(len(rows), len(columns)).double(), among)
    return table.index_put((rows[:, None], columns), again.to(table.dtype))


def some_of_each(grads: Gradients, rows: Tensor) -> Gradients:
    return [None if grad is None else some_of(grad, rows) for grad in grads]


def in_dtype(grad: Any, dtype: torch.dtype) -> Any:
    """Factors will then be multiplied in `dtype`. Any other gradient stays as it is."""
    is_ready = not isinstance(grad, Factored) or grad.dtype == dtype
    return grad if is_ready else grad.rows(slice(None), dtype)


def _summed(first: Gradients, second: Gradients, zeros: Tensor, among: set[int]) -> Tensor:
    total = zeros
    for i, (a, b) in enumerate(zip(first, second, strict=True)):
        if a is None or b is None:
            continue
        is_wide = any(isinstance(x, Factored) and x.dtype == torch.float64 for x in (a, b))
        dtype = torch.float64 if is_wide else zeros.dtype
        a, b = in_dtype(a, dtype), in_dtype(b, dtype)
        if i in among and (pairs := _pairs_of_pieces(a, b)):
            products = [_of_pieces(x, y, len(a), len(b)) for x, y in pairs]
        else:
            products = [_by_forming(a, b, dtype)]
        total = sum((x.to(zeros.device) for x in products), total)
    return total.to(zeros.dtype)


def _by_forming(a: Tensor | Factored, b: Tensor | Factored, dtype: torch.dtype) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() > 2:
        order = memory_order(a)  # in which flattening copies nothing
        a, b = a.permute(0, *order), b.permute(0, *order)
    pairs = _matching_pieces(a, b)
    if pairs and all(isinstance(term, Product) for x, y in pairs for term in x.terms + y.terms):
        return torch.stack([_in_strips(x, y) for x, y in pairs]).sum(0).to(dtype)
    columns = [
        torch.cat([row_products(x, y) for x in _formed(a, dtype)]) for y in _formed(b, dtype)
    ]
    return torch.cat(columns, 1)


def _in_strips(a: Piece, b: Piece) -> Tensor:
    """Forms a few rows of every gradient at a time, so that they stay in the cache."""
    longer_first = 1 if a.place.sizes[1] >= a.place.sizes[2] else -1
    sides = [piece.sides(slice(None))[::longer_first] for piece in (a, b)]
    row = max(short[:, :, :1].numel() for _, short in sides)
    strips = in_blocks(max(a.place.sizes[1:]), min(STRIP_ROWS, ELEMENTS_AT_ONCE // max(row, 1)))

    def products(strip: slice) -> Tensor:
        formed = ((long[..., strip].mT @ short).flatten(1) for long, short in sides)
        return row_products(*formed).double()

    return functools.reduce(torch.add, map(products, strips))


def _formed(grad: Tensor | Factored, dtype: torch.dtype) -> Iterator[Tensor]:
    """Real matrices with a row for each example, in blocks."""
    if isinstance(grad, Factored):
        for rows in in_blocks(len(grad), 4 * ELEMENTS_AT_ONCE // grad.param.numel()):
            yield grad.formed(rows).flatten(1)
        return
    real = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad[..., None]
    yield real.flatten(1).to(dtype)


def _matching_pieces(a: Grad, b: Grad) -> list[tuple[Piece, Piece]] | None:
    """In pairs with one place, if all have a partner."""
    if not (isinstance(a, Factored) and isinstance(b, Factored)):
        return None
    if a.pieces is None or b.pieces is None:
        return None
    if {x.place for x in a.pieces} != {x.place for x in b.pieces}:
        return None
    return list(zip(a.pieces, b.pieces, strict=True))


def _pairs_of_pieces(a: Grad, b: Grad) -> list[tuple[Piece, Piece]] | None:
    """The same, unless forming the gradients is cheaper."""
    if a is None or b is None or not (pairs := _matching_pieces(a, b)):
        return None
    by_factors = formed = 0
    for x, y in pairs:
        stacked, m, n = x.place.sizes
        looked_up = [piece.lookup.steps if piece.lookup else 0 for piece in (x, y)]
        crossed = x.steps * looked_up[1] + y.steps * looked_up[0]
        each_pair = x.steps * y.steps * (m + n + MEMORY_COST // 2) + crossed * (n + MEMORY_COST)
        by_factors += stacked * len(a) * len(b) * each_pair
        making = len(a) * (x.steps + MEMORY_COST) + len(b) * (y.steps + MEMORY_COST)
        formed += stacked * m * n * (making + len(a) * len(b))
    return pairs if by_factors < formed else None


def _of_pieces(a: Piece, b: Piece, count: int, others: int) -> Tensor:
    parts = []
    if a.dense and b.dense:
        parts.append(_dense_by_dense(a, b, count, others))
    if a.lookup and b.lookup:
        parts.append(_lookup_by_lookup(a.lookup, b.lookup))
    if a.dense and b.lookup:
        parts.append(_dense_by_lookup(a, b.lookup, count))
    if a.lookup and b.dense:
        parts.append(_dense_by_lookup(b, a.lookup, others).T)
    return sum(parts[1:], parts[0])


def _dense_by_dense(a: Piece, b: Piece, count: int, others: int) -> Tensor:
    """For each pair of examples, the sum over pairs of positions of two inner products."""
    stacked, m, n = a.place.sizes
    # Square blocks of positions that stay in the cache.
    positions = min(1024, ELEMENTS_AT_ONCE // (stacked * (m + n)))
    columns = []
    for theirs in in_blocks(others, positions // b.steps):
        second = [_by_position(side) for side in b.sides(theirs)]
        rows = []
        for ours in in_blocks(count, positions // a.steps):
            left, right = (
                row_products(_by_position(x), y) for x, y in zip(a.sides(ours), second, strict=True)
            )
            terms = left.mul_(right).view(stacked, -1, a.steps, left.shape[2]).sum((0, 2))
            rows.append(terms.unflatten(1, (-1, b.steps)).sum(2))
        columns.append(torch.cat(rows))
    return torch.cat(columns, 1)


def _by_position(side: Tensor) -> Tensor:
    return side.transpose(0, 1).flatten(1, 2)


def _dense_by_lookup(a: Piece, b: Lookup, count: int) -> Tensor:
    indices, values = b.indices.flatten(), b.values.flatten(0, 1)
    rows = []
    for ours in in_blocks(count, ELEMENTS_AT_ONCE // 4 // (a.steps * len(indices))):
        left, right = (_by_position(side)[0] for side in a.sides(ours))
        terms = left.index_select(1, indices).mul_(row_products(right, values))
        rows.append(terms.view(-1, a.steps, len(b.indices), b.steps).sum((1, 3)))
    return torch.cat(rows)


def _lookup_by_lookup(a: Lookup, b: Lookup) -> Tensor:
    """Works only on the rows of the table that both groups have looked up."""
    total = a.values.new_zeros(len(a.indices), len(b.indices))
    ours, (theirs, order) = a.indices.flatten(), b.indices.flatten().sort()
    starts = torch.searchsorted(theirs, ours)
    matches = torch.searchsorted(theirs, ours, right=True) - starts
    shared, pairs = ours[matches > 0].unique(), int(matches.sum())
    is_small = pairs * a.values.shape[2] <= ELEMENTS_AT_ONCE // 4
    if is_small and pairs * PAIR_COST < total.numel() * len(shared):
        first = torch.repeat_interleave(matches, output_size=pairs)
        offsets = (starts + matches - matches.cumsum(0))[first]
        second = order[offsets + torch.arange(pairs, device=ours.device)]
        both = (x.values.flatten(0, 1).index_select(0, at) for x, at in ((a, first), (b, second)))
        places = first // a.steps * total.shape[1] + second // b.steps
        return total.view(-1).index_add_(0, places, torch.linalg.vecdot(*both)).view(total.shape)
    most = ELEMENTS_AT_ONCE // 4 // (max(total.shape) * a.values.shape[2])
    for rows in in_blocks(len(shared), most):
        first, second = (_rows_of_tables(x, shared[rows]) for x in (a, b))
        total += row_products(first, second)
    return total


def _rows_of_tables(lookup: Lookup, rows: Tensor) -> Tensor:
    """These rows, which are sorted, of each example's gradient: (examples, rows * width)."""
    count, _, width = lookup.values.shape
    at = torch.searchsorted(rows, lookup.indices).clamp(max=len(rows) - 1)
    example, step = (rows[at] == lookup.indices).nonzero().unbind(1)
    tables = lookup.values.new_zeros(count * len(rows), width)
    tables.index_add_(0, example * len(rows) + at[example, step], lookup.values[example, step])
    return tables.view(count, -1)
