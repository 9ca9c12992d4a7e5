"""The reducer of `per_sample_grad`, which keeps every gradient."""

from typing import Any

from torch import Tensor

from batchrules._control_flow.arguments import Arguments
from batchrules._per_sample.gradients import Gradients
from batchrules._per_sample.run import Run


def stacked(run: Run, examples: Arguments) -> tuple[list[Tensor], Any]:
    """Returns a `(B, *)` tensor for each parameter of shape `(*)`, and the aux."""
    grads, _, aux = run.over(examples, _formed, wants_factors=False)
    return grads, aux


def _formed(grads: Gradients) -> list[Tensor]:
    return [grad.formed() for grad in grads.present.values()]
