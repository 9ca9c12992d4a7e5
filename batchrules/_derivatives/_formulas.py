"""Gives a result torch's values and the derivatives of a formula."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core import transforms
from batchrules._core.plumbing import declining_own_calls
from batchrules._derivatives._orders import is_only_reverse, is_reverse

Rule = Callable[..., Any]  # takes the op, then its arguments


def constant(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Returns torch's result with no derivative. Torch also checks the arguments."""
    return op(*(x.detach() if isinstance(x, Tensor) else x for x in args), **kwargs)


def variation(x: Tensor) -> Tensor:
    """Returns zeros that have the derivatives of `x`, wherever `x` is finite."""
    return (x - x.detach()).where(x.isfinite(), 0)


def widened(x: Tensor) -> Tensor:
    """Casts `x` to the dtype that torch's kernels compute in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def holds_everywhere(test: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether `test` is true of all the values of all examples, whose dims come first.

    It is false if the values cannot be read, as in a trace. So ask it whether a shortcut is safe.
    """
    plain, _ = transforms.unwrap(x)
    if not transforms.has_values(plain):
        return False
    with transforms.outside_transforms():
        return bool(test(plain).all())


def require_everywhere(ok: Tensor, message: str) -> None:
    """Raises if `ok` fails in any example. A traced graph checks that whenever it runs."""
    if not transforms.has_values(transforms.unwrap(ok)[0]):
        torch._assert_async(torch._is_all_true(ok), message)
    elif not holds_everywhere(Tensor.all, ok):
        raise RuntimeError(message)


def with_derivatives(results: Any, moving: Tensor) -> Any:
    """Gives the first of an op's constant results the derivatives of `moving`."""
    if isinstance(results, tuple):
        return with_derivatives(results[0], moving), *results[1:]
    moving = moving.reshape(results.shape)
    # Unlike `variation`, this keeps the derivatives of a result that is NaN or infinite anyway.
    finite = moving.isfinite()
    change = moving - moving.detach().where(finite, 0)
    change = change.where(finite | results.isnan() | (moving == results), 0)
    return results + change.to(results.dtype)


def formula(fn: Callable[..., Tensor]) -> Rule:
    """Makes a rule with torch's checks, values and layout, and with the derivatives of `fn`."""

    def rule(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        return with_derivatives(constant(op, *args, **kwargs), fn(*args, **kwargs))

    return rule


def in_place(op: OpOverload, rule: Rule) -> Rule:
    """Makes the rule for the in-place form of `op` from the rule for `op`."""

    def run(_: OpOverload, self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = rule(op, self.clone(), *args, **kwargs)
        return result if result is NotImplemented else self.copy_(result)

    return run


def for_tangents(rule: Rule) -> Rule:
    """Gives `rule` only the calls that have a tangent. The others keep torch's quicker backward.

    That backward must be right whenever grad mode is on. With it off, as in `hessian` under
    `no_grad`, torch reuses factors that have no tangent, so a hook turns it on.
    """

    def with_hook(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        results = op(*args, **kwargs)
        results[0].grad_fn.register_prehook(_turn_grad_mode_on)
        return results

    # The call of the op must pass this rule at the same level, but meet it at the outer ones.
    at_level = functools.cache(lambda level: declining_own_calls(with_hook))

    def run(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        if not is_reverse(*args):
            return rule(op, *args, **kwargs)
        if is_only_reverse():
            return NotImplemented
        return at_level(transforms.current_level())(op, *args, **kwargs)

    return run


def _turn_grad_mode_on(_: Any) -> None:
    torch.set_grad_enabled(True)  # autograd's engine resets it after each node
