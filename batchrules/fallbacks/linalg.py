"""Linear algebra and distances."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, decompose, only_if
from batchrules._core.schemas import composite_kernel
from batchrules._core.tables import aten
from batchrules._core.transforms import may_need_gradient
from batchrules.fallbacks._composites import composites, under_vmap
from batchrules.fallbacks._generic import matrices

_EXACT = 2  # cdist's compute_mode that takes differences, not a matrix product

# Above this many terms in one example's distances, stock's loop over pdist beats one batched cdist.
# A distance costs at least `_MIN_DISTANCE_TERMS`. See "pdist" in benchmarks/tensor_cases.py.
_MAX_PDIST_TERMS = 4096
_MIN_DISTANCE_TERMS = 8


def accumulate(product: Callable[[Tensor, Tensor], Tensor]) -> decompose:
    """Makes the rule for addmm_ or its kin. With beta=0 the old values are ignored, even NaN."""

    def fn(self: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Any:
        update = product(a, b)
        if update.shape != self.shape:  # addbmm_ would resize it
            raise RuntimeError(
                f"vmap: cannot add a product of shape {list(update.shape)} in place to a tensor "
                f"of shape {list(self.shape)}"
            )
        if update.dtype != self.dtype or self.dtype == torch.bool:
            return NotImplemented
        if not (self.is_floating_point() or self.is_complex()):  # the kernels truncate them
            beta, alpha = (int(x) if isinstance(x, float) else x for x in (beta, alpha))
        if beta == 1:
            return self.add_(update, alpha=alpha)
        return self.copy_(update * alpha if beta == 0 else (self * beta).add(update, alpha=alpha))

    return decompose(fn)


def _summed_bmm(a: Tensor, b: Tensor) -> Tensor:
    products = torch.bmm(a, b)
    return products.sum(0, dtype=products.dtype)


def tensorsolve(a: Tensor, b: Tensor, dims: list[int] | None) -> Tensor:
    return composite_kernel(aten.linalg_tensorsolve.default)(a, b, dims).contiguous()


def lu_unpack(
    op: OpOverload, lu: Batched, pivots: Batched, unpack_data: bool, unpack_pivots: bool
) -> Any:
    """A result that was not asked for is empty, and stock takes its one dim for the batch."""
    if (unpack_data and unpack_pivots) or lu.rank < 2:
        return NotImplemented
    order = pivots.front() if unpack_pivots else lu.value.new_empty(0, dtype=torch.int)
    results = op(lu.front(), order, unpack_data, unpack_pivots)
    wanted = unpack_pivots, unpack_data, unpack_data
    return [Batched(r, 0 if asked else None) for r, asked in zip(results, wanted, strict=True)]


def lu_solve(op: OpOverload, lu: Batched, pivots: Batched, b: Batched, **kwargs: Any) -> Any:
    """Copies the factors, which gives them the strides that the CPU kernel expects.

    It steps between matrices by the stride of the last leading dim, which is arbitrary at size 1.
    """
    if min(lu.rank, b.rank) < 2 or pivots.rank != lu.rank - 1:
        return NotImplemented
    rank = max(lu.rank, b.rank)
    place = Batched.aligned if lu.bdim is None and pivots.bdim is None else Batched.front
    columns, order = (
        each.clone(memory_format=torch.contiguous_format)
        for each in (place(lu, rank).mT, place(pivots, rank - 1))
    )
    return op(columns.mT, order, b.aligned(rank), **kwargs)


def with_tolerances(
    op: OpOverload, self: Batched, *, hermitian: bool, **tolerances: Batched | None
) -> Any:
    """Stock's `pinv` and `matrix_rank` do not align batched tolerances with the matrices."""
    given = {name: tolerance for name, tolerance in tolerances.items() if tolerance is not None}
    if all(t.bdim is None for t in given.values()) or self.rank < 2:
        return NotImplemented
    rank = max(self.rank - 2, *(tolerance.rank for tolerance in given.values()))
    aligned = {name: tolerance.aligned(rank) for name, tolerance in given.items()}
    return op(self.front(rank + 2), hermitian=hermitian, **aligned)


def ldl_solve(op: OpOverload, factors: Batched, pivots: Batched, b: Batched, **kwargs: Any) -> Any:
    if min(factors.rank, b.rank) < 2 or pivots.shape != factors.shape[:-1]:
        return NotImplemented
    rank = max(factors.rank, b.rank)
    ld, rhs = factors.front(rank), b.front(rank)
    # The kernel broadcasts the factors but not their pivots, and would read past the end of those.
    leading = torch.broadcast_tensors(ld[..., :0, :0], rhs[..., :0, :0])[0].shape[:-2]
    order = pivots.front(rank - 1).expand(*leading, -1)
    return op(ld.expand(*leading, -1, -1), order, rhs, **kwargs)


def matrix_rank(op: OpOverload, self: Batched, tolerance: Batched, hermitian: bool) -> Any:
    if self.rank < tolerance.rank + 2:
        return NotImplemented
    return op(self.front(), tolerance.aligned(self.rank - 2), hermitian)


