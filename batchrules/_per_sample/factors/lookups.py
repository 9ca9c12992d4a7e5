"""Arithmetic on lookups: (examples, T) indices into a table, and (examples, T, n) rows to add.

On the CPU each is one loop of csrc/kernels/lookups.cpp. As torch ops they would take a table model
half as long as its whole backward pass.
"""

import ctypes
from ctypes import c_bool, c_int64, c_void_p

import torch
from torch import Tensor

from batchrules._core import native
from batchrules._per_sample.arithmetic import squared_norms


def merged(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds up the rows of an example that have one index, and leaves zeros in the others.

    Returns the new indices and values, and each example's squared norm in float64.
    """
    indices, values = indices.contiguous(), values.contiguous()
    if _is_native(indices, values):
        rows, squares = torch.empty_like(values), values.new_empty(len(values), dtype=torch.double)
        _merge(_described(indices, values), rows.data_ptr(), squares.data_ptr())
        return indices, rows, squares
    in_order = indices.sort().values
    starts = torch.arange(len(indices), device=indices.device)[:, None] * indices.shape[1]
    firsts = (torch.searchsorted(in_order, indices) + starts).flatten()
    rows = values.new_zeros(values.shape)
    rows.flatten(0, 1).index_add_(0, firsts, values.flatten(0, 1))
    return in_order, rows, squared_norms(rows, rows.dtype)


def add_scaled(table: Tensor, indices: Tensor, values: Tensor, scales: Tensor) -> None:
    """Adds each example's rows, times its scale, to the table. All three have one dtype."""
    if _is_native(table, indices, values, scales) and table.stride(1) == 1:
        indices, values, scales = indices.contiguous(), values.contiguous(), scales.contiguous()
        _add(_described(indices, values), scales.data_ptr(), table.data_ptr(), table.stride(0))
    else:
        table.index_add_(0, indices.flatten(), (values * scales[:, None, None]).flatten(0, 1))


def _is_native(*tensors: Tensor) -> bool:
    """Returns whether their memory holds their values, so that the C++ can read it."""
    return all(type(x) is Tensor and x.is_cpu and x.data_ptr() and not x.is_neg() for x in tensors)


class _Lookups(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("examples", "steps", "width")),
        ("is_double", c_bool),
        *((name, c_void_p) for name in ("indices", "values")),
    )


def _described(indices: Tensor, values: Tensor) -> _Lookups:
    is_double = {torch.float: False, torch.double: True}[values.dtype]
    return _Lookups(*values.shape, is_double, indices.data_ptr(), values.data_ptr())


_first = ctypes.POINTER(_Lookups), c_void_p, c_void_p
_merge = native.function("merge_lookups", None, *_first)
_add = native.function("add_lookups", None, *_first, c_int64)
