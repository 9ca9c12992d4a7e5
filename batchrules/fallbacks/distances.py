"""Forward mode and second derivatives of `cdist` and `pdist`, which torch lacks."""

import torch
from torch import Tensor

from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._derivatives import BEYOND_GRADIENT, formulas


def _lengths(differences: Tensor, p: float) -> Tensor:
    """Between equal points every derivative is 0, as torch's gradient is."""
    if differences.shape[-1] == 0:
        return differences.sum(-1)
    apart = (differences != 0).any(-1)
    return torch.linalg.vector_norm(differences.where(apart[..., None], 1), p, -1).where(apart, 0)


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


def euclidean_dist(x1: Tensor, x2: Tensor) -> Tensor:
    """By a matrix product, as the op is, which takes no memory for each pair's differences."""
    norms = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
    squares = norms - 2 * x1 @ x2.mT
    apart = squares > 4 * torch.finfo(squares.dtype).eps * norms  # any less is rounding error
    return squares.where(apart, 1).sqrt().where(apart, 0)


def pdist(self: Tensor, p: float) -> Tensor:
    i, j = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return _lengths(self[i] - self[j], p)


DERIVATIVES = formulas(
    (aten._cdist_forward.default, cdist, BEYOND_GRADIENT),
    (aten._euclidean_dist.default, euclidean_dist, BEYOND_GRADIENT),
    (aten._pdist_forward.default, pdist, BEYOND_GRADIENT),
)
