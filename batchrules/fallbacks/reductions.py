"""Reductions and scans."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, decompose
from batchrules._core.tables import aten
from batchrules._core.versions import missing_from_stock
from batchrules.fallbacks._bounds import require, require_range
from batchrules.fallbacks._composites import composites
from batchrules.fallbacks._dims import shifted
from batchrules.fallbacks._generic import along_dim, reduction


def assert_async(op: OpOverload, self: Batched, *message: str) -> Any:
    if any(size != 1 for size in self.shape):
        return NotImplemented
    return op(self.value.all(), *message)


def norm(self: Tensor, p: float | None, *, dtype: torch.dtype) -> Tensor:
    return aten.norm.ScalarOpt_dim_dtype(self, p, [], False, dtype=dtype)


def renorm(op: OpOverload, self: Batched, p: float, dim: int, maxnorm: float) -> Any:
    if self.rank < 2:
        return NotImplemented
    dim = shifted(dim, self.rank)
    slices = self.front().movedim(dim, 1)
    scaled = op(slices.flatten(0, 1), p, 0, maxnorm)
    return scaled.reshape(slices.shape).movedim(1, dim).contiguous()


def renorm_(op: OpOverload, self: Batched, p: float, dim: int, maxnorm: float) -> Any:
    if self.rank < 2:
        return NotImplemented
    slices = self.front().movedim(shifted(dim, self.rank), 1)
    contiguous = slices.contiguous()
    op(contiguous.flatten(0, 1), p, 0, maxnorm)
    return slices if contiguous is slices else slices.copy_(contiguous)


def segments(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Batches segment_reduce and its backward. The last positional tensor of each is the data."""
    *tensors, reduce = args
    data = tensors[-1]
    if not data.rank:
        return NotImplemented
    kwargs = {k: v.front().contiguous() if isinstance(v, Batched) else v for k, v in kwargs.items()}
    axis = kwargs["axis"] = shifted(kwargs["axis"], data.rank)
    # The kernel trusts its bounds, and past an example's end lies the next example.
    if (offsets := kwargs["offsets"]) is not None:
        require_range(Batched(offsets, 0), 0, data.shape[axis - 1] + 1, "segment_reduce: offsets")
    elif (lengths := kwargs["lengths"]) is not None and kwargs.get("unsafe", True):
        inside = (lengths >= 0) & (lengths.cumsum(-1) <= data.shape[axis - 1])
        demand = "its segment must lie inside data"
        require(inside, Batched(lengths, 0), "segment_reduce: lengths", demand, RuntimeError)
    # The kernel divides by the number of rows. The empty-batch stage serves only the backward op,
    # because its dummy lengths would fail the forward op's check that they sum to the data's size.
    if data.batch_size == 0:
        count = lengths.shape[-1] if offsets is None else offsets.shape[-1] - 1
        return data.value.new_empty(0, *data.shape[: axis - 1], count, *data.shape[axis:])
    return op(*(tensor.front().contiguous() for tensor in tensors), reduce, **kwargs)


def count_nonzero(self: Tensor, dim: int | None) -> Tensor:
    return torch.count_nonzero(self, () if dim is None else (dim,))


RULES = {
    aten.cumprod_.default: along_dim,
    aten.cumsum_.default: along_dim,
    aten.glu_backward_jvp.default: along_dim,
    aten.glu_jvp.default: along_dim,
    aten.hash_tensor.default: reduction,
    aten.linalg__powsum.default: reduction,
    aten.norm.ScalarOpt_dim_dtype: reduction,
    aten.norm.ScalarOpt_dtype: decompose(norm),
    aten._assert_async.default: assert_async,
    aten._assert_async.msg: assert_async,
    aten.renorm.default: renorm,
    aten.renorm_.default: renorm_,
    aten.segment_reduce.default: segments,
    aten._segment_reduce_backward.default: segments,
    **missing_from_stock({aten.count_nonzero.default: decompose(count_nonzero)}),
    **composites(
        aten.nanquantile.default,
        aten.nanquantile.scalar,
        aten.quantile.default,
        aten.quantile.scalar,
    ),
}
