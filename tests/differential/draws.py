"""One draw: a call, its tensors, a composition of transforms, and what a loop of stock gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from differential.compositions import Derivative, Layer, Way, compose
from torch import Tensor

from batchrules.testing import _views
from batchrules.testing._example import Example
from batchrules.testing._layouts import Level


@dataclass
class Draw:
    name: str  # in OpInfo or more_ops.py
    call: str
    options: frozenset[str]
    example: Example
    layers: list[Layer]
    tensors: list[Tensor]
    notes: list[str]
    expected: Sequence[Tensor] | None = None  # None if stock lacks the derivative
    views: _views.Merges = field(default_factory=set)

    @property
    def derivatives(self) -> list[Derivative]:
        return [layer for layer in self.layers if isinstance(layer, Derivative)]

    @property
    def levels(self) -> list[Level]:
        return [layer for layer in self.layers if isinstance(layer, Level)]

    @property
    def beyond_gradient(self) -> bool:
        return len(self.derivatives) > 1 or any(each.is_forward for each in self.derivatives)

    def __str__(self) -> str:
        words = [
            f"vmap[{x.size}, in_dims={x.in_dims}]" if isinstance(x, Level) else str(x)
            for x in self.layers
        ]
        return "; ".join([f"{' of '.join(words)} of {self.call}", *self.notes])

    def run(self, way: Way, step: float = 0.0) -> Sequence[Tensor]:
        return compose(self.example, self.layers, way, step)(*self.tensors)
