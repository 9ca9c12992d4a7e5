"""Attention. The rules are in batchrules/_ops/attention."""

from batchrules._core.plumbing import intercept, only_if
from batchrules._core.tables import aten
from batchrules._ops.attention.cuda import fold_fused
from batchrules._ops.attention.sdpa import scaled_dot_product_attention

RULES = {
    aten.scaled_dot_product_attention.default: only_if(
        intercept(scaled_dot_product_attention),
        stock_fails="attention",
    ),
    aten._scaled_dot_product_flash_attention.default: fold_fused,
    aten._scaled_dot_product_flash_attention_backward.default: fold_fused,
    aten._scaled_dot_product_efficient_attention.default: fold_fused,
    aten._scaled_dot_product_efficient_attention_backward.default: fold_fused,
    aten._scaled_dot_product_cudnn_attention.default: fold_fused,
    aten._scaled_dot_product_cudnn_attention_backward.default: fold_fused,
}
