"""Ops that read or write by index or by mask, and ops that find indices."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, decompose, intercept, only_if
from batchrules._core.tables import aten
from batchrules._core.transforms import batch_levels, kinds, may_need_gradient
from batchrules.fallbacks._bounds import require_range
from batchrules.fallbacks._composites import composites
from batchrules.fallbacks._dims import shifted
from batchrules.fallbacks._generic import along_dim
from batchrules.fallbacks._in_place import check_writable
from batchrules.fallbacks._promotion import result_type

# Each threshold names the case of benchmarks/rules.py that measures it.
# From this many elements in a slice, copying whole slices beats a scatter: "index_copy_".
_MIN_SLICE_ELEMENTS = 32
# Up to this many test elements, comparing with each beats sorting them: "isin, few".
_MAX_TESTS_TO_COMPARE = 16
# From this many elements for each index, a strided tensor is not worth flattening: "put_, strided".
_MIN_SPARSITY = 8


def _flat_places(index: Batched, size: int) -> Tensor:
    """Returns a row of indices for each example, with `size` added to the negative ones."""
    places = index.aligned(1).flatten(1)
    return places.add(places < 0, alpha=size).expand(index.batch_size, -1)


def _coordinates(self: Batched, index: Batched) -> tuple[Tensor, ...]:
    """Converts valid flat places to indices into `self.front()`, each (batch, count)."""
    places, coordinates = index.flat(), []
    for size in reversed(self.shape[1:]):
        coordinates.append(places.remainder(size))
        places = places.div(size, rounding_mode="floor")
    examples = torch.arange(self.batch_size, device=places.device).unsqueeze(1)
    return examples, places, *reversed(coordinates)


def _is_sparse_access(self: Batched, index: Batched) -> bool:
    """Whether to index each dim, as flattening the examples would copy far more than is used."""
    size, count = math.prod(self.shape), math.prod(index.shape)
    return self.rank > 1 and size > _MIN_SPARSITY * count and not self.front().is_contiguous()


def take(op: OpOverload, self: Batched, index: Batched) -> Any:
    if self.bdim is None:
        return Batched(op(self.value, index.value), index.bdim)
    if index.value.dtype != torch.long:
        return NotImplemented
    size = math.prod(self.shape)
    require_range(index, -size, size, "take: index")
    if _is_sparse_access(self, index):
        taken = self.front()[_coordinates(self, index)]
    else:
        taken = self.flat().gather(1, _flat_places(index, size))
    return taken.reshape(self.batch_size, *index.shape)


def put_(op: OpOverload, self: Batched, index: Batched, source: Batched, accumulate: bool) -> Any:
    check_writable(op, [self])
    size = math.prod(self.shape)
    if index.value.dtype != torch.long or math.prod(index.shape) != math.prod(source.shape):
        return NotImplemented
    require_range(index, -size, size, "put_: index")  # nothing has been written yet
    if _is_sparse_access(self, index) and source.value.dtype == self.value.dtype:
        return self.front().index_put_(_coordinates(self, index), source.flat(), accumulate)
    target, scatter_ = self.front(), Tensor.scatter_add_ if accumulate else Tensor.scatter_
    contiguous = target.contiguous()
    scatter_(contiguous.view(self.batch_size, size), 1, _flat_places(index, size), source.flat())
    return target if contiguous is target else target.copy_(contiguous)


def by_slices(scatter: Callable[..., Tensor]) -> Callable[..., Any]:
    """Makes the rule for index_copy or its kin. `scatter` does that op's job element by element."""

    def rule(
        op: OpOverload,
        self: Batched,
        dim: int,
        index: Batched,
        source: Batched,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        check_writable(op, [self])
        dim = shifted(dim, self.rank)
        target, slices, count = self.front(1), source.front(1), math.prod(index.shape)
        if index.value.dtype not in (torch.int, torch.long):
            return NotImplemented
        if index.rank > 1 or slices.shape != (*target.shape[:dim], count, *target.shape[dim + 1 :]):
            return NotImplemented
        if index.bdim is None:
            result = op(target, dim, index.value, slices, *args, **kwargs)
        elif (
            dim == 1 and math.prod(self.shape[1:]) >= _MIN_SLICE_ELEMENTS and target.is_contiguous()
        ):
            # Stacked, the examples are one tensor, and the op can work a whole slice at a time.
            require_range(index, 0, self.shape[0], f"{op.name()}: index")
            starts = torch.arange(self.batch_size, device=target.device)[:, None] * self.shape[0]
            places = (index.flat() + starts).flatten()
            result = op(target.flatten(0, 1), 0, places, slices.flatten(0, 1), *args, **kwargs)
            result = result.reshape(target.shape)
        else:
            sizes = [self.batch_size] + [count if d == dim else 1 for d in range(1, target.dim())]
            places = index.front().reshape(sizes).long().expand_as(slices)
            result = scatter(target, dim, places, slices, *args, **kwargs)
        return result if self.rank else result.squeeze(1)

    return rule


def index_add(scatter_add: Callable[..., Tensor]) -> only_if:
    """Stock's rule is right, but given a batched index it loops, with no warning."""

    def scatter(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
        scaled = source if alpha == 1 else (source * alpha).to(source.dtype)
        return scatter_add(self, dim, index, scaled)

    return only_if(by_slices(scatter), any_of=("index",))


def isin(op: OpOverload, elements: Batched, tests: Any, *, invert: bool, **kwargs: Any) -> Any:
    if not isinstance(tests, Batched):
        return Batched(op(elements.value, tests, invert=invert, **kwargs), elements.bdim)
    if any(t.value.dtype == torch.bool or t.value.is_complex() for t in (elements, tests)):
        return NotImplemented
    dtype = result_type([elements, tests])
    if tests.bdim is None:  # assume_unique holds for an example, not for the batch
        found = op(elements.value.to(dtype), tests.value.to(dtype), invert=invert)
        return Batched(found, elements.bdim)
    wanted, known = elements.flat().to(dtype), tests.flat().to(dtype)
    if known.shape[1] <= _MAX_TESTS_TO_COMPARE:
        found = (wanted.unsqueeze(1) == known.unsqueeze(2)).any(1)
    else:
        known = known.sort().values
        # NaN sorts last, but would mislead the search.
        ordered = known.nan_to_num(math.inf, math.inf, -math.inf)[:, :-1].contiguous()
        found = known.gather(1, torch.searchsorted(ordered, wanted.contiguous())) == wanted
    return (~found if invert else found).reshape(elements.batch_size, *elements.shape)


def scalar_isin(element: float, tests: Tensor, *, assume_unique: bool, invert: bool) -> Tensor:
    return (tests != element).all() if invert else (tests == element).any()


def searchsorted(sequence: Tensor, value: float, **kwargs: Any) -> Any:
    if sequence.dim() != 1:
        return NotImplemented
    dtype = torch.result_type(sequence, value)
    values = torch.full((1,), value, dtype=dtype, device=sequence.device)
    return torch.searchsorted(sequence.contiguous(), values, **kwargs).squeeze(0)


def nonzero_static(op: OpOverload, self: Batched, *, size: int, fill_value: int) -> Any:
    if size < 0:
        return NotImplemented
    seen = (self.flat() != 0).cumsum(1)
    if not self.rank or not seen.shape[1]:
        return seen.new_full((self.batch_size, size, self.rank), fill_value)
    wanted = torch.arange(1, size + 1, device=seen.device).repeat(self.batch_size, 1)
    places = torch.searchsorted(seen.contiguous(), wanted + seen.new_zeros(()))
    strides = [math.prod(self.shape[d + 1 :]) for d in range(self.rank)]
    coordinates = [places // step % n for step, n in zip(strides, self.shape, strict=True)]
    return torch.stack(coordinates, 2).masked_fill((places == seen.shape[1])[..., None], fill_value)


def index_fill(scatter: OpOverload) -> Callable[..., Any]:
    """Stock loops over batched indices, or lets them reach another example. Nested, it fails."""

    def rule(op: OpOverload, self: Batched, dim: int, index: Batched, value: Any) -> Any:
        if index.rank > 1 or index.value.dtype != torch.long:
            return NotImplemented
        check_writable(op, [self])
        dim, target = shifted(dim, self.rank), self.front(1)
        if index.bdim is None:
            result = op(target, dim, index.value, value)
        else:
            size, places = target.shape[dim], index.flat()
            require_range(index, -size, size, "index_fill: index")
            places = places.add(places < 0, alpha=size)
            sizes = [*target.shape[:dim], -1, *target.shape[dim + 1 :]]
            places = places[(..., *(None,) * (target.dim() - 2))].movedim(1, dim).expand(sizes)
            result = scatter(target, dim, places, value)
        return result if self.rank else result.squeeze(1)

    return rule


def index_fill_by_tensor(in_place: bool) -> only_if:
    """Makes the rule for a tensor as the value, where either that or the index is batched."""

    def fn(self: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
        if value.dim():
            return NotImplemented
        dim = shifted(dim, self.dim()) - 1
        sizes = [size if d == dim else 1 for d, size in enumerate(self.shape)]
        if (in_place or _can_fill_a_copy(self, index, value)) and _can_scatter(self, index, value):
            size, places = self.shape[dim], index.flatten()
            require_range(places, -size, size, "index_fill: index")
            places = places.remainder(size).view([-1 if d == dim else 1 for d in range(self.dim())])
            places = places.expand(*self.shape[:dim], -1, *self.shape[dim + 1 :])
            target = self if in_place else self.clone()
            return target.scatter_(dim, places, value.expand_as(places))
        # Stock's gradient takes the unique indices, whose count varies. A mask needs no such count.
        mask = torch.zeros(sizes, dtype=torch.bool, device=self.device).index_fill(dim, index, 1)
        if in_place:
            return self.masked_fill_(mask, value)
        # masked_fill makes its result contiguous, and index_fill keeps the order of `self`.
        order = sorted(range(self.dim()), key=lambda d: -self.stride()[d])
        filled = self.permute(order).masked_fill(mask.permute(order), value)
        return filled.movedim(tuple(range(self.dim())), tuple(order))

    return only_if(intercept(fn), any_of=("index", "value"))


def _can_fill_a_copy(self: Tensor, index: Tensor, value: Tensor) -> bool:
    """Each example needs a copy of its own, and a tangent of `self` may be shared."""
    others = batch_levels(index) | batch_levels(value)
    return batch_levels(self) >= others and "Jvp" not in kinds()


def _can_scatter(self: Tensor, index: Tensor, value: Tensor) -> bool:
    """A scatter touches only what it fills, but gives a repeated index its gradient twice."""
    well_formed = index.dim() <= 1 and index.dtype == torch.long and value.dtype == self.dtype
    plain = self.dim() > 0 and 0 not in self.shape and value.device == self.device
    return well_formed and plain and not may_need_gradient(value)


RULES = {
    aten.take.default: take,
    aten.put_.default: put_,
    aten.index_add.default: index_add(Tensor.scatter_add),
    aten.index_add_.default: index_add(Tensor.scatter_add_),
    aten.index_copy_.default: by_slices(aten.scatter_.src),
    aten.index_fill.int_Scalar: index_fill(aten.scatter.value),
    aten.index_fill_.int_Scalar: index_fill(aten.scatter_.value),
    aten.index_fill.int_Tensor: index_fill_by_tensor(in_place=False),
    aten.index_fill_.int_Tensor: index_fill_by_tensor(in_place=True),
    aten.index_reduce.default: by_slices(aten.scatter_reduce.two),
    aten.index_reduce_.default: by_slices(aten.scatter_reduce_.two),
    aten.scatter_.reduce: along_dim,
    aten.scatter_.src: along_dim,
    aten.scatter_.value: along_dim,
    aten.scatter_.value_reduce: along_dim,
    aten.isin.Scalar_Tensor: decompose(scalar_isin),
    aten.isin.Tensor_Scalar: isin,
    aten.isin.Tensor_Tensor: isin,
    aten.searchsorted.Scalar: decompose(searchsorted),
    aten.nonzero_static.default: nonzero_static,
    **composites(aten.cummaxmin_backward.default),
}
