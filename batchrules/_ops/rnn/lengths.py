"""Reads and checks the lengths and batch sizes of packed sequences."""

import itertools

import torch
from torch import Tensor

from batchrules._control_flow.agreement import agreed_value
from batchrules._core import transforms


def shared_integers(tensor: Tensor, name: str) -> list[int]:
    """The values of a vector of sizes, which under vmap must be the same in every example."""
    if tensor.dim() != 1 or not tensor.is_cpu or tensor.dtype != torch.int64 or not len(tensor):
        raise RuntimeError(
            f"'{name}' must be a non-empty 1D CPU int64 tensor, but is {tensor.dtype} "
            f"on {tensor.device} with shape {tuple(tensor.shape)}"
        )
    values: Tensor | None
    values, levels = transforms.unwrap(tensor)
    if levels:
        values = agreed_value(tensor, f"a packed sequence's '{name}'")
    if values is None:
        raise RuntimeError(f"'{name}' is mapped over no examples, so it gives no packed shape")
    with transforms.outside_transforms():
        return values.tolist()


def runs_of(batch_sizes: list[int]) -> list[tuple[int, int]]:
    """The number of steps and the batch size of each stretch in which no sequence ends."""
    if batch_sizes != sorted(batch_sizes, reverse=True) or batch_sizes[-1] < 1:
        raise RuntimeError(f"'batch_sizes' must be positive and never grow, but is {batch_sizes}")
    return [(len(list(run)), batch) for batch, run in itertools.groupby(batch_sizes)]
