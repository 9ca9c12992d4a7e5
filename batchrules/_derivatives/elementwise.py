"""Derivatives of ops that work element by element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import (
    Taken,
    declining_own_calls,
    differentiate_as,
)
from batchrules._core.tables import aten, overloads
from batchrules._core.transforms import make_dual, unpack_dual
from batchrules._derivatives._parts import (
    BEYOND_GRADIENT,
    SECOND_ORDER,
    formula,
    highest_order,
    holds_everywhere,
    in_place,
    is_fixed,
    is_only_reverse,
    safe_exponent,
    unless,
    widened,
    with_tangent,
)


def hardsigmoid(self: Tensor) -> Tensor:
    return aten.hardtanh.default(self + 3, 0, 6) / 6


def glu_formula(self: Tensor, dim: int) -> Tensor:
    values, gates = self.chunk(2, dim)
    return values * gates.sigmoid()


def logaddexp_formula(log_of_base: float, x: Tensor, y: Tensor) -> Tensor:
    """Torch's formula overflows where the two are far apart, and its derivative is then NaN."""
    x, y = x * log_of_base, y * log_of_base
    total = torch.logaddexp(x.detach(), y.detach())
    shares = [(each - total).where(total.isfinite(), 0).exp() for each in (x, y)]
    return (shares[0] + shares[1]).log() / log_of_base


def _are_close(x: Tensor, y: Tensor) -> bool:
    if not y.is_floating_point():
        return False
    reach = min(safe_exponent(x.dtype), safe_exponent(y.dtype))
    return holds_everywhere(lambda gap: gap.abs() < reach, x.detach() - y.detach())


def logaddexp(op: OpOverload, log_of_base: float) -> differentiate_as:
    return unless(_are_close, formula(op, partial(logaddexp_formula, log_of_base), SECOND_ORDER))


def logit(self: Tensor, eps: float | None) -> Tensor:
    """Torch's second derivative is NaN at 0 and 1, even where `eps` makes the result constant."""
    x = self if eps is None else self.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


def logit_tangent(_: Tensor, tangent: Tensor, self: Tensor, eps: float | None) -> Tensor:
    if eps is None:
        return tangent / (self * (1 - self))
    x = self.clamp(eps, 1 - eps)
    return tangent.masked_fill(x != self, 0) / (x * (1 - x))


def _is_far_from_the_ends(self: Tensor, eps: float | None) -> bool:
    least = math.exp(-safe_exponent(self.dtype))
    return is_only_reverse() and holds_everywhere(lambda x: (x > least) & (x < 1), self)


def as_complex(op: OpOverload, *args: Any) -> Any:
    """Torch's tangent of a real argument is computed as its gradient is, with no imaginary part."""
    dtype = torch.promote_types(torch.result_type(*args[:2]), torch.complex32)
    return op(*(x.to(dtype) if isinstance(x, Tensor) else x for x in args))


def power(base: Tensor, exponent: Tensor) -> Any:
    """Torch's formulas put a constant 0 where either is 0. Its derivatives are wrong, or NaN."""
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
    else:  # the tangent would take the logarithm of a negative base, even so
        signs = torch.ones_like(others).where(others >= 0, -1)
        result = (others * signs).pow(exponent) * signs.pow(exponent)
    zeros = base.where(by_products, 0)
    products = sum(((exponent == n) * zeros**n for n in range(1, order + 1)), exponent == 0)
    logs = exponent.where(by_logs, 0) * base.where(by_logs, 1).log()
    result = result.where(~by_products, products.to(result.dtype))
    return result.where(~by_logs, logs.exp().to(result.dtype))


def each_power(bases: Any, exponents: Any) -> Any:
    """Torch's formulas for lists repeat the faults of those for one tensor."""
    count = len(bases if isinstance(bases, list) else exponents)
    lists = [x if isinstance(x, list) else [x] * count for x in (bases, exponents)]
    return list(map(torch.pow, *lists)) if len(lists[1]) == count else NotImplemented


