"""The kernels that take all frames at once. Each entry of a result has one writer: no atomics."""

import triton
import triton.language as tl

from batchrules._ops.ctc.triton_ops.launches import Kernel
from batchrules._ops.ctc.triton_ops.utterances import Utterance, find_utterance, read_label
from batchrules._ops.ctc.triton_ops.weights import INF, nan_like

# A tile of `collect`, and how many positions it adds at once.
FRAMES = tl.constexpr(32)
SLOTS = tl.constexpr(32)
POSITIONS = tl.constexpr(32)

# The threads of `differentiate`, and how many frames they take at once.
CLASSES = tl.constexpr(128)
GROUP = tl.constexpr(8)

NOWHERE = tl.constexpr(2**31 - 1)


@Kernel
def collect(
    occupancy: tl.tensor, table: tl.tensor, planes: tl.int64,
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    N: tl.int64, T: tl.int64, S: tl.int64, concatenated: tl.int64,
    C: tl.int64, blank: tl.int64,
) -> None:  # fmt: skip
    """Fills a tile of the occupancy (csrc/kernels/ctc/kernel.h) from the masses. Its loss is set.

    Where slots stand for positions, the first position of each class gets all of that class's mass.
    A label that equals the blank counts as the blank.
    """
    dtype: tl.constexpr = table.dtype.element_ty
    slots = tl.minimum(S + 1, C)
    frame_tiles = tl.cdiv(T + 1, FRAMES).to(tl.int32)
    slot_tiles = tl.cdiv(slots, SLOTS).to(tl.int32)
    program = tl.program_id(0)
    u = (program // slot_tiles // frame_tiles).to(tl.int64)
    first_frame = program // slot_tiles % frame_tiles * FRAMES
    frame = first_frame + tl.arange(0, FRAMES)[:, None]
    slot = program % slot_tiles * SLOTS + tl.arange(0, SLOTS)
    utterance = find_utterance(u, targets, input_lengths, target_lengths, N, T, S, concatenated)
    occupancy += u * (T + 1) * slots
    finite = tl.abs(tl.load(occupancy + T * slots)) < INF

    result = tl.full([FRAMES, SLOTS], 0, dtype)
    if finite & (first_frame < utterance.frames):
        length, valid = utterance.length, frame < utterance.frames
        row = frame + (frame >= utterance.frames // 2).to(tl.int64)  # the middle frame has two
        rows = table + (utterance.column * (T + 1) + row * (length + 1)) * planes
        by_class = slots == C
        blank_slot = tl.where(by_class, blank, S).to(tl.int32)
        slot_class = tl.where(by_class, slot, read_label(utterance, slot, ~by_class, C))
        slot_class = tl.where(slot_class == blank, -1, slot_class)
        slot_class = tl.where(slot == blank_slot, blank.to(tl.int32), slot_class)
        has_blank = blank_slot // SLOTS == program % slot_tiles

        blanks = tl.full([FRAMES, POSITIONS], 0, dtype)
        repeated = tl.full([POSITIONS, SLOTS], 0, tl.int32)
        first = 0
        while first <= length:
            position = first + tl.arange(0, POSITIONS)
            cells = rows + position[None, :]
            blanks += tl.load(cells, has_blank & valid & (position <= length)[None, :], 0)
            label = tl.load(utterance.labels + position, position < length, -2).to(tl.int32)
            match = (label[:, None] == slot_class[None, :]).to(tl.int32)
            if tl.max(match) != 0:
                masses = tl.load(cells + length + 1, valid & (position < length)[None, :], 0)
                result += tl.dot(masses, match.to(dtype), input_precision="ieee", out_dtype=dtype)
                repeated |= tl.where(position[:, None] < slot[None, :], match, 0)
            first += POSITIONS
        kept = by_class | (slot == blank_slot) | (tl.max(repeated, 0) == 0)
        result = tl.where(kept[None, :], result, 0)
        result += tl.where((slot == blank_slot)[None, :], tl.sum(blanks, 1)[:, None], 0)
    beside_loss = (frame < T) | ((frame == T) & (slot > 0)[None, :])
    tl.store(
        occupancy + frame * slots + slot[None, :], result, beside_loss & (slot < slots)[None, :]
    )


@triton.jit
def first_positions(utterance: Utterance, c: tl.tensor) -> tl.tensor:
    """Where each class first occurs in the target, or NOWHERE."""
    found = tl.full(c.shape, NOWHERE, tl.int32)
    first = 0
    while first < utterance.length:
        position = first + tl.arange(0, 8)[:, None]
        # The labels are only compared, so a bad one does no harm.
        label = tl.load(utterance.labels + position, position < utterance.length, -1).to(tl.int32)
        found = tl.minimum(found, tl.min(tl.where(label == c[None, :], position, NOWHERE), 0))
        first += 8
    return found


@Kernel
def differentiate(
    out: tl.tensor, sharing: tl.int64, span: tl.int64,
    grad: tl.tensor, grad_outer: tl.int64, grad_inner: tl.int64, grad_utterance: tl.int64,
    occupancy: tl.tensor, occupancy_outer: tl.int64, occupancy_inner: tl.int64,
    scores: tl.tensor, scores_outer: tl.int64, scores_inner: tl.int64,
    scores_frame: tl.int64, scores_utterance: tl.int64,
    direction: tl.tensor, direction_outer: tl.int64, direction_inner: tl.int64,
    direction_frame: tl.int64, direction_utterance: tl.int64,
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    N: tl.int64, T: tl.int64, S: tl.int64, concatenated: tl.int64,
    C: tl.int64, blank: tl.int64, inners: tl.int64,
    mean: tl.int64, zero_infinity: tl.int64, stock_gradient: tl.int64,
    OP: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one derivative: `span` frames, and a class for each thread.

    "backward": `out` is (outer, inner, T, N, C), and gets grad times the gradient. If `sharing`
        utterances along the inner dim have the same scores, it gets their sum.
    "hvp": likewise, where `occupancy` holds the occupancy's derivative along the direction.
    "jvp": `out` is (utterances, tiles), and gets the tile's sum of gradient times direction.
    """
    dtype: tl.constexpr = scores.dtype.element_ty
    frame_tiles, class_tiles = tl.cdiv(T, span).to(tl.int32), tl.cdiv(C, CLASSES).to(tl.int32)
    program = tl.program_id(0)
    index = (program // class_tiles // frame_tiles).to(tl.int64)
    call, n = index // N * sharing, index % N
    outer, first_inner = call // inners, call % inners
    first_frame = program // class_tiles % frame_tiles * span.to(tl.int32)
    end_frame = tl.minimum(first_frame + span, T).to(tl.int32)
    classes = program % class_tiles * CLASSES + tl.arange(0, CLASSES)
    c = classes[:, None]
    is_class, slots = c < C, tl.minimum(S + 1, C)
    scores += outer * scores_outer + first_inner * scores_inner + n * scores_utterance
    direction += outer * direction_outer + first_inner * direction_inner + n * direction_utterance
    rows_out = out + (index // N * T * N + n) * C

    sums = tl.full([CLASSES], 0, tl.float64)
    inner = first_inner
    while inner < first_inner + sharing:
        u = (outer * inners + inner) * N + n
        utterance = find_utterance(u, targets, input_lengths, target_lengths, N, T, S, concatenated)
        rows = occupancy + outer * occupancy_outer + inner * occupancy_inner + n * (T + 1) * slots
        loss = tl.load(rows + T * slots)
        counted = tl.minimum(utterance.frames, end_frame)
        counted = tl.where((zero_infinity != 0) & (loss == INF), 0, counted)
        found = classes
        if (slots != C) & (first_frame < counted):
            found = tl.where(classes == blank, S.to(tl.int32), first_positions(utterance, classes))
        slot = found[:, None]
        if OP == "jvp":
            weight = tl.full([], 1, dtype)
        else:
            weight = tl.load(grad + outer * grad_outer + inner * grad_inner + n * grad_utterance)
            weight /= tl.where(mean != 0, N * tl.maximum(utterance.length, 1), 1).to(dtype)
        weight = tl.where(~utterance.bad & (tl.abs(loss) < INF), weight, nan_like(weight))

        # Tiles are (classes, frames): only so does Triton lay the lookup out as it does the rest.
        frame = first_frame
        while frame < (counted if OP == "jvp" else end_frame):
            t = frame + tl.arange(0, GROUP)[None, :]
            valid = is_class & (t < counted)
            has_softmax = valid & (stock_gradient != 0)
            term = tl.exp(tl.load(scores + t * scores_frame + c, has_softmax, -INF))
            along = direction + t * direction_frame + c
            if OP == "hvp":
                term *= tl.load(along, has_softmax, 0)
            term -= tl.load(rows + t * slots + slot, valid & (slot != NOWHERE), 0)
            if OP == "jvp":
                term = tl.where(term == 0, 0, term * tl.load(along, valid, 0))
            term = tl.where(valid, term * weight, 0)
            if OP == "jvp":
                sums += tl.sum(term, 1)
            else:
                cells, inside = rows_out + t * (N * C) + c, is_class & (t < end_frame)
                if inner > first_inner:
                    term += tl.load(cells, inside, 0)
                tl.store(cells, term, inside)
            frame += GROUP
        inner += 1
        if inner < first_inner + sharing:
            tl.debug_barrier()  # Triton may give a cell's next load to another thread
    if OP == "jvp":
        tl.store(out + program, tl.sum(sums))


@Kernel
def reduce(
    out: tl.tensor, terms: tl.int64,
    values: tl.tensor, values_outer: tl.int64, values_inner: tl.int64, values_utterance: tl.int64,
    offset: tl.int64, target_lengths: tl.tensor, N: tl.int64, inners: tl.int64,
    mean: tl.int64, zero_infinity: tl.int64,
) -> None:  # fmt: skip
    """One entry of the loss from the values of `terms` utterances, which is 1 or all N."""
    program = tl.program_id(0).to(tl.int64)
    sums = tl.full([128], 0, tl.float64)
    first = program * terms
    while first < (program + 1) * terms:
        call = first // N
        u = first + tl.arange(0, 128)
        mask = u < (program + 1) * terms
        row = values + offset + call // inners * values_outer + call % inners * values_inner
        value = tl.load(row + (u - call * N) * values_utterance, mask, 0).to(tl.float64)
        length = tl.load(target_lengths + u, mask & (mean != 0), 1)
        value = tl.where((value == INF) & (zero_infinity != 0), 0, value)
        sums += value / tl.maximum(length, 1).to(tl.float64)
        first += 128
    tl.store(out + program, tl.sum(sums) / tl.where(mean != 0, N, 1).to(tl.float64))
