"""The weight of a set of alignments, which is far outside the range of a float.

As on the CPU (csrc/kernels/ctc/arithmetic.h), a weight has a mantissa and a whole exponent, so the
recursion takes no log, and huge scores are summed apart from the others, which they would swallow.
Here one arithmetic serves any input, and no operation has a special case to branch on.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

# The unit of `huge`. With it, a sum of 2^40 float64 scores stays below 2^925.
UNIT = tl.constexpr(2.0**140)
# The `huge` of a NaN or +inf score. It wins every merge, and so reaches the loss.
UNDEFINED = tl.constexpr(2.0**930)
# The `huge` of a weight of 0. It outweighs UNDEFINED, so a NaN on no alignment is ignored.
IMPOSSIBLE = tl.constexpr(-(2.0**980))

LN2 = tl.constexpr(math.log(2))
INF = tl.constexpr(math.inf)
# The series of 2^x. On [-1/2, 1/2], 10 terms are right to 1e-11 and 14 to 1e-17.
SERIES = tl.constexpr(tuple(math.log(2) ** k / math.factorial(k) for k in range(14)))


class Weight(NamedTuple):
    """mantissa * 2^(huge * UNIT + exponent). All four are float64, and the first three finite."""

    huge: tl.tensor
    exponent: tl.tensor
    mantissa: tl.tensor
    slope: tl.tensor  # the derivative of its log along a direction; kept up only if DUAL


class Dual(NamedTuple):
    """A share or a mass, and its derivative along the direction, which is kept up only if DUAL."""

    value: tl.tensor
    slope: tl.tensor


@triton.jit
def nan_like(x: tl.tensor) -> tl.tensor:
    return tl.full(x.shape, float("nan"), x.dtype)


@triton.jit
def one_or_zero(one: tl.tensor) -> Weight:
    zeros = tl.full(one.shape, 0, tl.float64)
    return Weight(tl.where(one, zeros, IMPOSSIBLE), zeros, zeros + 1, zeros)


@triton.jit
def select(first: tl.tensor, a: Weight, b: Weight) -> Weight:
    return Weight(
        tl.where(first, a.huge, b.huge),
        tl.where(first, a.exponent, b.exponent),
        tl.where(first, a.mantissa, b.mantissa),
        tl.where(first, a.slope, b.slope),
    )


@triton.jit
def load_weight(pointer: tl.tensor, mask: tl.tensor, DUAL: tl.constexpr) -> Weight:
    """Zero where the mask is false."""
    exponent = tl.load(pointer + 1, mask, 0)
    return Weight(
        tl.load(pointer, mask, tl.full([], IMPOSSIBLE, tl.float64)),
        exponent,
        tl.load(pointer + 2, mask, 1),
        tl.load(pointer + 3, mask, 0) if DUAL else exponent,
    )


@triton.jit
def store_weight(pointer: tl.tensor, w: Weight, mask: tl.tensor, DUAL: tl.constexpr) -> None:
    for field in tl.static_range(4 if DUAL else 3):
        tl.store(pointer + field, w[field], mask)


@triton.jit
def emission(score: tl.tensor, slope: tl.tensor) -> Weight:
    """exp(score). A float32 score too needs float64: steady frames would all round the same way."""
    TERMS: tl.constexpr = 14 if score.dtype == tl.float64 else 10
    finite = tl.abs(score) < INF
    log2 = tl.where(finite, score, 0).to(tl.float64) * (1 / LN2 / UNIT)
    # With 36 bits each, huge parts add up exactly in any order, so rival alignments still tie.
    leading = (log2.to(tl.int64, bitcast=True) >> 17 << 17).to(tl.float64, bitcast=True)
    huge = tl.where(tl.abs(log2) > 2.0**36 / UNIT, leading, 0)
    rest = tl.where(tl.abs(log2) < 2.0**64 / UNIT, log2 - huge, 0) * UNIT
    exponent = tl.floor(rest + 0.5)
    fraction = rest - exponent
    mantissa = fraction * SERIES[TERMS - 1] + SERIES[TERMS - 2]
    for k in tl.static_range(TERMS - 3, -1, -1):
        mantissa = mantissa * fraction + SERIES[k]
    huge = tl.where(finite, huge, tl.where(score < 0, huge + IMPOSSIBLE, UNDEFINED))
    return Weight(huge, exponent, mantissa, slope.to(tl.float64))


@triton.jit
def times(a: Weight, b: Weight) -> Weight:
    return Weight(
        a.huge + b.huge, a.exponent + b.exponent, a.mantissa * b.mantissa, a.slope + b.slope
    )


@triton.jit
def half_to_the(power: tl.tensor) -> tl.tensor:
    """2^-power for a whole power that is not negative, and 0 from 1023 on."""
    biased = (2.0**52 + 1023) - tl.where(power < 1023, power, 1023)  # a whole number's last bits
    return (biased.to(tl.int64, bitcast=True) << 52).to(tl.float64, bitcast=True)


@triton.jit
def merge(a: Weight, b: Weight, dtype: tl.constexpr, DUAL: tl.constexpr) -> tl.tuple:
    """The sum of two weights, and their share in `dtype`.

    The share is the fraction of the sum that is a's, or minus b's if that is smaller. Holding the
    smaller one keeps its relative accuracy. The share's slope is that of a's fraction.
    """
    gap = (a.huge - b.huge) * UNIT + (a.exponent - b.exponent)
    a_leads = gap >= 0
    scale = half_to_the(tl.abs(gap))
    x = tl.where(a_leads, a.mantissa, a.mantissa * scale)
    y = tl.where(a_leads, b.mantissa * scale, b.mantissa)
    total = x + y
    a_smaller = x < y
    fraction = tl.where(a_smaller, x, y).to(dtype) / total.to(dtype)
    share = tl.where(a_smaller, fraction, fraction * -1.0)  # Triton's -0.0 would be +0.0
    slope, share_slope = a.slope, share
    if DUAL:
        difference = tl.where(fraction == 0, 0, a.slope - b.slope)  # a zero's slope may be NaN
        slope = tl.where(a_smaller, b.slope, a.slope) + share * difference
        share_slope = (fraction * (1 - fraction) * difference).to(dtype)
    huge = tl.where(a_leads, a.huge, b.huge)
    exponent = tl.where(a_leads, a.exponent, b.exponent)
    return Weight(huge, exponent, total, slope), Dual(share, share_slope)


@triton.jit
def split(mass: Dual, share: Dual, DUAL: tl.constexpr) -> tl.tuple:
    """Undoes a merge: the parts of a float64 mass that came from a and from b."""
    signed = share.value.to(tl.float64)
    a_smaller = signed.to(tl.int64, bitcast=True) >= 0
    fraction = tl.abs(signed)
    of_a = tl.where(a_smaller, fraction, 1 - fraction)
    of_b = tl.where(a_smaller, 1 - fraction, fraction)
    a_slope, b_slope = mass.slope, mass.slope
    if DUAL:
        moved = tl.where(mass.value == 0, 0, mass.value * share.slope)
        a_slope, b_slope = mass.slope * of_a + moved, mass.slope * of_b - moved
    return Dual(mass.value * of_a, a_slope), Dual(mass.value * of_b, b_slope)


@triton.jit
def normalised(w: Weight) -> Weight:
    """With the mantissa in [1, 2). A frame multiplies it by between 0.7 and 4.3."""
    bits = w.mantissa.to(tl.int64, bitcast=True)
    power = (bits >> 52) - 1023
    mantissa = (bits - (power << 52)).to(tl.float64, bitcast=True)
    return Weight(w.huge, w.exponent + power.to(tl.int32).to(tl.float64), mantissa, w.slope)


@triton.jit
def sum_of_lanes(w: Weight, DUAL: tl.constexpr) -> Weight:
    huge = tl.max(w.huge)
    exponents = (w.huge - huge) * UNIT + w.exponent
    exponent = tl.max(exponents)
    terms = w.mantissa * half_to_the(exponent - exponents)
    mantissa = tl.sum(terms)
    slope = tl.sum(tl.where(terms == 0, 0, terms * w.slope)) / mantissa if DUAL else mantissa
    return Weight(huge, exponent, mantissa, slope)


@triton.jit
def fraction_of(part: Weight, total: Weight) -> Dual:
    gap = (total.huge - part.huge) * UNIT + (total.exponent - part.exponent)
    mass = part.mantissa * half_to_the(gap) / total.mantissa
    return Dual(mass, tl.where(mass == 0, 0, mass * (part.slope - total.slope)))


@triton.jit
def negative_log(w: Weight) -> tl.tensor:
    loss = 0 - (w.huge * (UNIT * LN2) + (w.exponent * LN2 + tl.log(w.mantissa)))
    return tl.where(w.huge > UNDEFINED / 2, nan_like(loss), loss)  # IMPOSSIBLE overflows to inf
