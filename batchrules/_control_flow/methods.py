"""Replaces `Tensor.tolist` and `Tensor.numpy`, which call no op that a rule could take."""

from typing import Any

from torch import Tensor

from batchrules._control_flow.agreement import agreed_value, attempt_at
from batchrules._core import registry
from batchrules._core.patches import BatchedMethod
from batchrules._core.transforms import batch_levels, outside_transforms


def _tolist(tensor: Tensor) -> Any:
    if not batch_levels(tensor):
        return Tensor.tolist(tensor)
    value = agreed_value(tensor, "the result of .tolist()")
    with outside_transforms():
        if value is None:  # The batch is empty.
            return Tensor.new_zeros(Tensor(), tensor.shape, dtype=tensor.dtype).tolist()
        return value.tolist()


def _numpy(tensor: Tensor, **options: Any) -> Any:
    """Refuses the attempt before stock raises, so that no `except` can hide the error."""
    for attempt in filter(None, map(attempt_at, batch_levels(tensor))):
        attempt.refuse(".numpy() cannot be batched")
    return Tensor.numpy(tensor, **options)


registry.followers.append(BatchedMethod("tolist", _tolist).switch)
registry.followers.append(BatchedMethod("numpy", _numpy).switch)
