"""Forward mode and second derivatives of `cdist` and `pdist`, which torch lacks."""

import torch
from torch import Tensor

from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._derivatives import (
    BEYOND_GRADIENT,
    constant,
    formula,
    formulas,
    holds_everywhere,
    is_only_reverse,
    unless,
)

_EUCLIDEAN = aten._euclidean_dist.default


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


def _are_all_apart(x1: Tensor, x2: Tensor) -> bool:
    """Then torch's gradient, which divides by the distances, can be differentiated in reverse."""
    if not (is_only_reverse() and x1.numel() and x2.numel()):
        return False
    norms = sum(x.detach().square().sum(-1).amax() for x in (x1, x2))
    least = constant(_EUCLIDEAN, x1, x2).amin().square()
    return holds_everywhere(lambda gap: gap > 0, least - 4 * torch.finfo(x1.dtype).eps * norms)


def pdist(self: Tensor, p: float) -> Tensor:
    i, j = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return _lengths(self[i] - self[j], p)


DERIVATIVES = formulas(
    (aten._cdist_forward.default, cdist, BEYOND_GRADIENT),
    (aten._pdist_forward.default, pdist, BEYOND_GRADIENT),
) | {_EUCLIDEAN: unless(_are_all_apart, formula(_EUCLIDEAN, euclidean_dist, BEYOND_GRADIENT))}
