"""What the tests of attention share."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.func import grad

sdpa = F.scaled_dot_product_attention
rnd = partial(torch.randn, dtype=torch.float64)


def plain(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    """Attention from its definition, in ops that have every derivative."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (mask if mask.is_floating_point() else mask.to(q.dtype).log())
    odds = scores.exp().tril() if is_causal else scores.exp()
    total = odds.sum(-1, keepdim=True)
    return odds / (total + (total == 0)) @ v


def qkv(*lead, groups=None, dtype=torch.float64):
    shared = lead if groups is None else (*lead[:-1], groups)
    shapes = (*lead, 3, 4), (*shared, 5, 4), (*shared, 5, 4)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def gradients(attention, count=3):
    return grad(lambda *args: attention(*args).sin().sum(), tuple(range(count)))
