"""What `embedding_bag`'s batch rules, derivatives and gradient factors share."""

import torch
import torch.nn.functional as F
from torch import Tensor

SUM, MEAN, MAX = range(3)


def bag_of_each(indices: Tensor, offsets: Tensor, saved: Tensor) -> Tensor:
    """The bag of each index. The forward pass does not always save it."""
    if saved.shape == indices.shape:
        return saved
    marks = offsets.new_zeros(indices.shape[0] + 1)
    return marks.scatter_add(0, offsets.long(), torch.ones_like(offsets)).cumsum(0)[:-1] - 1


def per_index(per_bag: Tensor, bag_of: Tensor, used: Tensor) -> Tensor:
    """Each index's row of (bags, D), and zeros where it is not used."""
    return F.embedding(bag_of.where(used, per_bag.shape[0]), F.pad(per_bag, (0, 0, 0, 1)))


def bag_terms(
    grad: Tensor,
    indices: Tensor,
    bag_of: Tensor,
    sizes: Tensor,
    mode: int,
    weights: Tensor | None,
    padding: int,
) -> tuple[Tensor, Tensor]:
    """For a sum or a mean: what each index adds to its row's gradient, and whether it counts."""
    bags = grad.shape[0]
    if mode == MEAN:
        grad = grad / sizes[:bags, None].clamp(min=1)
    used = (bag_of >= 0) & (bag_of < bags) & (indices != padding)
    terms = per_index(grad, bag_of, used)
    return terms if weights is None else terms * weights.where(used, 0).unsqueeze(1), used
