"""The kernels that go through the frames in turn.

The step is that of csrc/kernels/ctc/step.h: position i holds the blank before label i and label i
itself, `advance` records the share of each merge, and `retreat` sends a mass of 1 back along those
shares. To halve the chain of steps, two programs share an utterance. Side 0 starts at the first
frame. Side 1 starts at the last, with the labels reversed. They meet in the middle frame, where the
products of their weights give the loss and the masses, and each then retreats over its own half.

A thread holds one position. A target with more positions than BLOCK is done block after block,
each through all the steps, and a block leaves the values at its edge in memory for the next.

No two programs write the same address, and neither reads what the other writes in the same launch.
A cell of the table is read, and then overwritten with its mass, by one thread. Only the edges pass
between threads through global memory: a barrier ends each block, and blocks write to two buffers
in turn.

  table    for each utterance, (T + 1, planes, length + 1). Side 0 fills rows from the first on, and
           side 1 from row `frames` back. The planes are the blanks, the labels, and their slopes.
  middles  (columns, side, blank or label, 4): the Weights where the sides meet
  edges    (utterances, side, buffer, T // 2 + 1, 4)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from batchrules._ops.ctc.triton_ops.launches import Kernel
from batchrules._ops.ctc.triton_ops.utterances import (
    Utterance,
    find_utterance,
    has_bad_label,
    read_label,
)
from batchrules._ops.ctc.triton_ops.weights import (
    INF,
    Dual,
    Weight,
    emission,
    fraction_of,
    load_weight,
    merge,
    nan_like,
    negative_log,
    normalised,
    one_or_zero,
    select,
    split,
    store_weight,
    sum_of_lanes,
    times,
)

# A loop does this many steps while the loads for as many more are on their way, so that a step
# need not wait for memory. With slopes, only half as many fit in the registers.
GROUP = tl.constexpr(4)


class Half(NamedTuple):
    """One side's part of an utterance. If it is bad or has too few frames, there is none to do."""

    side: tl.tensor
    frames: tl.tensor
    length: tl.tensor
    steps: tl.tensor  # side 0 takes one more step into the middle frame, and does not emit there
    rows: tl.tensor  # points to the row of step 0
    row_stride: tl.tensor
    middles: tl.tensor  # points to the utterance's
    edges: tl.tensor  # points to this side's
    buffer_size: tl.tensor


