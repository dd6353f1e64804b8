"""Finds a threshold on a shortlist of scores, by a binary search on their bits.

A shortlist is [depth, LANES], and `sizes` [LANES] says how far each lane has filled its own column, so filling it needs
no prefix sum. Probability mass is summed in integers, as on a CPU, so the order of a sum does not matter.
"""

import triton
import triton.language as tl

from surefoot.kernels.triton.arithmetic import INF

MASS_UNIT = tl.constexpr(2.0**40)  # the integer mass of the highest score
EXACT_BITS = tl.constexpr(31)  # all of a float32 but its sign
BOUND_BITS = tl.constexpr(13)  # the exponent and five bits of the mantissa, which is enough for a bound
_INF_BITS = tl.constexpr(0x7F800000)


@triton.jit
def mass(scores: tl.tensor) -> tl.tensor:
    return (tl.exp(scores) * MASS_UNIT).to(tl.int64)


@triton.jit
def amount_kept(
    shortlist: tl.tensor, sizes: tl.tensor, depth: tl.tensor, threshold: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The count, or with `BY_MASS` the mass, of the shortlisted scores that reach `threshold`."""
    amounts = tl.zeros(sizes.shape, tl.int64 if BY_MASS else tl.int32)
    for level in range(depth):
        scores = tl.load(shortlist + level * sizes.shape[0], level < sizes, -INF)
        amounts += tl.where((scores >= threshold) & (level < sizes), mass(scores) if BY_MASS else 1, 0)
    return tl.sum(amounts)


@triton.jit
def _score_from_bits(magnitude_bits: tl.tensor) -> tl.tensor:
    """The negative float with this magnitude. Bits that would make a NaN give -inf."""
    return -tl.minimum(magnitude_bits, _INF_BITS).to(tl.float32, bitcast=True)


@triton.jit
def find_threshold(
    shortlist: tl.tensor, sizes: tl.tensor, amount: tl.tensor, BY_MASS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The highest threshold that keeps at least `amount` of the shortlist, by count or by mass, or -inf if none does.

    No score is above zero, so the bits of the magnitudes order them. The search fixes the top `BITS` bits and sets the
    rest, so with fewer than `EXACT_BITS` the result is a lower bound.
    """
    depth = tl.max(sizes)
    known_bits = tl.full([], 0, tl.int32)
    unknown_bits = tl.full([], 0x7FFFFFFF, tl.int32)
    for _ in range(BITS):
        unknown_bits = unknown_bits >> 1
        candidate = _score_from_bits(known_bits | unknown_bits)
        is_enough = amount_kept(shortlist, sizes, depth, candidate, BY_MASS) >= amount
        known_bits = tl.where(is_enough, known_bits, known_bits | (unknown_bits + 1))
    return _score_from_bits(known_bits | unknown_bits)
