"""Rule shapes: each serves every op that treats its dims in one way."""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from batchrules._plumbing import Batched


def shifted(dim: int, rank: int) -> int:
    """Where an example's dim lies once the batch dim is first. A scalar counts as having one dim."""
    size = max(rank, 1)
    if not -size <= dim < size:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {dim})"
        )
    return dim % size + 1


def pointwise(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For an op that broadcasts its tensors and works element by element."""
    rank = max(arg.rank for arg in args if isinstance(arg, Batched))
    return op(*(arg.aligned(rank) if isinstance(arg, Batched) else arg for arg in args), **kwargs)


def fold_into_dim0(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For an op whose tensors and results all start with a dim of independent items."""
    first = next(arg for arg in args if isinstance(arg, Batched))
    folded = (arg.front().flatten(0, 1) if isinstance(arg, Batched) else arg for arg in args)
    result = op(*folded, **kwargs)

    def unfold(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (first.batch_size, first.shape[0]))

    return unfold(result) if isinstance(result, Tensor) else tuple(map(unfold, result))
