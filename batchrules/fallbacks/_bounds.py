"""Checks on the values of index tensors, which work at any depth of transforms."""

import torch
from torch import Tensor

from batchrules._core.plumbing import Batched
from batchrules._core.transforms import (
    is_readable,
    is_traced,
    is_wrapped,
    outside_transforms,
    unwrap,
)


def require_range(values: Batched | Tensor, low: int, high: int, name: str) -> None:
    """Raises if a value is outside [low, high). `name` is such as "embedding: indices"."""
    tensor = values.value if isinstance(values, Batched) else values
    if is_readable(tensor) and not is_wrapped(tensor):
        least, most = tensor.aminmax() if tensor.numel() else (low, high - 1)
        if low <= int(least) and int(most) < high:
            return
    # A symbolic size would be frozen by putting it in the message.
    bounds = f"in [{low}, {high})" if isinstance(high, int) else "in range"
    require((tensor >= low) & (tensor < high), values, name, f"it must be {bounds}", IndexError)


def can_wait_for(tensor: Tensor) -> bool:
    """Whether the values can be read, if need be by waiting for their device."""
    return is_readable(tensor) or not (tensor.is_cpu or tensor.is_meta or is_traced())


def require(
    ok: Tensor,
    values: Batched | Tensor,
    name: str,
    demand: str,
    error: type[Exception],
    wait: bool = False,
) -> None:
    """Raises if `ok`, which is laid out as `values`, fails anywhere in any example.

    On a GPU it asserts on the device, which waits for nothing but ends the CUDA context if it
    fails. Pass `wait` where stock's kernel raises on the host.
    """
    all_ok = torch._is_all_true(ok)  # vmap reduces this op over the batch too
    if not (can_wait_for(ok) if wait else is_readable(ok)):
        torch._assert_async(all_ok, f"{name} has a bad value: {demand}")
    elif not all_ok:
        values = values if isinstance(values, Batched) else Batched(values, None)
        raise error(f"{name}{_first_fault(ok, values)}, but {demand}")


def _first_fault(ok: Tensor, values: Batched) -> str:
    """Describes the first bad value, as in "[3] of example 2 is -100"."""
    pairs = torch.stack([ok.long(), values.value.long()], -1)
    pairs, levels = unwrap(pairs.movedim(values.bdim or 0, 0))
    with outside_transforms():
        place = (pairs[..., 0] == 0).nonzero()[0].tolist()
        value = int(pairs[(*place, 1)])
    batch_dims = len(levels) + (values.bdim is not None)
    example, position = ", ".join(map(str, place[:batch_dims])), place[batch_dims:]
    return f"{position or ''}{example and ' of example ' + example} is {value}"
