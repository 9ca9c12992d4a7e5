"""Chooses the backend of `scaled_dot_product_attention` under transforms."""

from typing import Any

from torch import Tensor

from batchrules._ops.attention import checks, cpu, cuda, torch_ops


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
    if mask is None and query.dim() != 4:
        return NotImplemented  # stock takes its math kernel, on every device
    if not checks.is_well_typed(query, key, value, mask):
        return NotImplemented  # stock has the error messages, and the nested kernels
    if not query.is_cpu:
        if cuda.can_run(mask, dropout_p):
            return NotImplemented  # stock picks a kernel, which `cuda.fold_fused` then batches
    elif dropout_p == 0 and cpu.can_run(query, key, value, mask, enable_gqa):
        return cpu.run(query, key, value, mask, is_causal, scale)
    if not torch_ops.is_enabled():
        return NotImplemented
    return torch_ops.run(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
