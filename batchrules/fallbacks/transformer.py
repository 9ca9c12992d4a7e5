"""The inference fast paths of nn.MultiheadAttention and nn.TransformerEncoder, in ordinary ops.

The fused ops have neither batch rules nor derivatives, and the modules choose them under
transforms too: neither a batched tensor nor one with a tangent says that it requires grad.
"""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._core.plumbing import intercept
from batchrules._core.tables import aten

_KEY_PADDING = 1  # the mask_type of a (N, S) mask; the others broadcast as they are


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> Any:
    if query.is_nested:
        return NotImplemented
    if query is key is value:
        projected = F.linear(query, in_weight, in_bias).chunk(3, dim=-1)
    else:
        projected = tuple(map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projected)

    if mask is not None:
        if not mask.is_floating_point():  # true where attention is forbidden
            mask = torch.where(mask.bool(), -torch.inf, 0.0)
        mask = (mask[:, None, None, :] if mask_type == _KEY_PADDING else mask).to(q.dtype)
    weights = None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights = (scores if mask is None else scores + mask).softmax(-1)
        attended = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        attended = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Any:
    if x.is_nested:
        return NotImplemented

    def attend(y: Tensor) -> Tensor:
        layer = width, heads, in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(y, y, y, *layer, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    blocks = (attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)
    for block, weight, bias in blocks:
        change = block(F.layer_norm(x, (width,), weight, bias, eps) if norm_first else x)
        x = (x + change).to(change.dtype)  # the op adds into `change`, which autocast narrows
        if not norm_first:
            x = F.layer_norm(x, (width,), weight, bias, eps)
    return x


def keep_padded(x: Tensor, mask: Tensor) -> bool:
    """Answering False keeps the encoder from making nested tensors, which transforms refuse."""
    return False


def refuse_nesting(*args: Any) -> NoReturn:
    raise RuntimeError(
        "vmap cannot batch a nested tensor. If this is an nn.TransformerEncoder with "
        "mask_check=False, build it with enable_nested_tensor=False as well."
    )


RULES = {
    aten._native_multi_head_attention.default: intercept(multi_head_attention),
    aten._transformer_encoder_layer_fwd.default: intercept(encoder_layer),
    aten._nested_tensor_from_mask_left_aligned.default: intercept(keep_padded),
    aten._nested_tensor_from_mask.default: refuse_nesting,
}
