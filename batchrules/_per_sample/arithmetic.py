"""Norms and clipped sums of gradients that have been formed, with the examples in dim 0."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

Limit = float | list[float]  # on the norm over all parameters, or on that of each

# vector_norm adds in sequence, so its float32 error grows with the length of a row.
_BLOCK = 1024
# So does that of a matrix product, which reaches 1% for rows of ten million equal numbers.
_PRODUCT_BLOCK = 4096


def norm_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """The widest of their real dtypes, and float32 at least."""
    return _widest(frozenset(t.dtype for t in tensors))


@functools.cache
def _widest(dtypes: frozenset[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes, torch.float).to_real()


def in_blocks(count: int, step: int) -> list[slice]:
    """Slices that cover `count` rows, each of `step` rows or at least one."""
    step = max(step, 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def squared_norms(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns float64, but takes the squares in `dtype`, whose range they may leave."""
    rows = _rows(grad, dtype)
    if rows.shape[1] < 2 * _BLOCK:
        return torch.linalg.vector_norm(rows, dim=1).double().square_()
    parts = _norms_of_blocks(rows)
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).double().square_().sum(1)


def row_products(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second.mT`, with an error that does not grow with the length of the rows."""
    if first.shape[-1] <= 2 * _PRODUCT_BLOCK:
        return first @ second.mT
    whole = first.shape[-1] // _PRODUCT_BLOCK * _PRODUCT_BLOCK
    if first.dim() == 2 and len(first) * len(second) <= _PRODUCT_BLOCK:  # all blocks at once
        x, y = (t[:, :whole].unflatten(1, (-1, _PRODUCT_BLOCK)) for t in (first, second))
        total = (x.transpose(0, 1) @ y.permute(1, 2, 0)).sum(0, dtype=torch.double)
        return (total + first[:, whole:] @ second[:, whole:].T).to(first.dtype)
    blocks = zip(first.split(_PRODUCT_BLOCK, -1), second.split(_PRODUCT_BLOCK, -1), strict=True)
    return functools.reduce(torch.add, ((x @ y.mT).double() for x, y in blocks)).to(first.dtype)


def added_to(total: Tensor | None, grad: Tensor, scales: Tensor) -> Tensor:
    """`total` plus each example's gradient times its scale. It may be edited in place."""
    rows = _rows(grad, scales.dtype)
    scales = scales.to(rows.device, rows.dtype)
    if grad.dim() == 2:
        return scales @ rows if total is None else total.addmv_(rows.T, scales)
    order = memory_order(grad)
    dims = [dim - 1 for dim in order]
    if total is not None and (in_order := total.permute(dims)).is_contiguous():
        in_order.view(-1).addmv_(rows.T, scales)
        return total
    part = (scales @ rows).view([grad.shape[dim] for dim in order])
    part = part.movedim(list(range(len(dims))), dims)
    return part if total is None else total.add_(part)


def clip_and_sum(grads: list[Tensor], limit: Limit | None) -> tuple[list[Tensor], Tensor]:
    """The sums, if there is a limit, and the norms. A gradient that is not finite adds nothing.

    It works in units of each example's largest entry, where nothing overflows or underflows.
    """
    dtype = norm_dtype(grads)
    peak = _peak(grads, dtype)
    finite = peak.isfinite()
    sums, norms = _clip_together(grads, None if isinstance(limit, list) else limit, finite, peak)
    if isinstance(limit, list):
        for grad, bound in zip(grads, limit, strict=True):
            sums += _clip_together([grad], bound, finite, _peak([grad], dtype))[0]
    return sums, torch.where(finite, norms.clamp(max=torch.finfo(dtype).max), peak)


def _peak(grads: list[Tensor], dtype: torch.dtype) -> Tensor:
    peaks = [_rows(grad.detach(), dtype).abs().amax(1) for grad in grads if grad.numel()]
    return torch.stack(peaks).amax(0) if peaks else grads[0].new_zeros(len(grads[0]), dtype=dtype)


def _clip_together(
    grads: list[Tensor], limit: float | None, finite: Tensor, peak: Tensor
) -> tuple[list[Tensor], Tensor]:
    unit = torch.where(finite & (peak > 0), peak, 1)

    def rescaled(grad: Tensor) -> Tensor:
        return torch.where(_column(finite, grad), grad, 0) / _column(unit, grad)

    lengths = _norms(_rows(rescaled(grad), peak.dtype) for grad in grads)
    norms = lengths * unit
    if limit is None:
        return [], norms
    too_long = norms > limit
    weights = torch.where(too_long, limit / torch.where(too_long, lengths, 1), unit)
    return [(rescaled(grad) * _column(weights, grad)).sum(0) for grad in grads], norms


def _norms_of_blocks(rows: Tensor) -> list[Tensor]:
    norm, whole = torch.linalg.vector_norm, rows.shape[1] // _BLOCK * _BLOCK
    if not whole:
        return [norm(rows, dim=1, keepdim=True)]
    parts = [norm(rows[:, :whole].unflatten(1, (-1, _BLOCK)), dim=2)]
    return parts if whole == rows.shape[1] else [*parts, norm(rows[:, whole:], dim=1, keepdim=True)]


def _norms(matrices: Iterable[Tensor]) -> Tensor:
    """The norm of each row of the matrices set side by side."""
    parts = torch.cat([part for rows in matrices for part in _norms_of_blocks(rows)], dim=1)
    return torch.linalg.vector_norm(parts, dim=1) if parts.shape[1] <= _BLOCK else _norms([parts])


def _rows(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """One row for each example, in memory order: a linear layer's gradient comes transposed."""
    if grad.dim() != 2:
        grad = grad.permute(0, *memory_order(grad)).reshape(len(grad), math.prod(grad.shape[1:]))
    return grad if grad.dtype == dtype else grad.to(torch.promote_types(grad.dtype, dtype))


def memory_order(grad: Tensor) -> list[int]:
    """The dims after the first, from the outermost."""
    return sorted(range(1, grad.dim()), key=grad.stride, reverse=True)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))
