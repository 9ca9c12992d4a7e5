"""Rules for composite ops, which torch defines by other ops."""

from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload

from batchrules._core.plumbing import decompose, intercept, only_if
from batchrules._core.schemas import composite_kernel


def composites(*ops: OpOverload) -> dict[OpOverload, decompose]:
    """Makes table entries that batch each op through torch's own definition, where stock loops."""
    return {op: decompose(composite_kernel(op)) for op in ops}


def under_vmap(fn: Callable[..., Any]) -> only_if:
    """Replaces a composite op whose own definition vmap cannot run.

    `fn` runs under `vmap(grad(f))` too, but not where no vmap is active.
    """
    return only_if(intercept(fn), vmapped=True)
