"""Chooses a kernel for attention under transforms, and folds the batch into CUDA's fused ones."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, intercept
from batchrules.fallbacks._aten import aten

_FUSED_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MASK_ALIGNMENT = 16  # of the rows of a mask, in elements; CUDA's efficient kernel checks it


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    if not _well_typed(query, key, value, mask):
        return NotImplemented  # stock has the error messages, and the nested kernels
    if not query.is_cpu:
        if not _beyond_device_kernels(dropout_p):
            return NotImplemented
    elif dropout_p == 0 and _fusable(query, key, value, mask, is_causal, enable_gqa):
        return _fused(query, key, value, mask, is_causal, scale)
    if not torch.backends.cuda.math_sdp_enabled():  # despite its name, for every device
        return NotImplemented
    return aten._scaled_dot_product_attention_math.default(
        *(query, key, value, _additive(mask, query.dtype), dropout_p, is_causal),
        scale=scale,
        enable_gqa=enable_gqa,
    )[0]


def _well_typed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    dtype, device = query.dtype, query.device
    if mask is not None and (
        mask.dtype not in (torch.bool, torch.float32, dtype) or mask.device != device
    ):
        return False
    return dtype in _FUSED_DTYPES and all(
        x.dtype == dtype and x.device == device and not x.is_nested and x.dim() >= 2
        for x in (query, key, value)
    )


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.full((), -torch.inf, dtype=dtype, device=mask.device))


def _beyond_device_kernels(dropout_p: float) -> bool:
    """They have no forward mode and no second order, and their dropout ignores vmap's modes."""
    kinds = _functorch.TransformType
    stack = [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]
    mapped_dropout = dropout_p > 0 and kinds.Vmap in stack
    return kinds.Jvp in stack or stack.count(kinds.Grad) > 1 or mapped_dropout


def _fusable(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, gqa: bool
) -> bool:
    """True wherever stock fuses on the CPU, and also for other ranks and strides."""
    q, k = query.shape, key.shape
    if len(q) != len(k) or k != value.shape or q[:-3] != k[:-3] or q[-1] != k[-1]:
        return False
    if 0 in q or 0 in k:
        return False
    if gqa and (len(q) < 3 or q[-3] % k[-3] != 0):
        return False
    if (not gqa and q[:-2] != k[:-2]) or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (k[-2], *reversed(q[:-1])), strict=False)
    if mask.dim() > len(q) or any(size != full and size != 1 for size, full in sizes):
        return False
    # Where stock does not fuse, it refuses a mask with is_causal, and a mask may want a gradient.
    return (mask.dtype == torch.bool and not is_causal) or _stock_fuses(query, key, value, mask)


def _stock_fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """For arguments that are fusable."""
    dense = query.stride(-1) == 1 and key.stride(-1) == 1 and value.stride(-1) == 1
    plain_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
    return query.dim() == 4 and dense and plain_mask


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    def four_dims(x: Tensor) -> Tensor:
        if query.dim() > 4 and x.dim() > 3:
            return x.expand(*query.shape[:-3], *x.shape[-3:]).flatten(0, -4)
        return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]

    stock_fuses = _stock_fuses(query, key, value, mask)
    if is_causal and scale is not None and scale <= 0:  # the kernel scales its own -inf to NaN
        query, scale = query * scale, 1.0
    additive = _additive(mask, query.dtype)
    out, _ = torch.ops.batchrules.attention.default(
        *map(four_dims, (query, key, value)),
        None if additive is None else four_dims(additive),
        is_causal,
        scale,
    )
    if stock_fuses:
        return out
    # As stock's result here, this one is contiguous and may be written to before backward.
    return out.clone(memory_format=torch.contiguous_format).view(query.shape)


def fold_fused(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For CUDA's fused ops, forward and backward: the batch folds into N."""
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
    query = given["query"]
    # Dropout is redrawn from each example's place in the batch, so backward may fold only if
    # forward did. Stock's forward rules do, and check vmap's randomness.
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


RULES = {
    aten.scaled_dot_product_attention.default: intercept(scaled_dot_product_attention),
    aten._scaled_dot_product_flash_attention_backward.default: fold_fused,
    aten._scaled_dot_product_efficient_attention.default: fold_fused,
    aten._scaled_dot_product_efficient_attention_backward.default: fold_fused,
    aten._scaled_dot_product_cudnn_attention.default: fold_fused,
    aten._scaled_dot_product_cudnn_attention_backward.default: fold_fused,
}
