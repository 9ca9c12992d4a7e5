"""`scatter_reduce` and `index_reduce` with "prod", where several factors may be zero.

Torch's backward looks for such zeros, to forbid a second backward. That needs the examples to
agree, and under `torch.func.grad` the second backward silently gives zeros. Its tangent of such
a product is always zero, and `index_reduce` has none.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Taken, differentiate_as, intercept, only_if
from batchrules._core.tables import aten
from batchrules._derivatives._formulas import constant, holds_everywhere, in_place, variation
from batchrules._derivatives._orders import is_only_reverse


def scattered_product(
    self: Tensor, dim: int, index: Tensor, source: Tensor, include_self: bool
) -> Tensor:
    """Computes `scatter_reduce` with "prod", and takes its derivatives from scattered sums.

    The factors that are not zero go through logarithms. The product of up to three zeros is a
    polynomial in the sums of their powers (Newton's identities). With more zeros, the first three
    derivatives are all 0.
    """

    def reduced(how: str, start: Tensor, terms: Tensor) -> Tensor:
        return start.scatter_reduce(dim, index, terms, how, include_self=include_self)

    factors = self, source
    nonzeros = [x.where(x != 0, 1) for x in factors]
    logs = ((variation(x) / x.detach().where(x.isfinite(), 1)).log1p() for x in nonzeros)
    others = reduced("prod", *(x.detach() for x in nonzeros)) * reduced("sum", *logs).exp()
    count = reduced("sum", *((x == 0).to(x.dtype) for x in factors))
    zeros = [x.where(x == 0, 0) for x in factors]
    p1, p2, p3 = (reduced("sum", *(x**power for x in zeros)) for power in (1, 2, 3))
    terms: list[Any] = [1, p1, (p1**2 - p2) / 2, (p1**3 - 3 * p1 * p2 + 2 * p3) / 6]
    result = others * sum([(count == n) * term for n, term in enumerate(terms)])
    # The other factors may overflow where the whole product does not.
    return result.where(~result.isnan(), reduced("prod", self.detach(), source.detach()))


def scatter_reduce(
    op: OpOverload, self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **how: bool
) -> Any:
    if reduce != "prod" or not (self.is_floating_point() or self.is_complex()):
        return NotImplemented
    can_decline = self.is_cpu and is_only_reverse()
    if can_decline and all(holds_everywhere(Tensor.all, x) for x in (self, source)):
        return NotImplemented  # torch's gradient is right where no factor is zero
    return scattered_product(self, dim, index, source, **how)


def index_reduce(
    op: OpOverload, self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **how: bool
) -> Tensor:
    constant(op, self, dim, index, source, reduce, **how)  # torch checks the arguments
    shape = [1] * source.dim()
    if shape:
        shape[dim] = index.numel()
    return self.scatter_reduce(
        dim, index.long().view(shape).expand_as(source), source, reduce, **how
    )


_RULES = {
    aten.scatter_reduce.two: scatter_reduce,
    aten.scatter_reduce_.two: in_place(aten.scatter_reduce.two, scatter_reduce),
    aten.index_reduce.default: index_reduce,
    aten.index_reduce_.default: in_place(aten.index_reduce.default, index_reduce),
}

# `differentiate_as` never meets a first gradient, which under vmap needs the rule too.
RULES = {
    op: (
        only_if(intercept(partial(rule, op)), stock_fails="product_of_zeros"),
        differentiate_as(rule, Taken.FORWARD),
    )
    for op, rule in _RULES.items()
}