def vander(x: Tensor, columns: int | None, increasing: bool) -> Any:
    if x.dim() != 1 or (columns or 0) < 0:
        return NotImplemented
    columns = x.shape[0] if columns is None else columns
    factors = x[:, None].expand(-1, columns)
    powers = torch.constant_pad_nd(factors[:, 1:].cumprod(1), (min(columns, 1), 0), 1)
    return powers if increasing else powers.flip(1)


def cdist_backward(
    op: OpOverload, grad: Batched, x1: Batched, x2: Batched, p: float, distances: Batched
) -> Tensor:
    """Stock's rule reads one gradient if only `grad` is batched, and returns it for all."""
    rank = max(x1.rank, x2.rank)
    leading = (grad.batch_size, *distances.shape[:-2])
    g, a, b, d = (
        each.front(rank).expand(*leading, -1, -1).contiguous() for each in (grad, x1, x2, distances)
    )
    return op(g, a, b, p, d)


def _pairs(points: Batched) -> Tensor:
    """Returns the indices of the two points of each distance, in pdist's order."""
    return torch.triu_indices(points.shape[0], points.shape[0], 1, device=points.value.device)


def _loop_is_faster(points: Batched) -> bool:
    """The rule's cdist computes each distance twice, which pays only in small examples."""
    count, dims = points.shape
    terms = count * count * max(dims, _MIN_DISTANCE_TERMS)
    return points.value.is_cpu and terms > _MAX_PDIST_TERMS


def pdist(op: OpOverload, self: Batched, p: float) -> Any:
    if self.rank != 2 or self.value.element_size() < 4 or _loop_is_faster(self):
        return NotImplemented
    points, (i, j) = self.front(), _pairs(self)
    distances = aten._cdist_forward.default(points, points, p, _EXACT)
    distances = distances.flatten(1).index_select(1, i * self.shape[0] + j)
    if p not in (0, torch.inf):
        return distances
    # For these norms cdist skips a difference that is NaN, and pdist does not.
    differences = points.detach().index_select(1, i) - points.detach().index_select(1, j)
    return distances.masked_fill(differences.abs().sum(2).isnan(), torch.nan)


def pdist_backward(
    op: OpOverload, grad: Batched, self: Batched, p: float, distances: Batched
) -> Any:
    if _loop_is_faster(self):
        return NotImplemented
    points, (i, j), n = self.front(), _pairs(self), self.shape[0]

    def symmetric(condensed: Batched) -> Tensor:
        zeros = points.new_zeros(self.batch_size, n * n)
        upper = zeros.index_copy(1, i * n + j, condensed.front()).unflatten(1, (n, n))
        return upper + upper.mT

    return aten._cdist_backward.default(symmetric(grad), points, points, p, symmetric(distances))


def euclidean_dist(op: OpOverload, x1: Batched, x2: Batched) -> Tensor:
    """Stock does not align examples of unlike rank, which an inner vmap makes."""
    rank = max(x1.rank, x2.rank)
    return op(x1.aligned(rank), x2.aligned(rank))


def sparse_mm(sparse: Tensor, dense: Tensor) -> Any:
    """The op differs from `mm` only in giving the sparse matrix a sparse gradient."""
    return NotImplemented if may_need_gradient(sparse) else sparse.mm(dense)


def sparse_addmm(self: Tensor, sparse: Tensor, dense: Tensor, *, beta: Any, alpha: Any) -> Any:
    if may_need_gradient(sparse):
        return NotImplemented
    return torch.addmm(self, sparse, dense, beta=beta, alpha=alpha)


RULES = {
    aten._sparse_addmm.default: decompose(sparse_addmm),
    aten._sparse_mm.default: decompose(sparse_mm),
    aten.linalg_lu.default: matrices,
    aten.linalg_matrix_rank.default: matrices,
    aten.linalg_matrix_rank.tol_tensor: matrix_rank,
    aten.linalg_matrix_rank.atol_rtol_tensor: only_if(with_tolerances, any_of=("atol", "rtol")),
    aten.ormqr.default: matrices,
    aten.tril_.default: matrices,
    aten.triu_.default: matrices,
    aten.lu_unpack.default: lu_unpack,
    aten.linalg_lu_solve.default: lu_solve,
    aten.linalg_pinv.atol_rtol_tensor: only_if(with_tolerances, any_of=("atol", "rtol")),
    aten.linalg_ldl_solve.default: ldl_solve,
    aten.linalg_tensorsolve.default: decompose(tensorsolve),
    aten.addbmm_.default: accumulate(_summed_bmm),
    aten.addmm_.default: accumulate(torch.mm),
    aten.addmv_.default: accumulate(torch.mv),
    aten.addr_.default: accumulate(torch.outer),
    aten.baddbmm_.default: accumulate(torch.bmm),
    aten.vander.default: under_vmap(vander),
    aten._euclidean_dist.default: euclidean_dist,
    aten._cdist_backward.default: cdist_backward,
    aten._pdist_forward.default: pdist,
    aten._pdist_backward.default: pdist_backward,
    **composites(
        aten.chain_matmul.default,
        aten.linalg_cond.p_str,
        aten.linalg_pinv.rcond_tensor,
        aten.lu_solve.default,
        aten.pdist.default,
    ),
}
