"""Each batchrules::ctc_* op as a few launches. csrc/ops/ctc/ops.h says what the ops return."""

import os
from typing import Any

import torch
from torch import Tensor

from batchrules._ops.ctc import problem
from batchrules._ops.ctc.triton_ops import recursion, results
from batchrules._ops.ctc.triton_ops.batch import Batch, Sizes
from batchrules._ops.sequence import checks

# The numbers of threads that a program of the recursion may have. Each is compiled on first use.
BLOCKS = {torch.float32: (32, 128, 256), torch.float64: (128,)}


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _block(sizes: Sizes, dtype: torch.dtype) -> int:
    """The fewest threads that hold a whole target."""
    return next((block for block in BLOCKS[dtype] if block > sizes.longest), BLOCKS[dtype][-1])


def _span(sizes: Sizes) -> int:
    """A tile of `differentiate` takes enough frames to repay its search through the target."""
    return 32 if sizes.slots == sizes.classes else min(sizes.longest // 32 + 1, 8) * 32


def _recurse(
    batch: Batch,
    utterances: tuple[Any, ...],
    losses: tuple[Tensor, int, int],
    planes: int,
    direction: Tensor | None = None,
) -> Tensor:
    """Writes `losses` (a tensor, a stride and an offset), and returns the table of masses."""
    sizes = batch.sizes
    if sizes.concatenated:
        columns = sizes.utterances // sizes.n * (sizes.width + sizes.n)
    else:
        columns = sizes.utterances * (min(sizes.width, sizes.frames) + 1)
    table = batch.empty(columns * (sizes.frames + 1) * planes)
    middles = batch.empty(columns * 16, torch.float64)
    edges = batch.empty(sizes.utterances * (sizes.frames // 2 + 1) * 16, torch.float64)
    work = table, middles, edges, int(planes > 0)
    scores = batch.scores(batch.log_probs)
    along = scores if direction is None else batch.scores(direction)

    block, programs = _block(sizes, table.dtype), 2 * sizes.utterances
    constants = block, direction is not None
    args = *work, *scores, *along, *utterances, batch.blank, sizes.inners
    recursion.advance.launch(programs, args, constants, threads=block)
    recursion.retreat.launch(programs, (*work, *losses, *utterances), constants, threads=block)
    return table


def _reduce(batch: Batch, values: tuple[Any, ...], offset: int, zero_infinity: int) -> Tensor:
    """`values` is a tensor and its outer, inner and utterance stride."""
    sizes = batch.sizes
    out = batch.empty(sizes.loss)
    if count := out.numel():
        args = (
            *(out, sizes.n if batch.reduced else 1, *values, offset, batch.target_lengths),
            *(sizes.n, sizes.inners, batch.mean, zero_infinity),
        )
        results.reduce.launch(count, args)
    return out


def _differentiate(
    batch: Batch,
    op: str,
    out: Tensor,
    sharing: int,
    grad: Tensor | None,
    direction: Tensor | None,
    occupancy: Tensor,
) -> None:
    sizes = batch.sizes
    if programs := sizes.utterances // sharing * _tiles_per_utterance(sizes):
        scores = batch.scores(batch.log_probs)
        args = (
            *(out, sharing, _span(sizes)),
            *((out, 0, 0, 0) if grad is None else batch.entries(grad)),
            *batch.occupancy(occupancy),
            *scores,
            *(scores if direction is None else batch.scores(direction)),
            *(*batch.utterances(), batch.blank, sizes.inners),
            *(batch.mean, batch.zero_infinity, batch.stock_gradient),
        )
        results.differentiate.launch(programs, args, (op,), threads=results.CLASSES.value)


def _tiles_per_utterance(sizes: Sizes) -> int:
    return _tiles(sizes.frames, _span(sizes)) * _tiles(sizes.classes, results.CLASSES.value)


def _loss(batch: Batch) -> Tensor:
    losses = batch.empty((*batch.sizes.vmap, batch.sizes.n))
    if batch.sizes.utterances:
        _recurse(batch, batch.utterances(), (losses, 1, 0), planes=0)
    return _reduce(batch, batch.entries(losses), 0, batch.zero_infinity)


def _occupancy(batch: Batch, direction: Tensor | None = None) -> Tensor:
    """With a direction, all rows but the last hold the occupancy's derivative along it."""
    sizes = batch.sizes
    occupancy = batch.empty(sizes.occupancy)
    if sizes.utterances:
        utterances, planes = batch.utterances(), 2 if direction is None else 4
        losses = occupancy, (sizes.frames + 1) * sizes.slots, sizes.frames * sizes.slots
        table = _recurse(batch, utterances, losses, planes, direction)
        tiles = _tiles(sizes.frames + 1, results.FRAMES.value)
        tiles *= _tiles(sizes.slots, results.SLOTS.value)
        args = occupancy, table, planes, *utterances, batch.blank
        results.collect.launch(sizes.utterances * tiles, args)
    return occupancy


def _forward(batch: Batch, occupancy: Tensor) -> Tensor:
    frames, slots = batch.sizes.frames, batch.sizes.slots
    losses = *batch.occupancy(occupancy), (frames + 1) * slots
    return _reduce(batch, losses, frames * slots, batch.zero_infinity)


def _backward(
    batch: Batch, grad: Tensor, occupancy: Tensor, direction: Tensor | None = None
) -> Tensor:
    sizes, shape = batch.sizes, batch.log_probs.shape
    if not sizes.utterances:
        return batch.log_probs.new_zeros(shape)
    # The kernel sums over the inner vmap dim if log_probs is shared there, and torch over the rest.
    outer_dims = max(len(sizes.vmap) - 1, 0)
    sharing = sizes.inners if sizes.vmap and shape[outer_dims] == 1 else 1
    out = batch.empty((*sizes.vmap[:outer_dims], *shape[outer_dims:]))
    op = "backward" if direction is None else "hvp"
    _differentiate(batch, op, out, sharing, grad, direction, occupancy)
    return out if out.shape == shape else out.sum_to_size(shape)


def _jvp(batch: Batch, direction: Tensor, occupancy: Tensor) -> Tensor:
    sums = batch.empty((*batch.sizes.vmap, batch.sizes.n, _tiles_per_utterance(batch.sizes)))
    _differentiate(batch, "jvp", sums, 1, None, direction, occupancy)
    return _reduce(batch, batch.entries(sums.sum(-1)), 0, zero_infinity=0)


def _hvp(batch: Batch, grad: Tensor, direction: Tensor, occupancy: Tensor) -> Tensor:
    return _backward(batch, grad, _occupancy(batch, direction), direction)


def _run(name: str, op: problem.Kernel, *args: Any) -> Tensor:
    batch, operands = Batch(name, args), args[: -problem.ARGUMENT_COUNT]
    # An op with operands follows one without, which had the same labels and lengths.
    if not operands and os.environ.get("BATCHRULES_CTC_CHECK") == "1":
        checks.check_values("ctc_loss", args)
    with torch.cuda.device_of(batch.log_probs):  # Triton launches on the current one
        return op(batch, *operands)


KERNELS = problem.kernels(_run, _loss, _occupancy, _forward, _backward, _jvp, _hvp)
