"""Cases for rules.py: the grouped products of a mixture of experts."""

import torch
import torch.nn.functional as F
from layer_cases import Case, per_sample
from torch import Tensor

EXPERTS, TOKENS, WIDTH = 8, 32, 64


def product(a: Tensor, b: Tensor, offs: Tensor | None = None) -> Tensor:
    return F.grouped_mm(a, b, offs=offs)


def cases(batch: int, scale: int) -> dict[str, Case]:
    x, y = torch.randn(2, batch, scale * TOKENS, WIDTH)
    weights = torch.randn(batch, EXPERTS, WIDTH, WIDTH)
    blocks = x.unflatten(1, (EXPERTS, -1))
    routes = torch.randint(EXPERTS, (batch, scale * TOKENS))
    offs = F.one_hot(routes, EXPERTS).sum(1).cumsum(1, dtype=torch.int32)
    shared = weights[0]
    forms = {
        "shared experts": (lambda x, offs: product(x, shared, offs), x, offs),
        "batched experts": (product, x, weights, offs),
        "per-sample": per_sample(product, shared.shape, x, offs),
        "3d x 2d": (lambda x, offs: product(shared, x.T, offs), x, offs),
        "2d x 2d": (lambda x, y, offs: product(x.T, y, offs), x, y, offs),
        "3d x 3d": (lambda blocks: product(blocks, shared), blocks),
    }
    return {f"grouped_mm, {name}": case for name, case in forms.items()}
