"""A call of a batchrules::ctc_* op, as the kernels take it.

The kernels see two vmap dims, outer and inner, and get each tensor's stride in both. So what is
shared at up to two levels is not copied. Time on the host is most of a small call's, so what
follows from shapes alone is worked out once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._ops.ctc.problem import MEAN, NONE, Problem
from batchrules._ops.sequence import checks

_OPTION_COUNT = 5  # the arguments that are not tensors
_LARGEST_SIZE = 2**26  # so that small multiples of a frame's or a position's number fit in 32 bits


class Sizes(NamedTuple):
    vmap: tuple[int, ...]
    inners: int
    utterances: int  # in all of vmap's calls
    n: int
    frames: int
    width: int  # the last size of targets
    longest: int  # a guess at the longest target that can be aligned, which only affects speed
    classes: int
    slots: int
    batched: bool
    concatenated: bool
    loss: tuple[int, ...]
    occupancy: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _checked_sizes(
    name: str, tensors: tuple[tuple[torch.Size, torch.dtype], ...], options: tuple[int, ...]
) -> Sizes:
    stand_ins = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in tensors]
    args: tuple[Any, ...] = (*stand_ins, *options)
    checks.check_shapes("ctc_loss", name, args)
    call = Problem(args)
    vmap, width = tuple(call.vmap), call.targets.shape[-1]
    if max(call.frames, width, call.classes) > _LARGEST_SIZE:
        raise RuntimeError(
            f"ctc_loss: T ({call.frames}), S ({width}) or C ({call.classes}) is past the limit of "
            f"{_LARGEST_SIZE} of the Triton kernels"
        )
    # The 1-D target of (T, C) scores may be padded.
    concatenated = call.batched and call.targets.dim() == call.vmap_dims + 1
    return Sizes(
        vmap=vmap,
        inners=vmap[-1] if vmap else 1,
        utterances=math.prod(vmap) * call.n,
        n=call.n,
        frames=call.frames,
        width=width,
        longest=min(width, call.frames, 2 * width // max(call.n, 1) if concatenated else width),
        classes=call.classes,
        slots=call.slots,
        batched=call.batched,
        concatenated=concatenated,
        loss=(*vmap, call.n) if call.batched and call.reduction == NONE else vmap,
        occupancy=call.occupancy_shape,
    )


class Batch:
    """One call, with its shapes checked. The kernels check its labels and lengths."""

    def __init__(self, name: str, args: Sequence[Any]) -> None:
        tensors, options = args[:-_OPTION_COUNT], tuple(args[-_OPTION_COUNT:])
        self.log_probs, self._targets, self._input_lengths, target_lengths = tensors[-4:]
        self.blank, reduction, zero_infinity, stock_gradient, self._dims = options
        device = self.log_probs.device
        for tensor in tensors:
            if tensor.layout != torch.strided:
                checks.check_shapes("ctc_loss", name, args)  # raises
            if tensor.device != device:
                raise RuntimeError(
                    f"ctc_loss: a tensor is on {tensor.device}, but log_probs is on {device}"
                )
        self.sizes = _checked_sizes(name, tuple([(t.shape, t.dtype) for t in tensors]), options)
        self.reduced, self.mean = reduction != NONE, int(reduction == MEAN)
        self.zero_infinity, self.stock_gradient = int(zero_infinity), int(stock_gradient)
        self.target_lengths = self._integers(target_lengths)

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        return self.log_probs.new_empty(shape, dtype=dtype)

    def utterances(self) -> tuple[Any, ...]:
        """The arguments of `find_utterance`, and C."""
        sizes = self.sizes
        tensors = self._integers(self._targets), self._integers(self._input_lengths)
        numbers = sizes.n, sizes.frames, sizes.width, int(sizes.concatenated), sizes.classes
        return *tensors, self.target_lengths, *numbers

    def scores(self, tensor: Tensor) -> tuple[Any, ...]:
        """Returns a tensor like log_probs, and its outer, inner, frame and utterance stride."""
        tensor, outer, inner, rest = self._strided(self._dense(tensor, 1))
        return tensor, outer, inner, rest[0], rest[1] if self.sizes.batched else 0

    def occupancy(self, tensor: Tensor) -> tuple[Any, ...]:
        """A tensor, and its outer and inner stride."""
        return self._strided(self._dense(tensor, 3))[:3]

    def entries(self, tensor: Tensor) -> tuple[Any, ...]:
        """Returns a tensor shaped as a loss, and its outer, inner and utterance stride."""
        tensor, outer, inner, rest = self._strided(tensor)
        return tensor, outer, inner, rest[0] if rest else 0

    def _integers(self, tensor: Tensor) -> Tensor:
        """Contiguous int64, with a row for each of vmap's calls."""
        if self._dims and tensor.shape[: self._dims] != self.sizes.vmap:
            tensor = self._expanded(tensor)
        if tensor.dtype != torch.long:
            return tensor.to(torch.long, memory_format=torch.contiguous_format)
        return tensor.contiguous()

    def _expanded(self, tensor: Tensor) -> Tensor:
        return tensor.expand(*self.sizes.vmap, *tensor.shape[self._dims :])

    def _dense(self, tensor: Tensor, dims: int) -> Tensor:
        """Makes the last `dims` dims contiguous. A vmap dim that is only expanded is not copied."""
        if tensor.is_contiguous() or (dims == 1 and tensor.stride(-1) == 1):
            return tensor
        for dim in range(self._dims):
            if tensor.stride(dim) == 0:
                tensor = tensor.narrow(dim, 0, 1)
        return tensor.contiguous()

    def _strided(self, tensor: Tensor) -> tuple[Tensor, int, int, tuple[int, ...]]:
        dims = self._dims
        if not dims:
            return tensor, 0, 0, tensor.stride()
        if dims > 2:
            tensor, dims = self._expanded(tensor).flatten(0, dims - 2), 2
        shape, strides = tensor.shape, tensor.stride()
        outer = strides[0] if dims == 2 and shape[0] != 1 else 0
        inner = strides[dims - 1] if shape[dims - 1] != 1 else 0
        return tensor, outer, inner, strides[dims:]
