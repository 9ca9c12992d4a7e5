"""Compares layouts by what they allow: the pairs of dims that `view` can merge."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

Merges = set[tuple[int, int, int]]  # a result's number, and an outer and an inner dim of it


def merges(results: Sequence[Tensor], batch_dims: int = 0) -> Merges:
    """Finds an example's pairs of dims that merge, neighbours or not, as in `x.t().view(-1)`."""
    found = set()
    for number, result in enumerate(results):
        if result.layout != torch.strided or not result.numel():
            continue
        sizes, strides = result.shape[batch_dims:], result.stride()[batch_dims:]
        dims = [dim for dim, size in enumerate(sizes) if size > 1]
        for outer, inner in itertools.permutations(dims, 2):
            # Expanded dims merge in any order, but a copy can keep only one.
            in_order = strides[inner] or (outer, inner) in itertools.pairwise(dims)
            if in_order and strides[outer] == sizes[inner] * strides[inner]:
                found.add((number, outer, inner))
    return found


def parted_by_batch(lost: Merges, results: Sequence[Tensor], batch_dims: int) -> Merges:
    """Finds the pairs that only the batch keeps apart: it lies between their two dims in memory."""

    def is_parted(result: Tensor, outer: int, inner: int) -> bool:
        sizes, strides = result.shape, result.stride()
        reach = sizes[batch_dims + inner] * strides[batch_dims + inner]
        for dim in sorted(range(batch_dims), key=strides.__getitem__):
            if strides[dim] == reach:
                reach *= sizes[dim]
        return strides[batch_dims + outer] == reach

    return {pair for pair in lost if is_parted(results[pair[0]], *pair[1:])}


def describe(lost: Merges) -> str:
    number, outer, inner = min(lost)
    return f"view can merge dims {outer} and {inner} of result {number} in the loop, not under vmap"
