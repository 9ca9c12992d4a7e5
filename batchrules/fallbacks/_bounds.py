"""Checks on the values of index tensors, which work at any depth of transforms."""

import torch
from torch import Tensor
from torch._C import _functorch

from batchrules._core.plumbing import Batched


def require_range(values: Batched | Tensor, low: int, high: int, name: str) -> None:
    """Raise unless all `values` are in [low, high). `name` reads as "embedding: indices"."""
    tensor = values.value if isinstance(values, Batched) else values
    if _is_readable(tensor) and not _functorch.is_functorch_wrapped_tensor(tensor):
        least, most = tensor.aminmax() if tensor.numel() else (low, high - 1)
        if low <= int(least) and int(most) < high:
            return
    # A symbolic size would be frozen by putting it in the message.
    bounds = f"in [{low}, {high})" if isinstance(high, int) else "in range"
    require((tensor >= low) & (tensor < high), values, name, f"it must be {bounds}", IndexError)


def require(
    ok: Tensor, values: Batched | Tensor, name: str, demand: str, error: type[Exception]
) -> None:
    """Raise unless `ok`, which is laid out as `values`, holds everywhere in every example."""
    all_ok = torch._is_all_true(ok)  # vmap reduces this op over the batch too
    if not _is_readable(ok):
        torch._assert_async(all_ok, f"{name} has a bad value: {demand}")
    elif not all_ok:
        values = values if isinstance(values, Batched) else Batched(values, None)
        raise error(f"{name}{_first_fault(ok, values)}, but {demand}")


def _is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on its values, with no wait for a device and no broken trace."""
    return tensor.is_cpu and not torch._C._len_torch_dispatch_stack()


def _first_fault(ok: Tensor, values: Batched) -> str:
    """As in "[3] of example 2 is -100"."""
    pairs = torch.stack([ok.long(), values.value.long()], -1)
    depths = [int(dim == values.bdim) for dim in range(ok.dim())]  # 0 for an example's own dims
    while _functorch.is_functorch_wrapped_tensor(pairs):
        if _functorch.is_batchedtensor(pairs):
            depths.insert(_functorch.maybe_get_bdim(pairs), max(depths, default=0) + 1)
        pairs = _functorch.get_unwrapped(pairs)
    with torch._C._DisableFuncTorch():
        place = (pairs[..., 0] == 0).nonzero()[0].tolist()
        value = int(pairs[(*place, 1)])
    outermost_first = sorted(zip(depths, place, strict=True), key=lambda pair: -pair[0])
    position = [index for depth, index in outermost_first if not depth]
    example = ", ".join(str(index) for depth, index in outermost_first if depth)
    return f"{position or ''}{example and ' of example ' + example} is {value}"
