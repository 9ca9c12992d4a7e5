"""The gradients of one parameter for a group of examples, as a sum of terms."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._per_sample import costs
from batchrules._per_sample.arithmetic import in_blocks, row_products, squared_norms
from batchrules._per_sample.factors.lookups import merged
from batchrules._per_sample.factors.places import Place
from batchrules._per_sample.factors.terms import (
    Convolution,
    Lookup,
    Penalty,
    Product,
    Routed,
    Term,
    rows_of,
    with_tensors,
)

WINDOWS_AT_ONCE = 1 << 20  # elements of a convolution's windows; from benchmarks/clipping.py
# Rounding errors of Gram matrices mostly cancel, but those of repeated positions add up. So the
# terms for all pairs of positions count towards the size of a squared norm, divided by this.
PAIRS_DISCOUNT = 8
# A squared norm from Gram matrices errs by a few roundings of its terms. It is trusted while they
# add up to no more than this many times the result.
MOST_CANCELLATION = 32


class Piece:
    """The terms that share one place of shape (H, m, n). All arithmetic on them is in `dtype`."""

    def __init__(self, place: Place, terms: list[Term], dtype: torch.dtype) -> None:
        self.place, self._dtype = place, dtype
        products = [term for term in terms if isinstance(term, Product)]
        lookups = [term for term in terms if isinstance(term, Lookup)]
        self.dense: list[Product | Convolution] = [x for x in terms if isinstance(x, Convolution)]
        if products:
            left, right = zip(*(term.sides() for term in products), strict=True)
            self.dense.append(Product(place, _cat(left, 2), _cat(right, 2)))
        self.lookup = None
        if lookups:
            indices, values = zip(*((x.indices, x.values) for x in lookups), strict=True)
            *factors, self._lookup_squares = merged(_cat(indices, 1), _cat(values, 1).to(dtype))
            self.lookup = Lookup(place, *factors)
        self.steps = sum(term.steps for term in self.dense)
        self.lookups = self.lookup.steps if self.lookup else 0

    @property
    def terms(self) -> list[Term]:
        return [*self.dense, *([self.lookup] if self.lookup else [])]

    def sides(self, rows: slice) -> tuple[Tensor, Tensor]:
        """The factors of all but the lookups: (examples, H, T, m) and (examples, H, T, n)."""
        pairs = [rows_of(x, rows, self._dtype).sides() for x in self.dense]
        return _cat([left for left, _ in pairs], 2), _cat([right for _, right in pairs], 2)

    def blocks(self, count: int) -> list[slice]:
        """Slices of so few examples that their sides and Gram matrices take little memory."""
        stacked, m, n = self.place.sizes
        first, *others = self.dense
        is_ready = not others and isinstance(first, Product) and first.left.dtype == self._dtype
        made = 0 if is_ready else m + n
        step = max(1, WINDOWS_AT_ONCE // (stacked * self.steps * (made + self.steps) or 1))
        return in_blocks(count, step)

    def squares(self, count: int) -> tuple[Tensor, Tensor]:
        """Each example's squared norm, and the size of the numbers whose sum that is."""
        if self.lookup:
            own = self._lookup_squares
            if not self.dense:
                return own, own
        pairs = [self._dense_squares(rows) for rows in self.blocks(count)]
        squares, sizes = (_cat(each, 0) for each in zip(*pairs, strict=True))
        return (squares + own, sizes + own) if self.lookup else (squares, sizes)

    def _dense_squares(self, rows: slice) -> tuple[Tensor, Tensor]:
        left, right = self.sides(rows)
        first, second = _gram(left), _gram(right)
        pairs = first * second
        squares = pairs.sum((1, 2, 3))
        first, second = first.diagonal(dim1=2, dim2=3), second.diagonal(dim1=2, dim2=3)
        # One side's squares may underflow though the other side is large enough to make them count.
        lost = _lost(left.dtype)
        sizes = ((first + lost) * (second + lost)).sum((1, 2))
        if self.steps > PAIRS_DISCOUNT:  # or else the diagonal's sum is the larger
            sizes = sizes.maximum(pairs.abs_().sum((1, 2, 3)) / PAIRS_DISCOUNT)
        if self.lookup:
            indices, values = self.lookup.indices[rows], self.lookup.values[rows]
            picked = left[:, 0].gather(2, indices[:, None].expand(-1, self.steps, -1))
            squares += 2 * (picked.double() * row_products(right[:, 0], values)).sum((1, 2))
        return squares, sizes

    def along(self, direction: Tensor, count: int) -> Tensor:
        """Each example's inner product with an (H, m, n) tensor, in float64."""
        total = direction.new_zeros(count, dtype=torch.float64)
        for rows in self.blocks(count) if self.dense else ():
            left, right = (side.transpose(0, 1) for side in self.sides(rows))
            products = row_products(right.flatten(1, 2), direction).view(left.shape).mul_(left)
            total[rows] = products.sum(3).sum((0, 2), dtype=torch.float64)
        if self.lookup:
            products = direction[0][self.lookup.indices].mul_(self.lookup.values)
            total += products.sum(2).sum(1, dtype=torch.float64)
        return total


