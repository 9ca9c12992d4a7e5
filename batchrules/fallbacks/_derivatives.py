"""Parts for the rules that replace an op where torch's derivative of it is wrong or missing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

from batchrules._core import transforms
from batchrules._core.plumbing import Taken, differentiate_as

# For an op that has neither forward mode nor a second derivative.
BEYOND_GRADIENT = Taken.FORWARD | Taken.OVER_REVERSE
SECOND_ORDER = Taken.OVER_FORWARD | Taken.OVER_REVERSE


def constant(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Torch's result, with no derivative. Torch also checks the arguments."""
    return op(*(x.detach() if isinstance(x, Tensor) else x for x in args), **kwargs)


def variation(x: Tensor) -> Tensor:
    """Zero, with the derivatives of `x`."""
    return (x - x.detach()).where(x.isfinite(), 0)


def highest_order() -> int:
    """How many times a result may be differentiated: by each transform, and by plain autograd."""
    return 1 + sum(kind in ("Grad", "Jvp") for kind in transforms.kinds())


def has_lone_tangent(x: Tensor) -> bool:
    """Whether one `jvp` is the only derivative taken. A rule may then give the tangent by hand,
    which is several times quicker than to have `jvp` differentiate a formula.
    """
    return not (x.requires_grad or highest_order() > 2 or transforms.is_recorded(x))


def has_lone_gradient(x: Tensor) -> bool:
    """Whether one `grad` is the only transform that differentiates. Plain autograd may follow it,
    but seldom does, so a rule must then cost little.
    """
    return highest_order() == 2 and forward_ad.unpack_dual(x).tangent is None


def holds_everywhere(test: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Of the values of all examples, whose dims come first. False if they cannot be read."""
    plain, _ = transforms.unwrap(x)
    if plain.is_meta or transforms.is_traced():
        return False
    with transforms.outside_transforms():
        return bool(test(plain).all())


def widened(x: Tensor) -> Tensor:
    """In the dtype that torch's kernels compute in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def in_place(rule: differentiate_as) -> differentiate_as:
    def fn(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = rule.fn(self.clone(), *args, **kwargs)
        return result if result is NotImplemented else self.copy_(result)

    return differentiate_as(fn, rule.when, rule.stock_fails)


def formula(
    op: OpOverload, fn: Callable[..., Tensor], when: Taken, stock_fails: str = ""
) -> differentiate_as:
    """Torch's checks, values and layout for the op's first result, with the derivatives of `fn`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        results = constant(op, *args, **kwargs)
        first = results[0] if isinstance(results, tuple) else results
        moving = fn(*args, **kwargs).reshape(first.shape)
        # As `variation`, but a result that is NaN anyway keeps its derivatives.
        change = (moving - moving.detach()).where(moving.isfinite() | first.isnan(), 0)
        first = first + change.to(first.dtype)
        return (first, *results[1:]) if isinstance(results, tuple) else first

    return differentiate_as(run, when, stock_fails)


def formulas(*rows: tuple[Any, ...]) -> dict[OpOverload, Any]:
    """Table entries, each from the arguments of `formula`."""
    return {row[0]: formula(*row) for row in rows}
