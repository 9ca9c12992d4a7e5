"""Finds an example's dims in the batch, and merges the batch dim with the first of them."""

from torch import Tensor

from batchrules._core.plumbing import Batched


def shifted(dim: int, rank: int) -> int:
    """Finds an example's dim once the batch dim is first. A scalar counts as having one dim."""
    size = max(rank, 1)
    if not -size <= dim < size:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {dim})"
        )
    return dim % size + 1


def fold(arg: Batched) -> Tensor:
    """Reshapes (batch, N, ...) to (batch * N, ...)."""
    return arg.front().flatten(0, 1)


def unfold(tensor: Tensor, like: Batched) -> Tensor:
    """Reshapes (batch * N, ...) to (batch, N, ...), which undoes `fold(like)`."""
    return tensor.unflatten(0, (like.batch_size, like.shape[0]))
