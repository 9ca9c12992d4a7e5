"""The backend of other devices: torch's own fused kernels, with the batch folded into N."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core import schemas, transforms
from batchrules._core.plumbing import Batched

_MASK_ALIGNMENT = 16  # of the rows of a mask, in elements; CUDA's efficient kernel checks it


def can_run(dropout_p: float) -> bool:
    """The kernels have no forward mode or second order, and their dropout ignores `randomness`."""
    kinds = transforms.kinds()
    mapped_dropout = dropout_p > 0 and "Vmap" in kinds
    return not ("Jvp" in kinds or kinds.count("Grad") > 1 or mapped_dropout)


def fold_fused(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The batch rule of CUDA's fused ops, forward and backward."""
    given = dict(zip(schemas.argument_names(op), args, strict=False))
    query = given["query"]
    # Backward redraws the dropout mask from each example's place in N, so it may fold the batch
    # only if forward did. A forward with dropout goes to stock's rule, which checks `randomness`.
    if given["dropout_p"] > 0 and ("out" not in given or given["out"].bdim is None):
        return NotImplemented
    if "compute_log_sumexp" in given:  # a batched tensor hides from stock that it requires grad
        given["compute_log_sumexp"] |= torch.is_grad_enabled()

    def fold(name: str, arg: Any) -> Any:
        if not isinstance(arg, Batched):
            return arg
        if name.startswith(("philox", "cum_seq")):  # one for the whole call
            return arg.value
        return _fold_bias(arg, query.shape[0]) if name == "attn_bias" else arg.front().flatten(0, 1)

    def unfold(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if result.dim() < 3:  # seeds, and placeholders for what was not asked for
            return Batched(result, None)
        return result.unflatten(0, (query.batch_size, query.shape[0]))

    return tuple(map(unfold, op(*(fold(*item) for item in given.items()), **kwargs)))


def _fold_bias(bias: Batched, items: int) -> Tensor:
    """A copy with aligned rows, still broadcast over heads and queries if it was."""
    full = bias.front(4).expand(-1, items, -1, -1, -1)
    compact = full
    for dim in (2, 3):
        if full.stride(dim) == 0 and not full.requires_grad:
            compact = compact.narrow(dim, 0, 1)
    width = full.shape[-1]
    padded = torch.constant_pad_nd(compact, (0, -width % _MASK_ALIGNMENT)).contiguous()
    return padded.flatten(0, 1)[..., :width].expand(-1, *full.shape[2:])