def _lost(dtype: torch.dtype) -> float:
    """A sum of squares that is smaller than this may have lost terms to underflow."""
    limits = torch.finfo(dtype)
    return limits.tiny / limits.eps


def _cat(tensors: tuple[Tensor, ...] | list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _padded(tensors: tuple[Tensor, ...], dim: int) -> Tensor:
    """Concatenates the examples, with zeros at the end of `dim` where one is shorter."""
    most, inner = max(x.shape[dim] for x in tensors), (0, 0) * (tensors[0].dim() - 1 - dim)
    return torch.cat([F.pad(x, (*inner, 0, most - x.shape[dim])) for x in tensors])


def _gram(side: Tensor) -> Tensor:
    """The products between positions, taken in the side's own dtype and given in float64."""
    if side.shape[2] == 1:
        return squared_norms(side.flatten(0, 2), side.dtype).view(*side.shape[:3], 1)
    return row_products(side, side).double()


class Factored:
    """One parameter's gradients as a sum of terms, with the operations of `gradients.Formed`.

    The terms have `count` examples in dim 0. A factor is widened to `dtype` when it is used.
    """

    def __init__(
        self, param: Tensor, terms: Sequence[Term | Routed], count: int, dtype: torch.dtype
    ) -> None:
        self.param, self.count, self.dtype, self._terms = param, count, dtype, terms
        self.penalties = [term for term in terms if isinstance(term, Penalty)]

    def __len__(self) -> int:
        return self.count

    @functools.cached_property
    def _given(self) -> list[Term]:
        """Padding reads values, so it waits until the group's vmap has ended."""
        return [term.padded() if isinstance(term, Routed) else term for term in self._terms]

    @functools.cached_property
    def pieces(self) -> list[Piece] | None:
        """All but the penalties by place, or None if two overlap without having the same place."""
        by_place: dict[Place, list[Term]] = defaultdict(list)
        for term in self._given:
            if isinstance(term, Penalty):
                continue
            if (place := term.matrices) is None:
                return None
            by_place[place].append(term)
        places = sorted(by_place, key=lambda place: place.offset)
        if any(first.end > second.offset for first, second in itertools.pairwise(places)):
            return None
        return [Piece(place, by_place[place], self.dtype) for place in places]

    @property
    def terms(self) -> list[Term]:
        if self.pieces is None:
            return self._given
        return [*(term for piece in self.pieces for term in piece.terms), *self.penalties]

    def some(self, places: Tensor, dtype: torch.dtype | None = None) -> "Factored":
        places = places.to(self.param.device)
        terms = [with_tensors(term, lambda tensor: tensor[places]) for term in self._given]
        return Factored(self.param, terms, len(places), dtype or self.dtype)

    def in_dtype(self, dtype: torch.dtype) -> "Factored":
        return self if dtype == self.dtype else Factored(self.param, self._given, self.count, dtype)

    def kept(self) -> "Factored":
        """A copy that is safe to hold if the next examples refill a buffer that is a factor.

        Such a factor is the same for all these examples, or they would not have run together.
        """

        def copied(factor: Tensor) -> Tensor:
            is_shared = len(factor) == 1 or factor.stride(0) == 0
            return factor[:1].clone().expand_as(factor) if is_shared else factor

        terms = [with_tensors(term, copied) for term in self._given]
        return Factored(self.param, terms, self.count, self.dtype)

    @staticmethod
    def joined(parts: list["Factored"]) -> "Factored":
        """Joins groups whose pieces have the same places and kinds, by padding them with zeros."""
        terms: list[Term] = []
        for pieces in zip(*(part.pieces or () for part in parts), strict=True):
            if pieces[0].dense:
                sides = zip(*(piece.sides(slice(None)) for piece in pieces), strict=True)
                terms.append(Product(pieces[0].place, *(_padded(each, 2) for each in sides)))
            if lookups := [piece.lookup[1:] for piece in pieces if piece.lookup]:
                factors = (_padded(each, 1) for each in zip(*lookups, strict=True))
                terms.append(Lookup(pieces[0].place, *factors))
        return Factored(parts[0].param, terms, sum(map(len, parts)), parts[0].dtype)

    @property
    def is_cheaper_formed(self) -> bool:
        """Whether its norms are quicker that way. A sum takes one product of the factors anyway."""
        return self.pieces is None or costs.norms_need_forming(self.pieces, self.param.numel())

    def squares(self) -> tuple[Tensor, Tensor]:
        """As `Piece.squares`, in float64. Rounding errs by a share of the second result."""
        assert self.pieces is not None
        pairs = [piece.squares(self.count) for piece in self.pieces]
        for term in self.penalties:
            direction, multiples = term.direction.tensor, term.multiples[:, 0].double()
            ordinary, penalised = self.along(direction)
            size = squared_norms(direction[None], self.dtype) + _lost(self.dtype)
            pairs.append((multiples * (2 * ordinary + penalised), multiples.square() * size))
        squares, sizes = (functools.reduce(torch.add, each) for each in zip(*pairs, strict=True))
        return squares, sizes

    def along(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's inner product with a flat tensor of the parameter's size, in float64.

        The first result is that of the pieces, and the second that of the penalties.
        """
        assert self.pieces is not None
        direction = direction.to(self.dtype).contiguous()
        ordinary = penalised = direction.new_zeros(self.count, dtype=torch.float64)
        for piece in self.pieces:
            ordinary = ordinary + piece.along(piece.place.of(direction), self.count)
        for term in self.penalties:
            product = row_products(term.direction.tensor.to(self.dtype)[None], direction[None])
            penalised = penalised + term.multiples[:, 0].double() * product[0]
        return ordinary, penalised

    def formed(self, places: slice | None = None) -> Tensor:
        """(examples, *the parameter's shape)."""
        terms = [rows_of(term, places, self.dtype) for term in self.terms]
        count, shape = len(terms[0][-1]), self.param.shape
        if terms[0].place.covers(self.param):
            total = terms.pop(0).formed().reshape(count, -1).contiguous()
        else:
            total = self.param.new_zeros(count, shape.numel(), dtype=self.dtype)
        for term in terms:
            view = term.place.of(total)
            if isinstance(term, Lookup):
                view[:, 0].scatter_add_(
                    1, term.indices[..., None].expand_as(term.values), term.values
                )
            else:
                view += term.formed()
        return total.view(count, *shape)

    def added_to(self, total: Tensor | None, scales: Tensor) -> Tensor:
        """`total` plus each example's gradient times its scale. It may be edited in place."""
        overwrite = total is None and self.terms[0].place.covers(self.param)
        if total is None:
            make = self.param.new_empty if overwrite else self.param.new_zeros
            total = make(self.param.shape, dtype=self.dtype)
        total, scales = total.contiguous(), scales.to(self.param.device, self.dtype)
        for term in self.terms:
            view = term.place.of(total.view(-1))
            rows_of(term, None, self.dtype).add_to(view, scales, overwrite)
            overwrite = False
        return total

    def is_zero(self) -> Tensor:
        """For each example: whether a factor of each term is zero throughout."""

        def vanishes(term: Term) -> Tensor:
            factors = [x for x in term if isinstance(x, Tensor) and x.is_floating_point()]
            return functools.reduce(torch.logical_or, (~x.flatten(1).any(1) for x in factors))

        return functools.reduce(torch.logical_and, map(vanishes, self.terms))
