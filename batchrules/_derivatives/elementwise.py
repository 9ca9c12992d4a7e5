"""Derivatives of ops that work element by element."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Taken, declining_own_calls, differentiate_as
from batchrules._core.tables import aten, overloads
from batchrules._core.transforms import make_dual, unpack_dual
from batchrules._derivatives._formulas import (
    constant,
    formula,
    holds_everywhere,
    in_place,
    widened,
    with_derivatives,
)
from batchrules._derivatives._orders import (
    BEYOND_GRADIENT,
    SECOND_ORDER,
    highest_order,
    is_fixed,
    safe_exponent,
)


def hardsigmoid(op: OpOverload, self: Tensor) -> Tensor:
    return aten.hardtanh.default(self + 3, 0, 6) / 6


def mish(op: OpOverload, self: Tensor) -> Tensor:
    """Torch's gradient overflows at a large input, and its derivative is then NaN."""
    return self * F.softplus(self).tanh()


@formula
def glu(self: Tensor, dim: int) -> Tensor:
    values, gates = self.chunk(2, dim)
    return values * gates.sigmoid()


@formula
def sinc(self: Tensor) -> Tensor:
    """Torch's second derivative at 0 is 0."""
    angles = math.pi * widened(self)
    is_small = angles.abs() < torch.finfo(angles.dtype).eps ** (1 / 8)
    small, large = angles.where(is_small, 0), angles.where(~is_small, 1)
    series = sum((-small.square()) ** n / math.factorial(2 * n + 1) for n in range(1, 5))
    return (large.sin() / large).where(~is_small, series)


def logaddexp(op: OpOverload, x: Tensor, y: Tensor) -> Any:
    """Torch's formula overflows where the two are far apart, and its derivative is then NaN."""
    if x.is_cpu and x.is_floating_point() and y.is_floating_point():
        reach = min(safe_exponent(x.dtype), safe_exponent(y.dtype))
        if holds_everywhere(lambda gap: gap.abs() < reach, x.detach() - y.detach()):
            return NotImplemented
    value, log_of_base = constant(op, x, y), math.log(2) if op is aten.logaddexp2.default else 1
    x, y = x * log_of_base, y * log_of_base
    total = torch.logaddexp(x.detach(), y.detach())
    shares = [(each - total).where(total.isfinite(), 0).exp() for each in (x, y)]
    return with_derivatives(value, (shares[0] + shares[1]).log() / log_of_base)


def logit(op: OpOverload, self: Tensor, eps: float | None) -> Any:
    """Torch's second derivative is NaN at 0 and 1, even where `eps` makes the result constant."""
    least = math.exp(-safe_exponent(self.dtype))
    if eps is None or (self.is_cpu and holds_everywhere(lambda x: (x > least) & (x < 1), self)):
        return NotImplemented
    return op(self.clamp(eps, 1 - eps))


def as_complex(op: OpOverload, *args: Any) -> Any:
    """Torch drops the imaginary part of the tangent that a real argument causes."""
    dtype = torch.promote_types(torch.result_type(*args[:2]), torch.complex32)
    return op(*(x.to(dtype) if isinstance(x, Tensor) else x for x in args))


@declining_own_calls
def power(op: OpOverload, base: Tensor, exponent: Tensor) -> Any:
    """Torch's formulas put a constant 0 where either is 0, which spoils their derivatives."""
    order, is_complex = highest_order(), base.is_complex() or exponent.is_complex()
    if is_complex:
        dtype = torch.result_type(base, exponent)
        base, exponent = base.to(dtype), exponent.to(dtype)
    by_logs = (exponent == 0) & (base != 0 if is_complex else base > 0) & base.isfinite()
    is_whole = (exponent.real >= 0) & (exponent == exponent.real.floor())
    by_products = (base == 0) & (is_whole | (exponent.real >= order))
    others = base.where(~by_products, 1)
    if is_complex or not is_fixed(exponent):
        result = others.pow(exponent)
    else:  # torch's tangent takes the logarithm of the base even if the exponent is constant
        signs = torch.ones_like(others).where(others >= 0, -1)
        result = (others * signs).pow(exponent) * signs.pow(exponent)
    zeros = base.where(by_products, 0)
    products = sum(((exponent == n) * zeros**n for n in range(1, order + 1)), exponent == 0)
    logs = exponent.where(by_logs, 0) * base.where(by_logs, 1).log()
    result = result.where(~by_products, products.to(result.dtype))
    return result.where(~by_logs, logs.exp().to(result.dtype))


