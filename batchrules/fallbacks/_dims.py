"""Where an example's dims lie in the batch, and how to merge the batch dim with the first."""

from torch import Tensor

from batchrules._core.plumbing import Batched


def shifted(dim: int, rank: int) -> int:
    """Where an example's dim lies once the batch dim is first. A scalar counts as one dim."""
    size = max(rank, 1)
    if not -size <= dim < size:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {dim})"
        )
    return dim % size + 1


def fold(arg: Batched) -> Tensor:
    """(batch, N, ...) as (batch * N, ...)."""
    return arg.front().flatten(0, 1)


def unfold(tensor: Tensor, like: Batched) -> Tensor:
    """The inverse of `fold(like)`."""
    return tensor.unflatten(0, (like.batch_size, like.shape[0]))
