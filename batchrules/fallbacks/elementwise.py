"""Ops that work element by element."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._control_flow.draws import rrelu_from_draws
from batchrules._core.plumbing import Batched, decompose
from batchrules._core.tables import aten, overloads
from batchrules._core.versions import FILL_READS_STORAGE
from batchrules.fallbacks._composites import composites, under_vmap
from batchrules.fallbacks._generic import leading_dims, pointwise
from batchrules.fallbacks._in_place import check_writable


def copy(op: OpOverload, self: Batched, src: Batched | complex, non_blocking: bool) -> Any:
    if not isinstance(src, Batched):  # functionalize passes on the number in `copy_(3.0)`
        return self.front().clone().copy_(src)  # type: ignore[arg-type]
    if src.rank > self.rank:
        return NotImplemented
    return op(self.front(), src.aligned(self.rank), non_blocking)


def fill(op: OpOverload, self: Batched, value: Batched) -> Any:
    if value.rank:
        return NotImplemented
    filled = value.front(self.rank).expand(-1, *self.shape)
    return filled.to(self.value, memory_format=torch.contiguous_format, copy=True)


def fill_(op: OpOverload, self: Batched, value: Batched) -> Any:
    if value.rank or value.bdim is None:
        return NotImplemented
    check_writable(op, [self, value])
    return self.front().copy_(value.front(self.rank).clone())  # the value may be a part of self


def _filled(self: Tensor, mask: Tensor, value: Tensor) -> Tensor | None:
    """Returns the result in the layout of `self`, or None if the arguments are invalid."""
    if value.dim() or mask.dtype != torch.bool or value.is_complex() > self.is_complex():
        return None
    return torch.where(mask, value.to(self), self)


def masked_fill(self: Tensor, mask: Tensor, value: Tensor) -> Any:
    result = _filled(self, mask, value)
    return NotImplemented if result is None else result.contiguous()


def masked_fill_(self: Tensor, mask: Tensor, value: Tensor) -> Any:
    result = _filled(self, mask, value)
    return NotImplemented if result is None else self.copy_(result)


def rrelu(self: Tensor, lower: float, upper: float, training: bool, generator: Any) -> Any:
    """Stock refuses under vmap, even in eval mode, which draws nothing."""
    if lower > upper:
        return NotImplemented
    if not training:
        return torch.nn.functional.leaky_relu(self, (lower + upper) / 2).contiguous()
    draws = torch.rand(self.shape, generator=generator, dtype=self.dtype, device=self.device)
    return rrelu_from_draws(self, lower, upper, draws)


def rrelu_(self: Tensor, *args: Any) -> Any:
    result = rrelu(self.clone(), *args)
    return result if result is NotImplemented else self.copy_(result)


_POLYNOMIALS = """
    special_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_t
    special_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_u
    special_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_v
    special_chebyshev_polynomial_w special_shifted_chebyshev_polynomial_w
    special_hermite_polynomial_h special_hermite_polynomial_he
    special_laguerre_polynomial_l special_legendre_polynomial_p
"""
_POINTWISE = [
    *overloads(_POLYNOMIALS, "default", "n_scalar", "x_scalar"),
    *overloads("special_airy_ai special_log_ndtr _conj_physical _neg_view zero", "default"),
    *overloads("addcdiv_ addcmul_ conj_physical_ gelu_ heaviside_ hypot_", "default"),
    *overloads("igamma_ igammac_ ldexp_ nextafter_ polygamma_", "default"),
    *overloads("eq_ ne_ ge_ gt_ le_ lt_", "Scalar", "Tensor"),
    *overloads("floor_divide_ fmod_ lerp_ remainder_", "Scalar", "Tensor"),
    *overloads("xlogy_", "Scalar_Other", "Tensor"),
    *overloads("clamp_", "default", "Tensor"),
    aten.div_.Scalar_mode,
    aten.fill.Scalar,
    aten.mish_backward.default,
    aten.pow_.Tensor,
]

RULES = {
    **dict.fromkeys(_POINTWISE, pointwise),
    aten._dirichlet_grad.default: leading_dims,
    aten._standard_gamma_grad.default: leading_dims,
    aten.rrelu_with_noise_backward.default: leading_dims,
    aten.copy.default: copy,
    aten.fill.Tensor: fill,
    **({aten.fill_.Tensor: fill_} if FILL_READS_STORAGE else {}),
    aten.masked_fill.Tensor: decompose(masked_fill),
    aten.masked_fill_.Tensor: decompose(masked_fill_),
    aten.rrelu.default: under_vmap(rrelu),
    aten.rrelu_.default: under_vmap(rrelu_),
    **composites(
        *overloads("chalf conj fix_ isclose negative_ square_", "default"),
        *overloads("greater_ greater_equal_ less_ less_equal_ not_equal_", "Scalar", "Tensor"),
        *overloads("float_power_ subtract_", "Scalar", "Tensor"),
        *overloads("clip_", "default", "Tensor"),
        *overloads("divide_ subtract", "Scalar"),
    ),
}
