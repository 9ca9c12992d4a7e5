"""`scatter_reduce` and `index_reduce` with "prod", where several factors may be zero.

Torch's backward looks for such zeros, to forbid a second backward. That needs the examples to
agree, and under `torch.func.grad` the second backward silently gives zeros. Its tangent of such
a product is always zero, and `index_reduce` has none.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from batchrules._core import transforms
from batchrules._core.plumbing import Taken, differentiate_as, intercept, only_if
from batchrules._core.tables import aten
from batchrules._derivatives._parts import in_place, variation

Reduction = Callable[[Tensor, Tensor], Tensor]  # of self and the source


def _product(product: Reduction, total: Reduction, *factors: Tensor) -> Tensor:
    """A product whose derivatives are right at zeros. Torch's op sees only the other factors.

    The product of up to three zeros is a polynomial in the sums of their powers (Newton's
    identities). With more zeros, the first three derivatives are all 0.
    """
    others = product(*(x.where(x != 0, 1) for x in factors))
    count = total(*((x == 0).to(x.dtype) for x in factors))
    zeros = [x.where(x == 0, 0) for x in factors]
    p1, p2, p3 = (total(*(x**power for x in zeros)) for power in (1, 2, 3))
    terms: list[Any] = [1, p1, (p1**2 - p2) / 2, (p1**3 - 3 * p1 * p2 + 2 * p3) / 6]
    result = others * sum([(count == n) * term for n, term in enumerate(terms)])
    # The other factors may overflow where the whole product does not.
    return result.where(~result.isnan(), product(*(x.detach() for x in factors)))


def _stock_mishandles_zeros(reduce: str, *factors: Tensor) -> bool:
    """Stock is right, and faster, where no factor is zero."""
    if reduce != "prod" or not factors[1].is_floating_point():
        return False
    if transforms.is_traced() or not all(map(transforms.is_readable, factors)):
        return True
    values = [transforms.unwrap(x)[0] for x in factors]
    with transforms.outside_transforms():
        return not all(x.all() for x in values)


def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Any:
    if not _stock_mishandles_zeros(reduce, self, source):
        return NotImplemented

    def by(how: str) -> Reduction:
        return lambda x, y: x.scatter_reduce(dim, index, y, how, include_self=include_self)

    return _product(by("prod"), by("sum"), self, source)


def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Any:
    if not _stock_mishandles_zeros(reduce, self, source):
        return NotImplemented

    def total(x: Tensor, y: Tensor) -> Tensor:
        return (x if include_self else x.index_fill(dim, index.long(), 0)).index_add(dim, index, y)

    product = lambda x, y: x.index_reduce(dim, index, y, "prod", include_self=include_self)
    return _product(product, total, self, source)


def _in_place(op: OpOverload) -> intercept:
    def fn(self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **how: bool) -> Any:
        if not _stock_mishandles_zeros(reduce, self, source):
            return NotImplemented
        return self.copy_(op(self, dim, index, source, reduce, **how))

    return intercept(fn)


def scatter_reduce_tangent(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Any:
    if reduce != "prod":
        return NotImplemented

    def total(x: Tensor, y: Tensor) -> Tensor:
        return x.scatter_reduce(dim, index, y, "sum", include_self=include_self)

    def product(x: Tensor, y: Tensor) -> Tensor:
        value = x.detach().scatter_reduce(dim, index, y.detach(), reduce, include_self=include_self)
        ratios = (variation(z) / z.detach().where(z.isfinite() & (z != 0), 1) for z in (x, y))
        return value * total(*(ratio.log1p() for ratio in ratios)).exp()

    return _product(product, total, self, source)


def index_reduce_tangent(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    aten.index_reduce.default(self.detach(), dim, index, source.detach(), reduce)  # torch's checks
    shape = [1] * source.dim()
    if shape:
        shape[dim] = index.numel()
    places = index.long().view(shape).expand_as(source)
    return self.scatter_reduce(dim, places, source, reduce, include_self=include_self)


_SCATTER = differentiate_as(scatter_reduce_tangent, Taken.FORWARD)
_INDEX = differentiate_as(index_reduce_tangent, Taken.FORWARD)


_AT_ZEROS = partial(only_if, stock_fails="product_of_zeros")

RULES = {
    aten.scatter_reduce.two: (_AT_ZEROS(intercept(scatter_reduce)), _SCATTER),
    aten.scatter_reduce_.two: (_AT_ZEROS(_in_place(aten.scatter_reduce.two)), in_place(_SCATTER)),
    aten.index_reduce.default: (_AT_ZEROS(intercept(index_reduce)), _INDEX),
    aten.index_reduce_.default: (_AT_ZEROS(_in_place(aten.index_reduce.default)), in_place(_INDEX)),
}
