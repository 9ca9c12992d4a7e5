"""Corrects nested forward mode through a custom `autograd.Function`.

Torch switches forward mode off while it runs `setup_context` and `jvp`. That also switches off each
enclosing `jvp`, for which the tangent is then a constant.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C._functorch import TransformType
from torch._functorch.autograd_function import WrappedCtx, custom_function_call
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from batchrules._core import transforms
from batchrules._core.patches import patch


def _primals(tree: Any) -> Any:
    """Drops the tangents of the innermost `jvp`, and keeps those of the others."""

    def has_tangent(x: Any) -> bool:
        return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None

    if not pytree.tree_any(has_tangent, tree):
        return tree
    return pytree.tree_map_only(has_tangent, lambda x: forward_ad.unpack_dual(x).primal, tree)


class _PrimalContext(WrappedCtx):
    """Hides the tangents that `jvp` is being asked about, or it would differentiate itself."""

    def __getattr__(self, name: str) -> Any:
        return _primals(super().__getattr__(name))


def _under_jvp(stock: Callable[..., Any], interpreter: Any, function: Any, *args: Any) -> Any:
    if transforms.kinds().count("Jvp") == 1:
        return stock(interpreter, function, *args)

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        with forward_ad._set_fwd_grad_enabled(True):
            function.setup_context(ctx, inputs, output)

    def jvp(ctx: Any, *tangents: Any) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            return _primals(function.jvp(_PrimalContext(ctx), *tangents))

    methods = {"setup_context": staticmethod(setup_context), "jvp": staticmethod(jvp)}
    return stock(interpreter, type(function.__name__, (function,), methods), *args)


_rules = custom_function_call.functorch_table
patch(_rules, TransformType.Jvp, _under_jvp)
