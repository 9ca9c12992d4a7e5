"""Draws what a tensor holds besides ordinary numbers, and how it lies in memory."""

import math
import random

import torch
from torch import Tensor


def with_special_value(x: Tensor, rng: random.Random, finite: bool) -> tuple[Tensor, float]:
    value = rng.choice([0.0, 1.0] if finite else [math.nan, math.nan, math.inf, -math.inf, 0.0])
    places = rng.choices(range(x.numel()), k=rng.choice([1, 1, 2, x.numel()]))
    return x.flatten().index_fill(0, torch.tensor(places), value).view(x.shape), value


def laid_out(x: Tensor, batch_dims: list[int], rng: random.Random) -> tuple[Tensor, str]:
    """`x` in other memory, and the name of that. Only "expanded" changes its values."""
    own = [dim for dim in range(x.dim()) if dim not in batch_dims]
    kind = rng.choice(["transposed", "channels-last", "sliced", "expanded", "interleaved"])
    if not x.numel() or not x.dim():
        kind = "as stacked"
    if kind == "transposed":
        return _in_order(x, batch_dims + rng.sample(own, len(own))), kind
    if kind == "channels-last" and len(own) > 2:
        return _in_order(x, [*batch_dims, own[0], *own[2:], own[1]]), kind
    if kind == "interleaved":
        return _in_order(x, rng.sample(range(x.dim()), x.dim())), kind
    if kind == "sliced":
        dim = rng.randrange(x.dim())
        return x.repeat_interleave(2, dim)[(*[slice(None)] * dim, slice(1, None, 2))], kind
    if kind == "expanded":
        return x.narrow(rng.randrange(x.dim()), 0, 1).contiguous().expand(x.shape), kind
    return x, "as stacked"


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    return x.permute(order).contiguous().movedim(list(range(x.dim())), order)
