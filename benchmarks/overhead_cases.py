"""Cases for rules.py in which a rule could cost more than the op: small calls, and sparse ones."""

from functools import partial

import torch
import torch.nn.functional as F
from layer_cases import Case, per_sample
from torch import nn
from torch.func import grad


def sparse(batch: int) -> dict[str, Case]:
    big, rows = torch.randn(batch, 512, 64), torch.randint(512, (batch, 1))
    row, value, places, ones = (
        torch.tensor([1]),
        torch.tensor(0.0),
        torch.tensor([1, 2]),
        torch.ones(2),
    )
    table = torch.randn(1000, 32)
    return {
        "index_fill_, one row": (lambda x: x.index_fill_(0, row, value), big),
        "index_fill_, own row": (lambda x, own: x.index_fill_(0, own, value), big, rows),
        "put_, strided": (lambda x: x.t().put_(places, ones), big),
        "take, strided": (lambda x: x.t().take(places), big),
        "embedding, by frequency": (
            partial(F.embedding, weight=table, scale_grad_by_freq=True),
            torch.randint(1000, (batch, 200)),
        ),
        "conv2d, one tall filter": per_sample(
            F.conv2d, (1, 1, 17, 1), torch.randn(min(batch, 8), 1, 1, 128, 128)
        ),
    }


def small(batch: int) -> dict[str, Case]:
    images, flag = torch.randn(min(batch, 4), 1, 8, 8, 8), torch.tensor(True)
    labels, table = torch.randint(8, (len(images), 8)), torch.randn(8, 4)
    matrices = images[:, 0, 0]
    attend = lambda x: F.scaled_dot_product_attention(x, x, x)
    return {
        "max_pool2d, small": (nn.MaxPool2d(2), images),
        "conv2d, small": per_sample(F.conv2d, (4, 8, 3, 3), images),
        "conv2d, small forward": (partial(F.conv2d, weight=torch.randn(4, 8, 3, 3)), images),
        "global pooling, small": (nn.AdaptiveAvgPool2d(1), images),
        "embedding, small": (partial(F.embedding, weight=table), labels),
        "cross_entropy, small": (grad(F.cross_entropy), matrices, labels),
        "attention, small": (attend, matrices),
        "bool of a shared tensor": (lambda x: [bool(flag) for _ in range(200)] and x, images),
    }


def cases(batch: int) -> dict[str, Case]:
    return sparse(batch) | small(batch)
