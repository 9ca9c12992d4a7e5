"""Views, their `*_copy` forms that functionalization emits, and joins. See also csrc/views.cpp."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._plumbing import Batched, decompose
from batchrules.fallbacks._aten import aten
from batchrules.fallbacks._shapes import composites, shifted, under_vmap


def copy_of(view: Callable[..., Any]) -> decompose:
    def copied(*args: Any) -> Any:
        result = view(*args)
        return _fresh(result) if isinstance(result, Tensor) else [_fresh(each) for each in result]

    return decompose(copied)


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def as_strided_scatter(
    op: OpOverload,
    self: Batched,
    src: Batched,
    size: list[int],
    stride: list[int],
    storage_offset: int | None,
) -> Tensor:
    """As with stock's `as_strided`, strides and offset address the first example's memory."""
    base = self.front()
    first = base.storage_offset()
    offset = 0 if storage_offset is None else storage_offset - first
    if offset < 0 and self.bdim is not None and base.stride(0) and first % base.stride(0) == 0:
        offset += first  # whole examples come before this batch, as with vmap's chunk_size
    if base.stride(0) == 0:
        base = _separated(base)
    elif _strays(base, size, stride, offset):  # such strides can only mean a contiguous example
        base = base.contiguous()
    reach, span = _span(size, stride), _span(self.shape, base.stride()[1:])
    if reach and not 0 <= offset <= span - reach:
        raise RuntimeError(
            f"vmap: as_strided_scatter with size {size}, stride {stride} and storage_offset "
            f"{storage_offset} writes outside its example, of shape {list(self.shape)}"
        )
    offset += base.storage_offset()
    return op(base, src.front(), [self.batch_size, *size], [base.stride(0), *stride], offset)


def as_strided(
    op: OpOverload, self: Batched, size: list[int], stride: list[int], storage_offset: int | None
) -> Any:
    """Stock's rule, where that stays inside each example. A copy would lose writes to the view."""
    base = self.front()
    offset = 0 if storage_offset is None else storage_offset - base.storage_offset()
    if len(size) == len(stride) and _strays(base, size, stride, offset):
        raise RuntimeError(
            f"vmap: as_strided with size {size} and stride {stride} would reach other examples, "
            f"as this tensor's strides are {list(base.stride()[1:])}. Call .contiguous() first, "
            "or take the strides from .stride()."
        )
    return NotImplemented


