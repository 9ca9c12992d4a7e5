"""The kernels that take all frames at once. Each entry of a result has one writer: no atomics."""

import triton
import triton.language as tl

from batchrules._ops.ctc.triton_ops.utterances import Utterance, find_utterance, kernel
from batchrules._ops.ctc.triton_ops.weights import INF, nan_like

# The sizes of a program's tile, and how many labels it looks at together.
FRAMES = tl.constexpr(32)
SLOTS = tl.constexpr(32)
CLASSES = tl.constexpr(64)
POSITIONS = tl.constexpr(32)


# fmt: off
@kernel
def collect(
    occupancy: tl.tensor, table: tl.tensor, planes: tl.int64,
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    N: tl.int64, T: tl.int64, S: tl.int64, concatenated: tl.int64,
    C: tl.int64, blank: tl.int64,
) -> None:
    # fmt: on
    """Fills a tile of the occupancy (csrc/kernels/ctc/kernel.h) from the masses. Its loss is set.

    Where slots stand for positions, the first position of each class gets all of that class's mass.
    """
    dtype: tl.constexpr = table.dtype.element_ty
    slots = tl.minimum(S + 1, C)
    frame_tiles, slot_tiles = tl.cdiv(T + 1, FRAMES), tl.cdiv(slots, SLOTS)
    program = tl.program_id(0).to(tl.int64)
    u = program // slot_tiles // frame_tiles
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
        label_of_slot = tl.load(utterance.labels + slot, ~by_class & (slot < length), -1)
        slot_class = tl.where(by_class, slot, label_of_slot)
        blank_slot = tl.where(by_class, blank, slots - 1)
        has_blank = blank_slot // SLOTS == program % slot_tiles

        blanks = tl.full([FRAMES, POSITIONS], 0, dtype)
        repeated = tl.full([POSITIONS, SLOTS], 0, tl.int32)
        first = tl.full([], 0, tl.int64)
        while first <= length:
            position = first + tl.arange(0, POSITIONS)
            cells = rows + position[None, :]
            blanks += tl.load(cells, has_blank & valid & (position <= length)[None, :], 0)
            label = tl.load(utterance.labels + position, position < length, -2)
            match = (label[:, None] == slot_class[None, :]).to(tl.int32)
            if tl.max(match) != 0:
                masses = tl.load(cells + length + 1, valid & (position < length)[None, :], 0)
                result += tl.dot(masses, match.to(dtype), input_precision="ieee", out_dtype=dtype)
                repeated |= tl.where(position[:, None] < slot[None, :], match, 0)
            first += POSITIONS
        result = tl.where((by_class | (tl.max(repeated, 0) == 0))[None, :], result, 0)
        result += tl.where((slot == blank_slot)[None, :], tl.sum(blanks, 1)[:, None], 0)
    beside_loss = (frame < T) | ((frame == T) & (slot > 0)[None, :])
    tl.store(occupancy + frame * slots + slot[None, :], result, beside_loss & (slot < slots)[None, :])


@triton.jit
def read_by_class(
    rows: tl.tensor,
    valid: tl.tensor,
    first_class: tl.tensor,
    utterance: Utterance,
    slots: tl.tensor,
    C: tl.tensor,
    blank: tl.tensor,
) -> tl.tensor:
    """A tile of the occupancy by class. Labels are only compared, so a bad one does no harm."""
    c = first_class + tl.arange(0, CLASSES)
    if slots == C:
        result = tl.load(rows + c[None, :], valid & (c < C)[None, :], 0)
    else:
        NONE: tl.constexpr = 2**31 - 1
        earliest = tl.full([POSITIONS, CLASSES], NONE, tl.int32)
        first = 0
        while first < utterance.length:
            position = first + tl.arange(0, POSITIONS)
            label = tl.load(utterance.labels + position, position < utterance.length, -1)
            match = (label - first_class).to(tl.int32)[:, None] == tl.arange(0, CLASSES)[None, :]
            earliest = tl.minimum(earliest, tl.where(match, position[:, None], NONE))
            first += POSITIONS
        slot = tl.min(earliest, 0)[None, :]
        result = tl.load(rows + slot, valid & (slot != NONE), 0)
        if (blank >= first_class) & (blank < first_class + CLASSES):
            result += tl.where((c == blank)[None, :], tl.load(rows + slots - 1, valid, 0), 0)
    return result


