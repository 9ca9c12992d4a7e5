"""Norms and the clipped sum of one chunk of per-sample gradients."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

# vector_norm adds in sequence, so its float32 error grows with the length of a row.
_BLOCK = 1024


def norm_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """The widest of their real dtypes, and float32 at least."""
    return functools.reduce(torch.promote_types, (t.dtype for t in tensors), torch.float).to_real()


def clip_and_sum(
    grads: list[Tensor], max_norm: float, may_branch: bool
) -> tuple[list[Tensor], Tensor]:
    """The sum of the examples' clipped gradients, in float32 at least, and their norms.

    Each of `grads` has the examples in dim 0. `may_branch` allows a look at their values.
    """
    dtype = norm_dtype(grads)
    if may_branch:
        norms = _norms(_rows(grad, dtype) for grad in grads)
        weights = (max_norm / norms).clamp(max=1)
        tiny = torch.finfo(dtype).tiny
        # Both hold unless a gradient is not finite, or its squares have left the dtype's range.
        if ((norms > tiny**0.25) & (weights > tiny)).all():
            return [_weighted_sum(grad, weights) for grad in grads], norms
    return _clip_and_sum_rescaled(grads, max_norm, dtype)


def _clip_and_sum_rescaled(
    grads: list[Tensor], max_norm: float, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """Works in units of each example's largest entry, where nothing overflows or underflows."""
    peaks = [_rows(grad.detach(), dtype).abs().amax(1) for grad in grads if grad.numel()]
    peak = torch.stack(peaks).amax(0)
    finite = peak.isfinite()
    unit = torch.where(finite & (peak > 0), peak, 1)

    def rescaled(grad: Tensor) -> Tensor:
        return torch.where(_column(finite, grad), grad, 0) / _column(unit, grad)

    lengths = _norms(_rows(rescaled(grad), dtype) for grad in grads)
    norms = lengths * unit
    too_long = norms > max_norm
    weights = torch.where(too_long, max_norm / torch.where(too_long, lengths, 1), unit)
    sums = [(rescaled(grad) * _column(weights, grad)).sum(0) for grad in grads]
    return sums, torch.where(finite, norms.clamp(max=torch.finfo(dtype).max), peak)


def _norms(matrices: Iterable[Tensor]) -> Tensor:
    """The norm of each row of the matrices set side by side."""
    norm = torch.linalg.vector_norm
    parts = []
    for rows in matrices:
        whole = rows.shape[1] // _BLOCK * _BLOCK
        if whole:
            parts.append(norm(rows[:, :whole].unflatten(1, (-1, _BLOCK)), dim=2))
        parts.append(norm(rows[:, whole:], dim=1, keepdim=True))
    partial = torch.cat(parts, dim=1)
    return norm(partial, dim=1) if partial.shape[1] <= _BLOCK else _norms([partial])


def _weighted_sum(grad: Tensor, weights: Tensor) -> Tensor:
    rows, order = _rows(grad, weights.dtype), _memory_order(grad)
    total = rows.new_empty(rows.shape[1])
    torch.mv(rows.T, weights.to(rows.dtype), out=total)  # autocast leaves out= calls alone
    total = total.view([grad.shape[dim] for dim in order])
    return total.movedim(list(range(len(order))), [dim - 1 for dim in order])


def _rows(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """One row for each example, in memory order: a linear layer's gradient comes transposed."""
    rows = grad.permute(0, *_memory_order(grad)).reshape(len(grad), math.prod(grad.shape[1:]))
    return rows.to(torch.promote_types(grad.dtype, dtype))


def _memory_order(grad: Tensor) -> list[int]:
    return sorted(range(1, grad.dim()), key=grad.stride, reverse=True)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))
