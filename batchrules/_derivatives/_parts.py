"""Parts for the rules that replace an op where torch's derivative of it is wrong or missing."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core import transforms
from batchrules._core.plumbing import Taken, differentiate_as
from batchrules._core.transforms import make_dual, unpack_dual

# For an op that has neither forward mode nor a second derivative.
BEYOND_GRADIENT = Taken.FORWARD | Taken.OVER_REVERSE
SECOND_ORDER = Taken.OVER_FORWARD | Taken.OVER_REVERSE

# The level at which `needing_grad_mode` is calling torch's op. Outer levels still meet the rule.
_calling_at = ContextVar("calling_at", default=0)


def constant(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Torch's result, with no derivative. Torch also checks the arguments."""
    return op(*(x.detach() if isinstance(x, Tensor) else x for x in args), **kwargs)


def variation(x: Tensor) -> Tensor:
    """Zero, with the derivatives of `x`."""
    return (x - x.detach()).where(x.isfinite(), 0)


def highest_order() -> int:
    """How many times a result may be differentiated: by each transform, and by plain autograd."""
    return 1 + len(transforms.derivative_kinds())


def has_lone_tangent(x: Tensor) -> bool:
    """Whether one `jvp` is the only derivative taken. A rule may then give the tangent by hand,
    which is several times quicker than to have `jvp` differentiate a formula.
    """
    return not (x.requires_grad or highest_order() > 2 or transforms.is_recorded(x))


def is_reverse(*args: Any) -> bool:
    """Whether the transform that meets this call takes only its gradient."""
    return transforms.derivative_kinds()[-1] == "Grad" and all(
        unpack_dual(x).tangent is None for x in args if isinstance(x, Tensor)
    )


def is_only_reverse() -> bool:
    return "Jvp" not in transforms.derivative_kinds()


def is_fixed(*args: Any) -> bool:
    """Whether no derivative is taken of any tensor among these."""
    return not any(
        transforms.may_need_gradient(x) or transforms.tangent_of(x) is not None
        for x in args
        if isinstance(x, Tensor)
    )


def safe_exponent(dtype: torch.dtype) -> float:
    """Below this, the powers of an exponential in torch's higher derivatives do not overflow."""
    return math.log(torch.finfo(dtype).max) / (1 << highest_order())


def has_lone_gradient(x: Tensor) -> bool:
    """Whether one `grad` is the only transform that differentiates. Plain autograd may follow it,
    but seldom does, so a rule must then cost little.
    """
    return highest_order() == 2 and unpack_dual(x).tangent is None


def holds_everywhere(test: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Of the values of all examples, whose dims come first.

    False if they cannot be read, as in a trace, so ask whether a shortcut is safe.
    """
    plain, _ = transforms.unwrap(x)
    if not transforms.has_values(plain):
        return False
    with transforms.outside_transforms():
        return bool(test(plain).all())


def refuse_unless(ok: Tensor, message: str) -> None:
    """Raises unless `ok` holds in every example. A traced graph checks that whenever it runs."""
    if not transforms.has_values(transforms.unwrap(ok)[0]):
        torch._assert_async(torch._is_all_true(ok), message)
    elif not holds_everywhere(Tensor.all, ok):
        raise RuntimeError(message)


def widened(x: Tensor) -> Tensor:
    """In the dtype that torch's kernels compute in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def in_place(rule: differentiate_as) -> differentiate_as:
    def fn(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = rule.fn(self.clone(), *args, **kwargs)
        return result if result is NotImplemented else self.copy_(result)

    return differentiate_as(fn, rule.when, rule.stock_fails)


def unless(stock_is_right: Callable[..., bool], rule: differentiate_as) -> differentiate_as:
    """`stock_is_right` may read the op's arguments, so it is asked only of real CPU tensors."""

    def fn(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.is_cpu and x.is_floating_point() and stock_is_right(x, *args, **kwargs):
            return NotImplemented
        return rule.fn(x, *args, **kwargs)

    return differentiate_as(fn, rule.when, rule.stock_fails)


def with_tangent(
    op: OpOverload, tangent_of: Callable[..., Tensor], otherwise: differentiate_as
) -> differentiate_as:
    """Gives by hand the tangent that the first argument causes, if the others are constants.

    `tangent_of` takes the op's result, that argument's tangent, and the op's arguments. Its own
    derivatives must be right. This is several times quicker than to differentiate a formula twice.
    """

    def fn(dual: Tensor, *args: Any) -> Any:
        x, tangent = unpack_dual(dual)
        if tangent is None or x.is_complex() or not is_fixed(*args):
            return otherwise.fn(dual, *args)
        result = op(x, *args)
        return make_dual(result, tangent_of(result, tangent, x, *args).to(result.dtype))

    return differentiate_as(fn, otherwise.when, otherwise.stock_fails)


def needing_grad_mode(op: OpOverload, fn: Callable[..., Any]) -> differentiate_as:
    """Second derivatives of an op whose backward is right, and quick, as long as grad mode is on.

    Otherwise it reuses factors that have no tangent, which `hessian` meets under no_grad.
    """

    def turn_grad_mode_on(_: Any) -> None:
        torch.set_grad_enabled(True)  # autograd's engine resets it after each node

    def run(*args: Any, **kwargs: Any) -> Any:
        if not is_reverse(*args):
            return fn(*args, **kwargs)
        level = transforms.current_level()
        if is_only_reverse() or _calling_at.get() == level:
            return NotImplemented
        token = _calling_at.set(level)
        try:
            results = op(*args, **kwargs)
        finally:
            _calling_at.reset(token)
        results[0].grad_fn.register_prehook(turn_grad_mode_on)
        return results

    return differentiate_as(run, SECOND_ORDER)


def formula(
    op: OpOverload, fn: Callable[..., Tensor], when: Taken, stock_fails: str = ""
) -> differentiate_as:
    """Torch's checks, values and layout for the op's first result, with the derivatives of `fn`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        results = constant(op, *args, **kwargs)
        first = results[0] if isinstance(results, tuple) else results
        moving = fn(*args, **kwargs).reshape(first.shape)
        # As `variation`, but a result that is NaN or infinite anyway keeps its derivatives.
        finite = moving.isfinite()
        change = moving - moving.detach().where(finite, 0)
        change = change.where(finite | first.isnan() | (moving == first), 0)
        first = first + change.to(first.dtype)
        return (first, *results[1:]) if isinstance(results, tuple) else first

    return differentiate_as(run, when, stock_fails)


def formulas(*rows: tuple[Any, ...]) -> dict[OpOverload, Any]:
    """Table entries, each from the arguments of `formula`."""
    return {row[0]: formula(*row) for row in rows}
