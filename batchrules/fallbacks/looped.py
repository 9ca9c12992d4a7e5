"""Our rules for an example that a gradient function runs alone, where torch's own op differs.

Whether an example runs alone depends on the others in its batch. If that changed its gradient, one
example could move a clipped sum by more than its own share. The links for CTC, fused attention,
convolutions, norms, bags and `grid_sample` are in C++.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.chains import when_looped
from batchrules._core.plumbing import Batched, only_if
from batchrules._core.tables import aten
from batchrules._ops.rnn.layers import packed, padded
from batchrules.fallbacks import linalg, norms, transformer, views


def _batch_of_one(op: OpOverload, rule: Callable[..., Any]) -> when_looped:
    """Runs a batch rule on one example. Plain autograd records the ops that the rule calls."""

    def run(*args: Any, **kwargs: Any) -> Any:
        shared = (Batched(x, None, 1) if isinstance(x, Tensor) else x for x in args)
        result = rule(op, *shared, **kwargs)
        if isinstance(result, tuple):
            return tuple(None if x is None else x.squeeze(0) for x in result)
        return result if result is NotImplemented else result.squeeze(0)

    return when_looped(run)


RULES = {
    **{
        op: only_if(when_looped(partial(layers, cell)), stock_fails="narrow_or_off_cpu")
        for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for op, layers in ((getattr(aten, cell).input, padded), (getattr(aten, cell).data, packed))
    },
    aten._native_multi_head_attention.default: only_if(
        when_looped(transformer.multi_head_attention), stock_fails="unusual_mask"
    ),
    aten._transformer_encoder_layer_fwd.default: only_if(
        when_looped(transformer.encoder_layer), stock_fails="unusual_mask"
    ),
    aten._nested_tensor_from_mask_left_aligned.default: when_looped(transformer.keep_padded),
    aten._weight_norm_differentiable_backward.default: when_looped(norms.weight_norm_backward),
    aten.fill_diagonal_.default: only_if(when_looped(views.fill_diagonal_), any_of=("wrap",)),
    aten.linalg_ldl_solve.default: _batch_of_one(aten.linalg_ldl_solve.default, linalg.ldl_solve),
}
