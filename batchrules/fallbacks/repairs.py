"""Ops whose stock rule is wrong for some inputs, or hides a loop. The rest is left to stock."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, decompose, intercept
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._bounds import require_range
from batchrules.fallbacks._generic import (
    check_writable,
    pointwise,
    result_type,
    shifted,
    under_vmap,
)


def index_fill(scatter: OpOverload) -> Callable[..., Any]:
    """Stock loops over batched indices or lets them reach another example, and does not nest."""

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


def index_fill_by_mask(masked_fill: Callable[..., Tensor]) -> intercept:
    """For a tensor value. Stock's gradient takes the unique indices, whose count varies."""

    def fn(self: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
        if value.dim():
            return NotImplemented
        dim = shifted(dim, self.dim()) - 1
        sizes = [size if d == dim else 1 for d, size in enumerate(self.shape)]
        mask = torch.zeros(sizes, dtype=torch.bool, device=self.device)
        return masked_fill(self, mask.index_fill(dim, index, True), value)

    return under_vmap(fn)


def block_diag(op: OpOverload, tensors: list[Batched]) -> Any:
    if any(tensor.rank > 2 for tensor in tensors):
        return NotImplemented
    dtype = result_type(tensors)
    blocks = [tensor.front(2).to(dtype) for tensor in tensors]
    rows, before, after = [], 0, sum(block.shape[2] for block in blocks)
    for block in blocks:
        after -= block.shape[2]
        rows.append(torch.constant_pad_nd(block, (before, after)))
        before += block.shape[2]
    return torch.cat(rows, 1)


def euclidean_dist(op: OpOverload, x1: Batched, x2: Batched) -> Tensor:
    """Stock does not align examples of unlike rank, which an inner vmap makes."""
    rank = max(x1.rank, x2.rank)
    return op(x1.aligned(rank), x2.aligned(rank))


def lu_unpack(
    op: OpOverload, lu: Batched, pivots: Batched, unpack_data: bool, unpack_pivots: bool
) -> Any:
    """A result that was not asked for is empty, and stock takes its one dim for the batch."""
    if (unpack_data and unpack_pivots) or lu.rank < 2:
        return NotImplemented
    order = pivots.front() if unpack_pivots else lu.value.new_empty(0, dtype=torch.int)
    results = op(lu.front(), order, unpack_data, unpack_pivots)
    wanted = unpack_pivots, unpack_data, unpack_data
    return [Batched(r, 0 if asked else None) for r, asked in zip(results, wanted, strict=True)]


def lu_solve(op: OpOverload, lu: Batched, pivots: Batched, b: Batched, **kwargs: Any) -> Any:
    """The CPU kernel steps between matrices by the stride of the last leading dim, even if that
    has size 1 and so any stride. A copy has the stride that it expects.
    """
    if min(lu.rank, b.rank) < 2 or pivots.rank != lu.rank - 1:
        return NotImplemented
    rank = max(lu.rank, b.rank)
    place = Batched.aligned if lu.bdim is None and pivots.bdim is None else Batched.front
    columns, order = (
        each.clone(memory_format=torch.contiguous_format)
        for each in (place(lu, rank).mT, place(pivots, rank - 1))
    )
    return op(columns.mT, order, b.aligned(rank), **kwargs)


def pinv(op: OpOverload, self: Batched, *, hermitian: bool, **tolerances: Batched | None) -> Any:
    """Stock does not align batched tolerances with the matrices."""
    given = {name: tolerance for name, tolerance in tolerances.items() if tolerance is not None}
    if all(t.bdim is None for t in given.values()) or self.rank < 2:
        return NotImplemented
    rank = max(self.rank - 2, *(tolerance.rank for tolerance in given.values()))
    aligned = {name: tolerance.aligned(rank) for name, tolerance in given.items()}
    return op(self.front(rank + 2), hermitian=hermitian, **aligned)


def linspace(start: Any, end: Any, steps: int, *, dtype: Any, device: Any, **_: Any) -> Any:
    """Stock takes its steps in float32, whatever the dtype."""
    ends = [each for each in (start, end) if isinstance(each, Tensor)]
    if dtype not in (torch.float64, torch.complex128) or steps < 2 or any(t.dim() for t in ends):
        return NotImplemented
    if any(each.is_complex() for each in ends) and not dtype.is_complex:
        return NotImplemented
    weights = torch.linspace(0, 1, steps, dtype=dtype, device=device)
    start, end = (torch.as_tensor(each, dtype=dtype, device=device) for each in (start, end))
    return torch.lerp(start, end, weights)


def logspace(start: Any, end: Any, steps: int, base: float, **options: Any) -> Any:
    exponents = linspace(start, end, steps, **options)
    return exponents if exponents is NotImplemented else torch.pow(base, exponents)


def as_strided_(*_: Any) -> Tensor:
    """Stock's loop changes a view of each example, and so returns `self` as it was."""
    raise RuntimeError("vmap cannot change the strides of a batch in place. Use as_strided.")


_TENSOR_ENDS = "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"

RULES = {
    aten.index_fill.int_Scalar: index_fill(aten.scatter.value),
    aten.index_fill_.int_Scalar: index_fill(aten.scatter_.value),
    aten.index_fill.int_Tensor: index_fill_by_mask(Tensor.masked_fill),
    aten.index_fill_.int_Tensor: index_fill_by_mask(Tensor.masked_fill_),
    aten.block_diag.default: block_diag,
    aten._euclidean_dist.default: euclidean_dist,
    aten.lu_unpack.default: lu_unpack,
    aten.linalg_lu_solve.default: lu_solve,
    aten.linalg_pinv.atol_rtol_tensor: pinv,
    aten._prelu_kernel_backward.default: pointwise,  # stock's does not nest
    **{getattr(aten.linspace, ends): decompose(linspace) for ends in _TENSOR_ENDS},
    **{getattr(aten.logspace, ends): decompose(logspace) for ends in _TENSOR_ENDS},
    aten.as_strided_.default: decompose(as_strided_),
}
