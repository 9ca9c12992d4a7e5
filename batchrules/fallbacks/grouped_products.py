"""`grouped_mm`, the product behind mixtures of experts, as one call for the whole batch.

`offs` holds the end of each of G groups along one dim of the 2d operands:

    a          b          result     the groups divide
    (M, K)     (G, K, N)  (M, N)     M
    (G, M, K)  (K, N)     (M, N)     N
    (M, K)     (K, N)     (G, M, N)  K
    (G, M, K)  (G, K, N)  (G, M, N)  nothing: there is no `offs`

Whatever lies past the last offset is the tail. The op neither reads nor writes it, so it may hold
NaN, and must never become part of the next example's first group.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched
from batchrules._core.tables import aten
from batchrules._core.transforms import is_readable
from batchrules.fallbacks._bounds import require

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # takes a, b and offs

_ALIGNMENT = 16  # the rows of an operand must be a multiple of this many bytes apart
_CUDA_GROUP_LIMIT = 1024  # torch's CUDA kernel takes fewer groups than this


def grouped_mm(
    op: OpOverload,
    a: Batched,
    b: Batched,
    offs: Batched | None,
    bias: Batched | None,
    out_dtype: torch.dtype | None,
) -> Any:
    shape = _result_shape(a, b, offs)
    if shape is None or bias is not None:
        return NotImplemented
    if a.batch_size * math.prod(shape) == 0:
        # This covers an empty batch too, as the dummy example of the empty-batch stage would lack
        # the aligned strides that the op needs. The sums keep the result in the autograd graph.
        return a.value.new_zeros(a.batch_size, *shape) + (a.value.sum() + b.value.sum())
    flipped = a.rank > b.rank  # the transpose of that product has groups that divide M
    if flipped:
        a, b = _transposed(b), _transposed(a)
    result = _route(functools.partial(_multiply, op, out_dtype), a, b, offs, math.prod(shape))
    if result is NotImplemented:
        return result
    return (result.mT if flipped else result).contiguous()


def _result_shape(a: Batched, b: Batched, offs: Batched | None) -> tuple[int, ...] | None:
    """Returns the shape of one example's result, or None if the arguments do not fit together."""
    if a.rank not in (2, 3) or b.rank not in (2, 3) or a.shape[-1] != b.shape[-2]:
        return None
    if (offs is None) != (a.rank == b.rank == 3):
        return None
    if offs is not None and (offs.rank != 1 or offs.value.dtype != torch.int32):
        return None
    groups = (offs or a).shape[0]
    if any(x.rank == 3 and x.shape[0] != groups for x in (a, b)):
        return None
    matrix = a.shape[-2], b.shape[-1]
    return (groups, *matrix) if a.rank == b.rank else matrix


def _route(multiply: Product, a: Batched, b: Batched, offs: Batched | None, size: int) -> Any:
    """Chooses where the batch goes. `size` counts the elements of one example's result."""
    if offs is None or offs.bdim is None:
        ends = None if offs is None else offs.value
        if b.bdim is None and a.rank == b.rank and _is_costly_to_repeat(b, a, size):
            return _stack_rows(multiply, a, b.value, ends)
        if a.bdim is None and _is_costly_to_repeat(a, b, size):
            return _stack_columns(multiply, a.value, b, ends)

    groups = (offs or a).shape[0]
    shared_weights = a.rank != b.rank and b.bdim is None
    if not shared_weights and not a.value.is_cpu and a.batch_size * groups >= _CUDA_GROUP_LIMIT:
        return NotImplemented
    if offs is None:
        return multiply(_matrices(a), _matrices(b), None).unflatten(0, (a.batch_size, groups))

    length = a.shape[0] if b.rank == 3 else a.shape[1]
    if groups == 0 or a.batch_size * length > torch.iinfo(torch.int32).max or not _ascends(offs):
        return NotImplemented
    order, ends = _join_groups(offs, length, shared_weights)
    if a.rank == b.rank:
        result = multiply(_rows(_transposed(a), order).mT, _rows(b, order), ends)
        return result.unflatten(0, (a.batch_size, groups))

    result = multiply(_rows(a, order), b.value if shared_weights else _matrices(b), ends)
    if order is not None:
        places = torch.arange(order.shape[0], device=order.device)
        result = result.index_select(0, order.scatter(0, order, places))
    return result.unflatten(0, (a.batch_size, length))


def _is_costly_to_repeat(shared: Batched, other: Batched, result_size: int) -> bool:
    """Whether a copy of `shared` for each example costs more than stacking the `other` operand.

    Stacking copies both `other` and the result.
    """
    return math.prod(shared.shape) > math.prod(other.shape) + result_size


