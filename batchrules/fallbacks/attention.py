"""A GPU's fused attention. The other rules for attention are in csrc/ops/attention."""

from batchrules._core.tables import aten
from batchrules._ops.attention.cuda import fold_fused

RULES = {
    aten._scaled_dot_product_flash_attention.default: fold_fused,
    aten._scaled_dot_product_flash_attention_backward.default: fold_fused,
    aten._scaled_dot_product_efficient_attention.default: fold_fused,
    aten._scaled_dot_product_efficient_attention_backward.default: fold_fused,
    aten._scaled_dot_product_cudnn_attention.default: fold_fused,
    aten._scaled_dot_product_cudnn_attention_backward.default: fold_fused,
}