def _strays(batch: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> bool:
    """Whether a view of an example leaves it, in a batch whose examples are interleaved."""
    if batch.is_contiguous():
        return False
    dims = [(n, step) for n, step in zip(batch.shape, batch.stride(), strict=True) if n > 1]
    outer = [step for _, step in dims if step > batch.stride(0)]
    if batch.shape[0] < 2 or batch.stride(0) == 0 or not outer or 0 in size:
        return False
    # Of every `period` elements in memory, the first `run` are the first example's.
    period = math.gcd(*outer)
    inner = sum((n - 1) * step for n, step in dims[1:] if step <= batch.stride(0))
    run = max(batch.stride(0), inner + 1)
    steps = [each % period - (period if each % period >= run else 0) for each in stride]
    moves = [(n - 1) * step for n, step in zip(size, steps, strict=True)]
    low = offset % period + sum(move for move in moves if move < 0)
    high = offset % period + sum(move for move in moves if move > 0)
    return run < period and not 0 <= low <= high < run


def _span(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of memory a view stretches over."""
    if any(each == 0 for each in size):
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))


def _separated(shared: Tensor) -> Tensor:
    """Gives each example memory of its own, with the strides that they shared."""
    size, stride = shared.shape[1:], shared.stride()[1:]
    if 0 in stride:
        return _fresh(shared)
    return shared.new_empty_strided(shared.shape, (_span(size, stride), *stride)).copy_(shared)


def squeeze_(self: Tensor) -> Tensor:
    """Stock squeezes a batch of size 1 away too."""
    dims = [dim for dim, size in enumerate(self.shape) if size == 1]
    return self.squeeze_(dims) if dims else self


def tensor_split(op: OpOverload, self: Batched, cuts: Batched, dim: int) -> Any:
    if cuts.bdim is not None:
        raise RuntimeError(
            "vmap: tensor_split with batched indices or sections would give the examples "
            "differently shaped results. Pass in_dims=None for them."
        )
    return op(self.front(), cuts.value, shifted(dim, self.rank)) if self.rank else NotImplemented


def chunk_cat(op: OpOverload, tensors: list[Batched], dim: int, num_chunks: int) -> Any:
    if any(not tensor.rank or (dim < 0 and tensor.rank != tensors[0].rank) for tensor in tensors):
        return NotImplemented
    dim, size = shifted(dim, tensors[0].rank), tensors[0].batch_size
    if size == 0:  # the op refuses empty tensors
        one = op([t.value.new_zeros(1, *t.shape) for t in tensors], dim, num_chunks)
        return one[:0]
    return op([tensor.front() for tensor in tensors], dim, num_chunks)


def fill_diagonal_(self: Tensor, value: float, wrap: bool) -> Any:
    """Torch's own definition wraps rightly only in contiguous memory."""
    if self.dim() < 2 or (self.dim() > 2 and any(size != self.shape[0] for size in self.shape)):
        return NotImplemented
    if wrap and self.dim() == 2:
        rows, columns = (torch.arange(size, device=self.device) for size in self.shape)
        return self.masked_fill_(rows[:, None] % (self.shape[1] + 1) == columns, value)
    diagonal = self
    while diagonal.dim() > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(value)
    return self


def pad_sequence(sequences: list[Tensor], batch_first: bool, value: float, side: str) -> Any:
    """Torch's own definition writes into one tensor, which is not batched."""
    rests = [sequence.shape[1:] for sequence in sequences if sequence.dim()]
    if side not in ("left", "right") or not rests or rests != rests[:1] * len(sequences):
        return NotImplemented
    longest = max(sequence.shape[0] for sequence in sequences)

    def padded(sequence: Tensor) -> Tensor:
        missing = longest - sequence.shape[0]
        ends = [missing, 0] if side == "left" else [0, missing]
        sequence = sequence.to(sequences[0].dtype)
        return torch.constant_pad_nd(sequence, [0, 0] * (sequence.dim() - 1) + ends, value)

    return torch.stack([padded(sequence) for sequence in sequences], 0 if batch_first else 1)


RULES = {
    aten._conj_copy.default: copy_of(aten._conj.default),
    aten._neg_view_copy.default: copy_of(aten._neg_view.default),
    aten._reshape_alias_copy.default: copy_of(aten._reshape_alias.default),
    aten._reshape_copy.default: copy_of(torch.reshape),
    aten.detach_copy.default: copy_of(torch.detach),
    aten.lift_fresh_copy.default: decompose(_fresh),
    aten.permute_copy.default: copy_of(torch.permute),
    aten.select_copy.int: copy_of(torch.select),
    aten.slice_copy.Tensor: copy_of(aten.slice.Tensor),
    aten.split_copy.Tensor: copy_of(aten.split.Tensor),
    aten.squeeze_copy.default: copy_of(torch.squeeze),
    aten.squeeze_copy.dim: copy_of(torch.squeeze),
    aten.squeeze_copy.dims: copy_of(torch.squeeze),
    aten.t_copy.default: copy_of(torch.t),
    aten.transpose_copy.int: copy_of(torch.transpose),
    aten.unsqueeze_copy.default: copy_of(torch.unsqueeze),
    aten.view_as_complex_copy.default: decompose(lambda x: torch.view_as_complex(_fresh(x))),
    aten.view_as_real_copy.default: copy_of(torch.view_as_real),
    aten.view_copy.dtype: decompose(lambda x, dtype: _fresh(x).view(dtype)),
    aten.unsafe_split_with_sizes.default: copy_of(aten.split_with_sizes.default),
    aten.as_strided.default: as_strided,
    aten.as_strided_scatter.default: as_strided_scatter,
    aten.tensor_split.tensor_indices_or_sections: tensor_split,
    aten.squeeze_.default: decompose(squeeze_),
    aten._chunk_cat.default: chunk_cat,
    aten.pad_sequence.default: under_vmap(pad_sequence),
    aten.fill_diagonal_.default: under_vmap(fill_diagonal_),
    **composites(
        aten.column_stack.default,
        aten.diagflat.default,
        aten.moveaxis.int,
        aten.narrow.Tensor,
    ),
}
