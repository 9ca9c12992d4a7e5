"""The gradients of a group of examples, as a reducer gets them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batchrules._per_sample import arithmetic
from batchrules._per_sample.factors.factored import Factored


@dataclass(slots=True)
class Formed:
    """One parameter's gradients as a tensor. `Factored` has the same operations."""

    tensor: Tensor  # (examples, *the parameter's shape)
    dtype: torch.dtype  # in which it is measured and summed

    is_cheaper_formed = False  # as it has been formed already

    def __len__(self) -> int:
        return len(self.tensor)

    def some(self, places: Tensor, dtype: torch.dtype | None = None) -> "Formed":
        """The gradients of these examples, whose arithmetic will be in `dtype`."""
        return Formed(self.tensor[places.to(self.tensor.device)], dtype or self.dtype)

    def formed(self, places: slice | None = None) -> Tensor:
        return self.tensor if places is None else self.tensor[places]

    def squares(self) -> tuple[Tensor, Tensor]:
        """Each example's squared norm in float64, and the size of the numbers whose sum that is."""
        squares = arithmetic.squared_norms(self.tensor, self.dtype)
        return squares, squares

    def added_to(self, total: Tensor | None, scales: Tensor) -> Tensor:
        """`total` plus each example's gradient times its scale. It may be edited in place."""
        return arithmetic.added_to(total, self.tensor, scales)

    def is_zero(self) -> Tensor:
        return ~self.tensor[..., None].flatten(1).any(1)


Grad = Formed | Factored


@dataclass(slots=True)
class Gradients:
    rows: Sequence[int]  # where the examples stand in the batch
    present: dict[int, Grad]  # by the parameter's position; one that is missing has zeros

    def __len__(self) -> int:
        return len(self.rows)

    def some(self, places: Tensor, dtype: torch.dtype | None = None) -> "Gradients":
        """The gradients of these of the examples, whose arithmetic will be in `dtype`."""
        rows = [self.rows[place] for place in places.tolist()]
        return Gradients(rows, {i: x.some(places, dtype) for i, x in self.present.items()})

    def formed_alone(self, place: int) -> "Gradients":
        """One example's gradient, with every parameter's formed."""
        one = slice(place, place + 1)
        formed: dict[int, Grad] = {
            i: Formed(x.formed(one), x.dtype) for i, x in self.present.items()
        }
        return Gradients(self.rows[one], formed)
