"""Inner products between one parameter's gradients for two groups of examples."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from batchrules._per_sample import costs
from batchrules._per_sample.arithmetic import in_blocks, memory_order, row_products
from batchrules._per_sample.factors.factored import Factored, Piece
from batchrules._per_sample.factors.terms import Lookup, Product
from batchrules._per_sample.gradients import Formed, Grad

# Elements of one operand, or of one matrix of products between positions, that are held at once.
ELEMENTS_AT_ONCE = 1 << 24
# Fetching two rows that match costs as much as so many products of rows inside a matrix product.
# From the recommender of benchmarks/clipping.py.
PAIR_COST = 128
STRIP_ROWS = 128  # fewer make the matrix products slow; from the speech models there


def is_cheaper_by_factors(a: Grad, b: Grad) -> bool:
    pairs = _matching_pieces(a, b)
    return bool(pairs) and not costs.products_need_forming(pairs, len(a), len(b))


def inner_products(a: Grad, b: Grad, dtype: torch.dtype, may_use_factors: bool) -> Tensor:
    """Returns a row for each example of `a`, and a column for each of `b`."""
    a, b = (x.in_dtype(dtype) if isinstance(x, Factored) else x for x in (a, b))
    pairs = _matching_pieces(a, b)
    if may_use_factors and is_cheaper_by_factors(a, b):
        assert isinstance(a, Factored) and isinstance(b, Factored)
        parts = [*(_of_pieces(x, y, len(a), len(b)) for x, y in pairs), *_of_penalties(a, b)]
        return functools.reduce(torch.add, parts)
    if pairs and _has_only_products(a) and _has_only_products(b):
        return torch.stack([_in_strips(x, y) for x, y in pairs]).sum(0).to(dtype)
    if isinstance(a, Formed) and isinstance(b, Formed) and a.tensor.dim() > 2:
        order = memory_order(a.tensor)  # in which flattening copies nothing
        a, b = (Formed(x.tensor.permute(0, *order), dtype) for x in (a, b))
    columns = [
        torch.cat([row_products(x, y) for x in _formed(a, dtype)]) for y in _formed(b, dtype)
    ]
    return torch.cat(columns, 1)


def _has_only_products(grad: Grad) -> bool:
    return isinstance(grad, Factored) and all(isinstance(term, Product) for term in grad.terms)


def _of_penalties(a: Factored, b: Factored) -> Iterator[Tensor]:
    """Yields the products of `a`'s penalties with all of `b`, and of its pieces with `b`'s."""
    for term in a.penalties:
        yield term.multiples * torch.add(*b.along(term.direction.tensor))
    for term in b.penalties:
        yield a.along(term.direction.tensor)[0][:, None] * term.multiples.T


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


def _formed(grad: Grad, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yields real matrices with a row for each example, in blocks."""
    if isinstance(grad, Factored):
        for rows in in_blocks(len(grad), 4 * ELEMENTS_AT_ONCE // grad.param.numel()):
            yield grad.formed(rows).flatten(1)
        return
    x = grad.tensor
    real = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x[..., None]
    yield real.flatten(1).to(dtype)


def _matching_pieces(a: Grad, b: Grad) -> list[tuple[Piece, Piece]]:
    """Pairs the pieces that have one place. Empty unless every piece has a partner."""
    if not (isinstance(a, Factored) and isinstance(b, Factored) and a.pieces and b.pieces):
        return []
    if {x.place for x in a.pieces} != {x.place for x in b.pieces}:
        return []
    return list(zip(a.pieces, b.pieces, strict=True))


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