@triton.jit
def find_half(
    utterance: Utterance,
    table: tl.tensor,
    middles: tl.tensor,
    edges: tl.tensor,
    T: tl.tensor,
    DUAL: tl.constexpr,
) -> Half:
    PLANES: tl.constexpr = 4 if DUAL else 2
    side = tl.program_id(0) % 2
    idle = utterance.bad | (utterance.length > utterance.frames)
    frames, length = tl.where(idle, 0, utterance.frames), tl.where(idle, 0, utterance.length)
    row_size, buffer_size = PLANES * (length + 1).to(tl.int64), 4 * (T // 2 + 1)
    return Half(
        side,
        frames,
        length,
        tl.where(side == 0, frames // 2 + 1, frames - frames // 2),
        table + utterance.column * (T + 1) * PLANES + side * frames * row_size,
        (1 - 2 * side) * row_size,
        middles + utterance.column * 16,
        edges + 2 * buffer_size * tl.program_id(0),
        buffer_size,
    )


@triton.jit
def read_labels(utterance: Utterance, half: Half, position: tl.tensor, C: tl.tensor) -> tl.tuple:
    """Each position's column in the table, its label, and whether that repeats the one before."""
    labelled = position < half.length
    column = tl.where(labelled & (half.side == 1), half.length - 1 - position, position)
    label = read_label(utterance, column, labelled, C)
    before = read_label(utterance, column + (2 * half.side - 1), labelled & (position > 0), C)
    return column, label, label == before


@triton.jit
def fetch_frames(
    first_step: tl.tensor,
    half: Half,
    scores: tl.tuple,
    direction: tl.tuple,
    readable: tl.tensor,
    edge: tl.tensor,
    has_edge: tl.tensor,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """What a group of steps reads. `scores` and `direction` are (blank, labels, frame stride).

    A step before 0 emits the blank for certain, which leaves the starting weights as they are.
    """
    group: tl.tuple = ()
    for k in tl.static_range(GROUP // 2 if DUAL else GROUP):
        step = first_step + k
        emits = (step >= 0) & (step < half.steps - 1 + half.side)
        frame = tl.where(half.side == 0, step, half.frames - 1 - step)
        blank = tl.load(scores[0] + frame * scores[2], emits, 0)
        label = tl.load(
            scores[1] + frame * scores[2], emits & readable, tl.where(step < 0, -INF, 0.0)
        )
        blank_slope, label_slope = blank, label
        if DUAL:
            blank_slope = tl.load(direction[0] + frame * direction[2], emits, 0)
            label_slope = tl.load(direction[1] + frame * direction[2], emits & readable, 0)
        below = load_weight(edge + 4 * step, has_edge & (step >= 0) & (step < half.steps), DUAL)
        group += ((blank, blank_slope, label, label_slope, below),)
    return group


@triton.jit
def store_cells(
    cells: tl.tensor, half: Half, blank: Dual, label: Dual, mask: tl.tensor, DUAL: tl.constexpr
) -> None:
    plane = half.length + 1
    tl.store(cells, blank.value, mask)
    tl.store(cells + plane, label.value, mask)
    if DUAL:
        tl.store(cells + 2 * plane, blank.slope, mask)
        tl.store(cells + 3 * plane, label.slope, mask)


@Kernel
def advance(
    table: tl.tensor, middles: tl.tensor, edges: tl.tensor, record: tl.int64,
    scores: tl.tensor, scores_outer: tl.int64, scores_inner: tl.int64,
    scores_frame: tl.int64, scores_utterance: tl.int64,
    direction: tl.tensor, direction_outer: tl.int64, direction_inner: tl.int64,
    direction_frame: tl.int64, direction_utterance: tl.int64,
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    N: tl.int64, T: tl.int64, S: tl.int64, concatenated: tl.int64,
    C: tl.int64, blank_class: tl.int64, inners: tl.int64,
    BLOCK: tl.constexpr, DUAL: tl.constexpr,
) -> None:  # fmt: skip
    """Takes one side's weights to the middle frame. With `record`, the table gets their shares."""
    dtype: tl.constexpr = scores.dtype.element_ty
    STEPS: tl.constexpr = GROUP // 2 if DUAL else GROUP
    u = tl.program_id(0).to(tl.int64) // 2
    utterance = find_utterance(u, targets, input_lengths, target_lengths, N, T, S, concatenated)
    half = find_half(utterance, table, middles, edges, T, DUAL)
    outer, inner, n = u // N // inners, u // N % inners, u % N
    scores += outer * scores_outer + inner * scores_inner + n * scores_utterance
    direction += outer * direction_outer + inner * direction_inner + n * direction_utterance
    lane = tl.arange(0, BLOCK)
    lane_below = tl.maximum(lane - 1, 0)

    block = 0
    while block * BLOCK <= half.length:
        position = block * BLOCK + lane
        exists = position <= half.length
        column, label_class, repeats = read_labels(utterance, half, position, C)
        readable = label_class >= 0
        my_scores = scores + blank_class, scores + label_class, scores_frame
        my_direction = direction + blank_class, direction + label_class, direction_frame
        edge_in = half.edges + (block + 1) % 2 * half.buffer_size
        edge_out = half.edges + block % 2 * half.buffer_size + 0 * lane
        hands_on = (lane == BLOCK - 1) & (position < half.length)
        recorded = exists & (record != 0)

        blank, label = one_or_zero(position == 0), one_or_zero(position < 0)
        step = half.steps - tl.cdiv(half.steps, STEPS) * STEPS
        group = fetch_frames(
            step, half, my_scores, my_direction, readable, edge_in, block > 0, DUAL
        )
        while step < half.steps:
            coming = fetch_frames(
                step + STEPS,
                half, my_scores, my_direction, readable, edge_in, block > 0, DUAL,
            )  # fmt: skip
            for k in tl.static_range(STEPS):
                blank_score, blank_slope, label_score, label_slope, edge = group[k]
                edge = Weight(*edge)  # Triton drops the names of a tuple in a tuple
                store_weight(edge_out + 4 * step, label, hands_on & (step >= 0), DUAL)
                below = Weight(
                    tl.gather(label.huge, lane_below, 0),
                    tl.gather(label.exponent, lane_below, 0),
                    tl.gather(label.mantissa, lane_below, 0),
                    tl.gather(label.slope, lane_below, 0) if DUAL else label.slope,
                )
                into_blank, blank_share = merge(select(lane == 0, edge, below), blank, dtype, DUAL)
                entering = select(repeats, blank, into_blank)
                into_label, label_share = merge(label, entering, dtype, DUAL)
                blank = times(into_blank, emission(blank_score, blank_slope))
                label = times(into_label, emission(label_score, label_slope))
                cells = half.rows + step * half.row_stride + column
                store_cells(cells, half, blank_share, label_share, recorded & (step >= 0), DUAL)
                step += 1
            blank, label = normalised(blank), normalised(label)
            group = coming

        middle = half.middles + position * 16 + half.side * 8
        store_weight(middle, blank, exists, DUAL)
        store_weight(middle + 4, label, exists, DUAL)
        tl.debug_barrier()
        block += 1


@triton.jit
def meet(half: Half, position: tl.tensor, DUAL: tl.constexpr) -> tl.tuple:
    """The weight of the alignments that are in each blank and each label at the middle frame."""
    mine = half.middles + position * 16 + half.side * 8
    mirrored = half.middles + (half.length - position) * 16 + (1 - half.side) * 8
    exists, labelled = position <= half.length, position < half.length
    return (
        times(load_weight(mine, exists, DUAL), load_weight(mirrored, exists, DUAL)),
        times(load_weight(mine + 4, labelled, DUAL), load_weight(mirrored - 12, labelled, DUAL)),
    )


@triton.jit
def fetch_shares(
    first_step: tl.tensor,
    half: Half,
    column: tl.tensor,
    edge: tl.tensor,
    has_edge: tl.tensor,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """What a group of steps reads, from `first_step` down."""
    plane = half.length + 1
    group: tl.tuple = ()
    for k in tl.static_range(GROUP // 2 if DUAL else GROUP):
        step = first_step - k
        cells = half.rows + step * half.row_stride + column
        mask, edge_mask = (column < plane) & (step >= 0), has_edge & (step >= 0)
        blank, label = tl.load(cells, mask, 0), tl.load(cells + plane, mask, 0)
        above = tl.load(edge + 4 * step, edge_mask, 0)
        blank_share = Dual(blank, tl.load(cells + 2 * plane, mask, 0) if DUAL else blank)
        label_share = Dual(label, tl.load(cells + 3 * plane, mask, 0) if DUAL else label)
        handed = Dual(above, tl.load(edge + 4 * step + 1, edge_mask, 0) if DUAL else above)
        group += ((blank_share, label_share, handed),)
    return group


@triton.jit
def plus_where(added: tl.tensor, a: Dual, b: Dual) -> Dual:
    return Dual(
        tl.where(added, a.value + b.value, a.value), tl.where(added, a.slope + b.slope, a.slope)
    )


@triton.jit
def send_back(
    utterance: Utterance,
    half: Half,
    total: Weight,
    C: tl.tensor,
    BLOCK: tl.constexpr,
    DUAL: tl.constexpr,
) -> None:
    """Overwrites the first two planes of one side's rows with the masses, or with their slopes."""
    lane = tl.arange(0, BLOCK)
    lane_above = tl.minimum(lane + 1, BLOCK - 1)
    last_block = half.length // BLOCK
    block = last_block
    while block >= 0:
        position = block * BLOCK + lane
        column, _label, repeats = read_labels(utterance, half, position, C)
        edge_in = half.edges + (block + 1) % 2 * half.buffer_size
        edge_out = half.edges + block % 2 * half.buffer_size + 0 * lane
        hands_on = (lane == 0) & (block > 0)

        blank_weight, label_weight = meet(half, position, DUAL)
        blank, label = fraction_of(blank_weight, total), fraction_of(label_weight, total)
        step = half.steps - 1
        group = fetch_shares(step, half, column, edge_in, block < last_block, DUAL)
        while step >= 0:
            coming = fetch_shares(
                step - len(group), half, column, edge_in, block < last_block, DUAL
            )
            for k in tl.static_range(len(group)):
                blank_share, label_share = Dual(*group[k][0]), Dual(*group[k][1])
                edge = Dual(*group[k][2])
                cells = half.rows + step * half.row_stride + column
                mask = (position <= half.length) & (step >= 0)
                tl.store(cells, blank.slope if DUAL else blank.value, mask)
                tl.store(cells + half.length + 1, label.slope if DUAL else label.value, mask)

                stayed, entered = split(label, label_share, DUAL)
                handed, kept = split(plus_where(~repeats, blank, entered), blank_share, DUAL)
                blank = plus_where(repeats, kept, entered)
                tl.store(edge_out + 4 * step, handed.value, hands_on & (step >= 0))
                above = tl.gather(handed.value, lane_above, 0)
                mass = stayed.value + tl.where(lane == BLOCK - 1, edge.value, above)
                slope = stayed.slope
                if DUAL:
                    tl.store(edge_out + 4 * step + 1, handed.slope, hands_on & (step >= 0))
                    above = tl.gather(handed.slope, lane_above, 0)
                    slope += tl.where(lane == BLOCK - 1, edge.slope, above)
                label = Dual(mass, slope)
                step -= 1
            group = coming
        tl.debug_barrier()
        block -= 1


@Kernel
def retreat(
    table: tl.tensor, middles: tl.tensor, edges: tl.tensor, record: tl.int64,
    losses: tl.tensor, loss_stride: tl.int64, loss_offset: tl.int64,
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    N: tl.int64, T: tl.int64, S: tl.int64, concatenated: tl.int64, C: tl.int64,
    BLOCK: tl.constexpr, DUAL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the loss. With `record`, it then turns one side's shares into masses."""
    u = tl.program_id(0).to(tl.int64) // 2
    utterance = find_utterance(u, targets, input_lengths, target_lengths, N, T, S, concatenated)
    half = find_half(utterance, table, middles, edges, T, DUAL)
    lane = tl.arange(0, BLOCK)

    lanes = one_or_zero(lane < 0)
    first = 0
    while first <= half.length:
        blank, label = meet(half, first + lane, DUAL)
        both = merge(blank, label, tl.float64, DUAL)[0]
        lanes = merge(lanes, both, tl.float64, DUAL)[0]
        first += BLOCK
    total = sum_of_lanes(lanes, DUAL)

    loss = tl.where(utterance.length > utterance.frames, INF, negative_log(total))
    loss = tl.where(utterance.bad | has_bad_label(utterance, C, BLOCK), nan_like(loss), loss)
    tl.store(losses + u * loss_stride + loss_offset, loss, half.side == 0)
    if (record != 0) & (tl.abs(loss) < INF):
        send_back(utterance, half, total, C, BLOCK, DUAL)
