"""Lets a Python function answer a higher-order op, such as `torch.cond`'s, under a transform."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import utils
from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree

from batchrules._core import chains, transforms
from batchrules._core.patches import patch

_modules: set[str] = set()  # These modules define the ops that are replaced.


def _applies() -> bool:
    """Under `functionalize` alone the ops are right, and must stay in a traced graph."""
    if chains.is_looped_example() and not transforms.is_traced():
        return True
    return bool(set(transforms.kinds()) - {"Functionalize"}) or transforms.is_linearized()


def replace(name: str, rule: Callable[..., Any]) -> None:
    """`rule` takes the op's arguments before any transform sees them, and may decline.

    If torch has not compiled the functions among them, these may close over tensors and return
    any pytree.
    """

    def call(stock: Callable[..., Any], op: HigherOrderOperator, *args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs) if _applies() else NotImplemented
        return stock(op, *args, **kwargs) if result is NotImplemented else result

    kind = type(getattr(torch.ops.higher_order, name))
    _modules.add(kind.__module__)
    patch(kind, "__call__", call)


def is_compiled(function: Callable[..., Any]) -> bool:
    """Returns whether an op's function is a graph, which torch's own rules need."""
    return isinstance(function, torch.fx.GraphModule)


def as_carried(leaves: Any, body: Callable[..., Any]) -> Any:
    """Puts the values that a `while_loop` carries into the structure that its caller gave them."""
    if is_compiled(body) or "in_spec" not in (names := inspect.getclosurevars(body).nonlocals):
        return tuple(leaves)
    return pytree.tree_unflatten(leaves, names["in_spec"])[0]


def _compile_and_call(stock: Any, fn: Any, args: Any, kwargs: Any = None) -> Any:
    """Torch compiles each eager call of these ops first, which fails under `grad` and `jvp`."""
    if fn.__module__ in _modules and _applies() and not torch.compiler.is_exporting():
        return fn(*args, **kwargs or {})
    return stock(fn, args, kwargs)


patch(utils, "_hop_compile_and_call", _compile_and_call)
