"""The reducer of `per_sample_grad`, which keeps every gradient."""

from typing import Any

import torch
from torch import Tensor

from batchrules._control_flow.arguments import Arguments
from batchrules._per_sample.gradients import Gradients
from batchrules._per_sample.run import Run


def stacked(run: Run, examples: Arguments) -> tuple[list[Tensor], Any]:
    """Returns a `(B, *)` tensor for each parameter of shape `(*)`, and the aux."""

    def formed(grads: Gradients, index: int, param: Tensor) -> Tensor:
        if index in grads.present:
            return grads.present[index].formed()
        zeros = torch.zeros(param.shape, dtype=param.dtype, device=param.device)
        return zeros.expand(len(grads), *param.shape)

    reduce = lambda grads: [formed(grads, *each) for each in enumerate(run.params.leaves)]
    grads, _, aux = run.over(examples, reduce, wants_factors=False)
    return grads, aux