def each_power(op: OpOverload, bases: Any, exponents: Any) -> Any:
    """Torch's formulas for lists repeat the faults of those for one tensor."""
    count = len(bases if isinstance(bases, list) else exponents)
    lists = [x if isinstance(x, list) else [x] * count for x in (bases, exponents)]
    return list(map(torch.pow, *lists)) if len(lists[1]) == count else NotImplemented


def each_power_(op: OpOverload, bases: list[Tensor], exponents: Any) -> Any:
    powers = each_power(op, [base.clone() for base in bases], exponents)
    if powers is NotImplemented or not all(
        torch.can_cast(result.dtype, base.dtype) and result.shape == base.shape
        for base, result in zip(bases, powers, strict=True)
    ):
        return NotImplemented  # torch raises
    for base, result in zip(bases, powers, strict=True):
        base.copy_(result)
    return None


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return (torch.xlogy(a - 1, x) - x - a.lgamma()).exp()


# These ops have a gradient for their second argument only, and no forward mode.
_SLOPES: dict[OpOverload, Callable[[Tensor, Tensor], Tensor]] = {
    aten.igamma.default: _gamma_density,
    aten.igammac.default: lambda a, x: -_gamma_density(a, x),
    aten.special_zeta.default: lambda s, q: -s * torch.special.zeta(s + 1, q),
}


def by_slope(op: OpOverload, a: Tensor, dual: Tensor) -> Any:
    if unpack_dual(a).tangent is not None:
        return NotImplemented
    x, tangent = unpack_dual(dual)
    return make_dual(op(a, x), tangent * _SLOPES[op](a, x))


def dropout_backward(op: OpOverload, grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad * mask * scale


def logit_backward(op: OpOverload, grad: Tensor, self: Tensor, eps: float | None) -> Tensor:
    x = self if eps is None else self.clamp(eps, 1 - eps)
    return (grad if eps is None else grad.where(x == self, 0)) / (x * (1 - x))


def silu_backward(op: OpOverload, grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


_POWER = BEYOND_GRADIENT | Taken.AUTOGRAD_OVER_REVERSE

RULES = {
    aten.glu.default: differentiate_as(glu, Taken.OVER_FORWARD),
    aten.hardsigmoid.default: differentiate_as(hardsigmoid, SECOND_ORDER),
    aten.hardsigmoid_.default: differentiate_as(
        in_place(aten.hardsigmoid.default, hardsigmoid), SECOND_ORDER
    ),
    aten.logaddexp.default: differentiate_as(logaddexp, SECOND_ORDER),
    aten.logaddexp2.default: differentiate_as(logaddexp, SECOND_ORDER),
    aten.logit.default: differentiate_as(logit, SECOND_ORDER),
    aten.logit_.default: differentiate_as(in_place(aten.logit.default, logit), SECOND_ORDER),
    aten.mish.default: differentiate_as(mish, SECOND_ORDER),
    aten.mish_.default: differentiate_as(in_place(aten.mish.default, mish), SECOND_ORDER),
    aten.sinc.default: differentiate_as(sinc, SECOND_ORDER, "has_zero"),
    aten.sinc_.default: differentiate_as(
        in_place(aten.sinc.default, sinc), SECOND_ORDER, "has_zero"
    ),
    aten.pow.Tensor_Tensor: differentiate_as(power, _POWER, "unusual_power"),
    aten.pow_.Tensor: differentiate_as(
        in_place(aten.pow.Tensor_Tensor, power), _POWER, "unusual_power"
    ),
    **dict.fromkeys(
        [aten.pow.Tensor_Scalar, aten.pow.Scalar, aten.rsub.Scalar],
        differentiate_as(as_complex, Taken.FORWARD, "real_tangent_among_complex"),
    ),
    **dict.fromkeys(
        overloads("_foreach_pow", "List", "Scalar", "ScalarList", "ScalarAndTensor"),
        differentiate_as(each_power, BEYOND_GRADIENT),
    ),
    **dict.fromkeys(
        overloads("_foreach_pow_", "List", "Scalar", "ScalarList"),
        differentiate_as(each_power_, BEYOND_GRADIENT),
    ),
    **dict.fromkeys(_SLOPES, differentiate_as(by_slope, Taken.FORWARD)),
    # A second derivative meets these backward ops, which have no forward mode, under no_grad.
    aten.logit_backward.default: differentiate_as(logit_backward, Taken.FORWARD),
    aten.native_dropout_backward.default: differentiate_as(dropout_backward, Taken.FORWARD),
    aten.silu_backward.default: differentiate_as(silu_backward, Taken.FORWARD),
}