def _stack_rows(multiply: Product, a: Batched, b: Tensor, offs: Tensor | None) -> Tensor:
    """Merges the batch into M, which the groups must not divide."""
    result = multiply(a.front().movedim(0, -3).flatten(-3, -2), b, offs)
    return result.unflatten(-2, (a.batch_size, a.shape[-2])).movedim(-3, 0)


def _stack_columns(multiply: Product, a: Tensor, b: Batched, offs: Tensor | None) -> Tensor:
    """Merges the batch into N, which the groups must not divide."""
    result = multiply(a, b.front().movedim(0, -2).flatten(-2), offs)
    return result.unflatten(-1, (b.batch_size, b.shape[-1])).movedim(-2, 0)


def _ascends(offs: Batched) -> bool:
    """Whether no offset falls or is negative. If they cannot be read, such an offset is an error.

    The CPU kernel slices as Python does, and so accepts them. They are left to stock's loop.
    """
    ends = offs.aligned()
    ok = ends >= torch.constant_pad_nd(ends, (1, -1))
    if is_readable(ok):
        return bool(torch._is_all_true(ok))
    require(ok, ends, "grouped_mm: offs", "it must not be negative or decrease", RuntimeError)
    return True


def _join_groups(offs: Batched, length: int, shared_weights: bool) -> tuple[Tensor | None, Tensor]:
    """Makes one list of groups from those of all examples, which have `length` rows each.

    With `shared_weights`, group g of every example joins one group, as they use the same matrix.
    Otherwise each example's groups follow those of the one before. All tails come last.

    Returns:
        The order in which to take the batch's rows, or None to keep theirs, and the new offsets.
    """
    ends = offs.front().clamp(max=length)
    if shared_weights:
        joined = ends.sum(0, dtype=torch.int32)
        # A row's group is the number of groups that end at or before it.
        endings = ends.new_zeros(offs.batch_size, length + 1)
        keys = endings.scatter_add(1, ends.long(), torch.ones_like(ends))[:, :length].cumsum(1)
    else:
        used = ends[:, -1:]
        joined = (ends + (used.cumsum(0, dtype=torch.int32) - used)).flatten()
        if is_readable(used) and torch._is_all_true(used == length):
            return None, joined
        keys = torch.arange(length, device=ends.device) >= used
    return keys.flatten().argsort(stable=True), joined


def _rows(x: Batched, order: Tensor | None) -> Tensor:
    """Joins the rows of all examples' 2d operands into one matrix."""
    if order is None:
        return x.front().flatten(0, 1)
    if x.bdim is None:
        return x.value.index_select(0, order % x.shape[0])
    return x.front().flatten(0, 1).index_select(0, order)


def _matrices(x: Batched) -> Tensor:
    """Joins the matrices of all examples' 3d operands into one stack."""
    value = x.front()
    # If flattening has to copy, it is far quicker when it need not transpose too.
    return value.mT.flatten(0, 1).mT if value.stride(-2) == 1 else value.flatten(0, 1)


def _transposed(x: Batched) -> Batched:
    if x.bdim is None:
        return Batched(x.value.mT, None, x.batch_size)
    return Batched(x.front().mT, 0, x.batch_size)


def _multiply(
    op: OpOverload, out_dtype: torch.dtype | None, a: Tensor, b: Tensor, offs: Tensor | None
) -> Tensor:
    """Calls the op, whatever the strides of its operands and of its result's gradient are."""
    a, b = (x if _is_aligned(x) else _padded(x, copy=True) for x in (a, b))
    return _padded(op(a, b, offs, None, out_dtype), copy=False)


def _is_aligned(x: Tensor) -> bool:
    """Whether the op accepts `x`: dense rows, or columns, that are a multiple of 16 bytes apart."""
    step = _alignment_in_elements(x)
    if not x.is_cpu and (x.storage_offset() % step or (x.dim() == 3 and x.stride(0) % step)):
        return False
    for inner, outer in ((-2, -1), (-1, -2)):  # the op takes the first that fits
        if x.stride(inner) == 1 and x.stride(outer) >= max(x.shape[inner], 1):
            return x.stride(outer) % step == 0
    return False


def _padded(x: Tensor, copy: bool) -> Tensor:
    """Returns `x` as a slice of a tensor with aligned rows. Without `copy`, its own may serve.

    The gradient that reaches `x` is aligned too, as the op's backward needs: that of a slice is
    a new contiguous tensor, and that of `slice_scatter` is a view of it. `pad` would copy the
    gradient into unaligned rows, and autocast would interfere with `cat`.
    """
    width, step = x.shape[-1], _alignment_in_elements(x)
    if extra := (-width % step if width else step):
        x = x.new_zeros(*x.shape[:-1], width + extra).slice_scatter(x, -1, 0, width)
    elif copy:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.narrow(-1, 0, width)


def _alignment_in_elements(x: Tensor) -> int:
    return _ALIGNMENT // x.element_size()


RULES = {
    aten._grouped_mm.default: grouped_mm,
}