# fmt: off
@kernel
def differentiate(
    out: tl.tensor, sharing: tl.int64,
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
) -> None:
    # fmt: on
    """A tile of frames and classes of one derivative.

    "backward": `out` is (outer, inner, T, N, C), and gets grad times the gradient. If `sharing`
        utterances along the inner dim have the same scores, it gets their sum.
    "hvp": likewise, where `occupancy` holds the occupancy's derivative along the direction.
    "jvp": `out` is (utterances, tiles), and gets the tile's sum of gradient times direction.
    """
    dtype: tl.constexpr = scores.dtype.element_ty
    frame_tiles, class_tiles = tl.cdiv(T, FRAMES), tl.cdiv(C, CLASSES)
    program = tl.program_id(0).to(tl.int64)
    index = program // class_tiles // frame_tiles
    call, n = index // N * sharing, index % N
    outer, inner = call // inners, call % inners
    frame = program // class_tiles % frame_tiles * FRAMES + tl.arange(0, FRAMES)[:, None]
    first_class = program % class_tiles * CLASSES
    c = first_class + tl.arange(0, CLASSES)[None, :]
    slots = tl.minimum(S + 1, C)
    scores += outer * scores_outer + inner * scores_inner + n * scores_utterance
    direction += outer * direction_outer + inner * direction_inner + n * direction_utterance

    result = tl.full([FRAMES, CLASSES], 0, dtype)
    end = inner + sharing
    while inner < end:
        u = (outer * inners + inner) * N + n
        utterance = find_utterance(u, targets, input_lengths, target_lengths, N, T, S, concatenated)
        own = occupancy + outer * occupancy_outer + inner * occupancy_inner + n * (T + 1) * slots
        loss = tl.load(own + T * slots)
        valid = (frame < utterance.frames) & ((zero_infinity == 0) | (loss != INF))
        inside = valid & (c < C)

        score = tl.load(scores + frame * scores_frame + c, inside & (stock_gradient != 0), -INF)
        rows = own + frame * slots
        occupied = read_by_class(rows, valid, first_class, utterance, slots, C, blank)
        term = tl.exp(score)
        along = direction + frame * direction_frame + c
        if OP == "hvp":
            term *= tl.load(along, inside & (stock_gradient != 0), 0)
        term -= occupied
        if OP == "jvp":
            term *= tl.load(along, inside & (term != 0), 0)
        else:
            weight = tl.load(grad + outer * grad_outer + inner * grad_inner + n * grad_utterance)
            divisor = tl.where(mean != 0, N * tl.maximum(utterance.length, 1), 1)
            term *= (weight.to(tl.float64) / divisor.to(tl.float64)).to(dtype)
        term = tl.where(~utterance.bad & (tl.abs(loss) < INF), term, nan_like(loss))
        result += tl.where(inside, term, 0)
        inner += 1

    if OP == "jvp":
        tl.store(out + program, tl.sum(result.to(tl.float64)))
    else:
        tl.store(out + ((index // N * T + frame) * N + n) * C + c, result, (frame < T) & (c < C))


# fmt: off
@kernel
def reduce(
    out: tl.tensor, terms: tl.int64,
    values: tl.tensor, values_outer: tl.int64, values_inner: tl.int64, values_utterance: tl.int64,
    offset: tl.int64, target_lengths: tl.tensor, N: tl.int64, inners: tl.int64,
    mean: tl.int64, zero_infinity: tl.int64,
) -> None:
    # fmt: on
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
