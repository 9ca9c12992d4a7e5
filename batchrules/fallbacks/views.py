"""Views, their `*_copy` forms that functionalization emits, and joins."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import Batched, decompose, intercept, only_if
from batchrules._core.tables import aten
from batchrules._core.versions import missing_from_stock
from batchrules.fallbacks._composites import composites, under_vmap
from batchrules.fallbacks._dims import shifted
from batchrules.fallbacks._promotion import result_type


def copy_of(view: Callable[..., Any]) -> decompose:
    def copied(*args: Any) -> Any:
        result = view(*args)
        return _fresh(result) if isinstance(result, Tensor) else [_fresh(each) for each in result]

    return decompose(copied)


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def view_dtype(op: OpOverload, self: Batched, dtype: torch.dtype) -> Any:
    if dtype.itemsize == self.value.itemsize:
        return Batched(op(self.value, dtype), self.bdim)
    if not self.rank:  # the last dim, which changes its length, would be the batch
        raise RuntimeError(
            f"self.dim() cannot be 0 to view {self.value.dtype} as {dtype}, of another size"
        )
    return op(self.front(), dtype)


def squeeze_(self: Tensor) -> Tensor:
    """Stock squeezes a batch of size 1 away too."""
    dims = [dim for dim, size in enumerate(self.shape) if size == 1]
    return self.squeeze_(dims) if dims else self


def chunk_cat(op: OpOverload, tensors: list[Batched], dim: int, num_chunks: int) -> Any:
    if any(not tensor.rank or (dim < 0 and tensor.rank != tensors[0].rank) for tensor in tensors):
        return NotImplemented
    dim = shifted(dim, tensors[0].rank)
    return op([tensor.front() for tensor in tensors], dim, num_chunks)


def fill_diagonal_(self: Tensor, value: float, wrap: bool) -> Any:
    """Torch's own definition wraps rightly only in contiguous memory."""
    if self.dim() < 2 or (self.dim() > 2 and any(size != self.shape[0] for size in self.shape)):
        return NotImplemented
    if wrap and self.dim() == 2:
        # The diagonal starts again after each empty row.
        period = self.shape[1] + 1
        blocks = self.shape[0] // period
        self[: blocks * period].unflatten(0, (blocks, period)).diagonal(0, 1, 2).fill_(value)
        self[blocks * period :].diagonal().fill_(value)
        return self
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


def block_diag(op: OpOverload, tensors: list[Batched]) -> Any:
    if any(tensor.rank > 2 for tensor in tensors):
        return NotImplemented
    dtype = result_type(tensors)
    blocks = [tensor.front(2).to(dtype) for tensor in tensors]
    rows, before, after = [], 0, sum(block.shape[2] for block in blocks)
    for block in blocks:
        after -= block.shape[2]
        rows.append(torch.constant_pad_nd(block, (before, after)))
        before += block.shape[2]
    return torch.cat(rows, 1)


def view_copy_as_dtype(op: OpOverload, self: Batched, dtype: torch.dtype) -> Any:
    if self.rank == 0 and dtype.itemsize != self.value.itemsize:
        return NotImplemented
    return op(_fresh(self.front()), dtype)


def as_strided_(*_: Any) -> Tensor:
    """Stock's loop changes a view of each example, and so returns `self` as it was."""
    raise RuntimeError("vmap cannot change the strides of a batch in place. Use as_strided.")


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
    aten.view_copy.dtype: view_copy_as_dtype,
    aten.unsafe_split_with_sizes.default: copy_of(aten.split_with_sizes.default),
    aten.squeeze_.default: decompose(squeeze_),
    aten.as_strided_.default: decompose(as_strided_),
    # `torch.tensor(x)` ends with this. Stock loops over views of the batch, which refuse it.
    aten.detach_.default: lambda op, x: op(x.value),
    aten.block_diag.default: block_diag,
    aten._chunk_cat.default: chunk_cat,
    aten.pad_sequence.default: under_vmap(pad_sequence),
    aten.fill_diagonal_.default: only_if(intercept(fill_diagonal_), vmapped=True),
    **missing_from_stock(
        {aten.unbind_copy.int: copy_of(torch.unbind), aten.view.dtype: view_dtype}
    ),
    **composites(
        aten.column_stack.default,
        aten.diagflat.default,
        aten.moveaxis.int,
    ),
}
