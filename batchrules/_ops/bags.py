"""The parts of `embedding_bag` that its batch rules, derivatives and gradient factors share."""

import torch
import torch.nn.functional as F
from torch import Tensor

SUM, MEAN, MAX = range(3)


def bag_of_each(indices: Tensor, offsets: Tensor, saved: Tensor) -> Tensor:
    """Finds the bag of each index, along the last dim. The forward pass does not always save it."""
    if saved.shape == indices.shape:
        return saved
    marks = offsets.new_zeros(*indices.shape[:-1], indices.shape[-1] + 1)
    return marks.scatter_add(-1, offsets.long(), torch.ones_like(offsets)).cumsum(-1)[..., :-1] - 1


def bag_terms(
    grad: Tensor,
    indices: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    mode: int,
    weights: Tensor | None,
    padding: int,
) -> tuple[Tensor, Tensor]:
    """Returns what each index of a sum or a mean adds to its row's gradient, and if it counts."""
    bags = grad.shape[0]
    if mode == MEAN:
        grad = grad / sizes[:bags, None].clamp(min=1)
    used = (bag_of >= 0) & (bag_of < bags) & (indices != padding)
    terms = F.embedding(bag_of.where(used, bags), F.pad(grad, (0, 0, 0, 1)))
    return terms if weights is None else terms * weights.where(used, 0).unsqueeze(1), used
