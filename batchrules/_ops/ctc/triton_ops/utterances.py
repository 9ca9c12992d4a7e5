"""How a kernel finds and checks its utterance."""

from typing import NamedTuple

import triton
import triton.language as tl


class Utterance(NamedTuple):
    """An utterance whose lengths are out of range is marked bad, and gets T frames and no label."""

    bad: tl.tensor
    frames: tl.tensor
    length: tl.tensor
    labels: tl.tensor  # a pointer; the labels themselves may be anything
    column: tl.tensor  # its first, in a table that gives each utterance a column for each position


@triton.jit
def find_utterance(
    u: tl.tensor,
    targets: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    S: tl.tensor,
    concatenated: tl.tensor,
) -> Utterance:
    """Utterance u is number u % N of vmap's call number u // N. S is the last size of targets."""
    frames, length = tl.load(input_lengths + u), tl.load(target_lengths + u)
    bad = (frames < 0) | (frames > T) | (length < 0) | (length > S)
    start, column = u * S, u * (tl.minimum(S, T) + 1)
    if concatenated != 0:
        call = u // N
        before, total = tl.full([128], 0, tl.int64), tl.full([128], 0, tl.int64)
        first = call * N
        while first < (call + 1) * N:
            other = first + tl.arange(0, 128)
            lengths = tl.load(target_lengths + other, other < (call + 1) * N, 0)
            lengths = tl.where((lengths < 0) | (lengths > S), S + 1, lengths)
            before += tl.where(other < u, lengths, 0)
            total += lengths
            first += 128
        # If the lengths do not add up, no utterance of the call knows where its labels are.
        adds_up = tl.sum(total) == S
        bad |= ~adds_up
        start = call * S + tl.where(adds_up, tl.sum(before), 0)
        column = start + u
    frames, length = tl.where(bad, T, frames), tl.where(bad, 0, length)
    return Utterance(bad, frames.to(tl.int32), length.to(tl.int32), targets + start, column)


@triton.jit
def read_label(
    utterance: Utterance, position: tl.tensor, mask: tl.tensor, C: tl.tensor
) -> tl.tensor:
    """The label as int32, or -1 if it is masked, past the end or not in [0, C)."""
    label = tl.load(utterance.labels + position, mask & (position < utterance.length), -1)
    return tl.where((label >= 0) & (label < C), label, -1).to(tl.int32)


@triton.jit
def has_bad_label(utterance: Utterance, C: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    found = tl.full([BLOCK], 0, tl.int32)
    first = 0
    while first < utterance.length:
        position = first + tl.arange(0, BLOCK)
        counted = position < utterance.length
        found |= (counted & (read_label(utterance, position, counted, C) < 0)).to(tl.int32)
        first += BLOCK
    return tl.max(found) != 0
