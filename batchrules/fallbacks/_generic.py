"""Generic batch rules. Each serves every op that treats its dims in the same way.

A rule that finds bad input may return NotImplemented: stock's loop then raises the op's own error.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched
from batchrules._core.schemas import argument_position
from batchrules._core.versions import is_in_place
from batchrules.fallbacks._dims import shifted
from batchrules.fallbacks._in_place import check_writable
from batchrules.fallbacks._promotion import result_type


def pointwise(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The rule for an op that broadcasts its tensors and works element by element, in place or not.

    The op runs once, on `(B, *)` tensors. Each of its results must have the broadcast shape.
    """
    tensors = _tensors(args, kwargs)
    check_writable(op, tensors)
    rank = max(tensor.rank for tensor in tensors)
    if tensors[0].rank < rank and is_in_place(op):
        raise RuntimeError(
            f"{op.name()}: output with shape {list(tensors[0].shape)} doesn't match the "
            f"broadcast shape, which has {rank} dims"
        )
    scalars = any(tensor.rank == 0 and tensor.bdim is not None for tensor in tensors)
    if not scalars or len({tensor.value.dtype for tensor in tensors}) == 1:
        return _call(op, args, kwargs, lambda t: t.value if t.bdim is None else t.aligned(rank))

    # A scalar counts for less in type promotion, but a batch of scalars has a dim and would count
    # in full. So cast the arguments that would widen the result.
    dtype = result_type(tensors)

    def demoted(tensor: Batched) -> Tensor:
        value = tensor.aligned(rank)
        return value if torch.promote_types(value.dtype, dtype) == dtype else value.to(dtype)

    return _call(op, args, kwargs, demoted)


def leading_dims(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Batches an op that takes any leading dims, if all its tensors have the same ones."""
    check_writable(op, _tensors(args, kwargs))
    return _call(op, args, kwargs, Batched.front)


def matrices(op: OpOverload, first: Batched, *args: Any, **kwargs: Any) -> Any:
    """Batches an op on matrices. It declines vectors, as their batch would pass for a matrix."""
    return leading_dims(op, first, *args, **kwargs) if first.rank >= 2 else NotImplemented


def fold_into_dim0(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The rule for an op whose tensors and results all start with a dim of N independent items.

    The op runs once, with each `(B, N, *)` tensor as `(B * N, *)`.
    """
    first = _tensors(args, kwargs)[0]
    result = _call(op, args, kwargs, lambda tensor: tensor.front().flatten(0, 1))

    def unfold(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (first.batch_size, first.shape[0]))

    return unfold(result) if isinstance(result, Tensor) else tuple(map(unfold, result))


def along_dim(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Batches an op that works along its argument `dim`, and keeps the rank of its first tensor."""
    tensors = _tensors(args, kwargs)
    check_writable(op, tensors)
    rank, at = tensors[0].rank, argument_position(op, "dim")
    args = (*args[:at], shifted(args[at], rank), *args[at + 1 :])
    result = _call(op, args, kwargs, lambda tensor: tensor.front(1))
    return result if rank else result.squeeze(1)


def reduction(op: OpOverload, self: Batched, *args: Any, **kwargs: Any) -> Tensor:
    """Batches an op that reduces the dims in its list `dim`, or all dims if that is empty."""
    at = argument_position(op, "dim") - 1
    dims = [shifted(dim, self.rank) for dim in args[at] or range(max(self.rank, 1))]
    result = op(self.front(1), *args[:at], dims, *args[at + 1 :], **kwargs)
    return result if self.rank else result.reshape(self.batch_size)


def _tensors(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Batched]:
    return [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Batched)]


def _call(
    op: OpOverload,
    args: Iterable[Any],
    kwargs: Mapping[str, Any],
    convert: Callable[[Batched], Tensor],
) -> Any:
    return op(
        *[convert(arg) if isinstance(arg, Batched) else arg for arg in args],
        **{name: convert(arg) if isinstance(arg, Batched) else arg for name, arg in kwargs.items()},
    )