def each_power_(bases: list[Tensor], exponents: Any) -> Any:
    powers = each_power([base.clone() for base in bases], exponents)
    if powers is NotImplemented or not all(
        torch.can_cast(result.dtype, base.dtype) and result.shape == base.shape
        for base, result in zip(bases, powers, strict=True)
    ):
        return NotImplemented  # torch raises
    for base, result in zip(bases, powers, strict=True):
        base.copy_(result)
    return None


def sinc_formula(self: Tensor) -> Tensor:
    """Torch's second derivative at 0 is 0."""
    angles = math.pi * widened(self)
    is_small = angles.abs() < torch.finfo(angles.dtype).eps ** (1 / 8)
    small, large = angles.where(is_small, 0), angles.where(~is_small, 1)
    series = sum((-small.square()) ** n / math.factorial(2 * n + 1) for n in range(1, 5))
    return (large.sin() / large).where(~is_small, series)


def _tangent_of_second(op: OpOverload, slope: Callable[..., Tensor]) -> differentiate_as:
    """For an op with a gradient for its second argument only, and no forward mode."""

    def fn(a: Tensor, dual: Tensor) -> Any:
        if unpack_dual(a).tangent is not None:
            return NotImplemented
        x, tangent = unpack_dual(dual)
        return make_dual(op(a, x), tangent * slope(a, x))

    return differentiate_as(fn, Taken.FORWARD)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return (torch.xlogy(a - 1, x) - x - a.lgamma()).exp()


_SLOPES = {
    aten.igamma.default: _gamma_density,
    aten.igammac.default: lambda a, x: -_gamma_density(a, x),
    aten.special_zeta.default: lambda s, q: -s * torch.special.zeta(s + 1, q),
}


def dropout_gradient(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad * mask * scale


def silu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


def mish(self: Tensor) -> Tensor:
    """Torch's gradient overflows at a large input, and its derivative is then NaN."""
    return self * torch.nn.functional.softplus(self).tanh()


_HARDSIGMOID = differentiate_as(hardsigmoid, SECOND_ORDER)


_MISH = differentiate_as(mish, SECOND_ORDER)


_POWER = differentiate_as(
    declining_own_calls(power), BEYOND_GRADIENT | Taken.AUTOGRAD_OVER_REVERSE, "unusual_power"
)


_SINC = formula(aten.sinc.default, sinc_formula, SECOND_ORDER, "has_zero")


_LOGIT = with_tangent(
    aten.logit.default,
    logit_tangent,
    unless(_is_far_from_the_ends, differentiate_as(logit, SECOND_ORDER)),
)


RULES = {
    aten.hardsigmoid.default: _HARDSIGMOID,
    aten.hardsigmoid_.default: in_place(_HARDSIGMOID),
    aten.logit.default: _LOGIT,
    aten.logit_.default: in_place(_LOGIT),
    aten.sinc.default: _SINC,
    aten.sinc_.default: in_place(_SINC),
    aten.pow.Tensor_Tensor: _POWER,
    aten.pow_.Tensor: in_place(_POWER),
    **{
        op: differentiate_as(partial(as_complex, op), Taken.FORWARD, "real_tangent_among_complex")
        for op in (aten.pow.Tensor_Scalar, aten.pow.Scalar, aten.rsub.Scalar)
    },
    **dict.fromkeys(
        overloads("_foreach_pow", "List", "Scalar", "ScalarList", "ScalarAndTensor"),
        differentiate_as(each_power, BEYOND_GRADIENT),
    ),
    **dict.fromkeys(
        overloads("_foreach_pow_", "List", "Scalar", "ScalarList"),
        differentiate_as(each_power_, BEYOND_GRADIENT),
    ),
    **{op: _tangent_of_second(op, slope) for op, slope in _SLOPES.items()},
    aten.native_dropout_backward.default: differentiate_as(dropout_gradient, Taken.FORWARD),
    # `hessian` meets this one under no_grad.
    aten.silu_backward.default: differentiate_as(silu_gradient, Taken.FORWARD),
    aten.mish.default: _MISH,
    aten.mish_.default: in_place(_MISH),
    aten.glu.default: formula(aten.glu.default, glu_formula, Taken.OVER_FORWARD),
    aten.logaddexp.default: logaddexp(aten.logaddexp.default, 1),
    aten.logaddexp2.default: logaddexp(aten.logaddexp2.default, math.log(2)),
}
