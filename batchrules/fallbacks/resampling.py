"""Interpolation, and sampling on a grid."""

from functools import partial
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from batchrules._core import versions
from batchrules._core.plumbing import Batched, Entry, decompose
from batchrules._core.tables import aten
from batchrules.fallbacks._composites import composites
from batchrules.fallbacks._dims import fold, unfold
from batchrules.fallbacks._generic import fold_into_dim0


def _folded_size(arg: Batched, size: list[int]) -> list[int]:
    return [arg.batch_size * size[0], *size[1:]]


def upsample_backward(
    op: OpOverload, grad: Batched, output_size: list[int], input_size: list[int], *options: Any
) -> Tensor:
    return unfold(op(fold(grad), output_size, _folded_size(grad, input_size), *options), grad)


def affine_grid(op: OpOverload, arg: Batched, size: list[int], align_corners: bool) -> Tensor:
    """`arg` holds the matrices in the forward op, and the grid's gradient in the backward op."""
    return unfold(op(fold(arg), _folded_size(arg, size), align_corners), arg)


def grid_sample(op: OpOverload, x: Batched, grid: Batched, *options: Any) -> Any:
    """Stock takes the wrong batch size if the two batch dims differ."""
    if x.bdim is None or grid.bdim is None:
        return NotImplemented
    return fold_into_dim0(op, x, grid, *options)


def grid_sample_backward(op: OpOverload, *args: Any) -> Any:
    *rest, wanted = args
    return NotImplemented if wanted[0] else (None, op(*rest, [True, True])[1])


_LOOPED_BY_STOCK = [*(f"_upsample_nearest_exact{d}d" for d in (1, 2, 3)), "_upsample_lanczos2d_aa"]

RULES: dict[OpOverload, Entry] = {
    aten.affine_grid_generator.default: affine_grid,
    aten.affine_grid_generator_backward.default: affine_grid,
    aten.cudnn_grid_sampler.default: grid_sample,
    aten.grid_sampler_2d.default: grid_sample,
    aten.grid_sampler_3d.default: grid_sample,
}
if versions.GRID_BACKWARD_NEEDS_IMAGE:
    for _op in aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default:
        RULES[_op] = decompose(partial(grid_sample_backward, _op))
for _name in _LOOPED_BY_STOCK:
    RULES |= composites(getattr(aten, _name).vec)
    RULES[getattr(aten, _name).default] = fold_into_dim0
    RULES[getattr(aten, f"{_name}_backward").default] = upsample_backward
