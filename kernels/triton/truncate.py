"""Temperature, min-p, top-k and top-p, without sorting.

Each filter is a threshold on the score. A row is handled in four steps:

1. The lanes' maxima give a lower bound on the threshold.
2. One pass copies the few scores that reach the bound to a shortlist.
3. A binary search on the shortlisted scores' bits finds the exact threshold.
4. A last pass sets every score below the threshold to -inf.

A shortlist is [depth, LANES], and `sizes` [LANES] says how far each lane has filled its own column, so filling it needs
no prefix sum. Probability mass is summed in integers, as on a CPU.
"""

import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, lane_maxima, program_id64
from surefoot.kernels.triton.launch import ceil_div, launch, row_options

_MASS_UNIT = tl.constexpr(2.0**40)  # the integer mass of the highest score
_INF_BITS = tl.constexpr(0x7F800000)
_EXACT_BITS = tl.constexpr(31)  # all of a float32 but its sign
_BOUND_BITS = tl.constexpr(13)  # the exponent and five bits of the mantissa, which is enough for a bound
_ROUNDING_SLACK = tl.constexpr(0.01)

# The columns of a row's parameters.
_TEMPERATURE, _MIN_P, _TOP_K, _TOP_P = (tl.constexpr(column) for column in range(4))
_NUM_PARAMS = tl.constexpr(4)


@triton.jit
def _mass(scores: tl.tensor) -> tl.tensor:
    return (tl.exp(scores) * _MASS_UNIT).to(tl.int64)


@triton.jit
def _load_scores(
    row: tl.tensor, ids: tl.tensor, vocab: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    return tl.div_rn(tl.load(row + ids, ids < vocab, -INF) - max_logit, temperature)


@triton.jit
def _amount_kept(
    shortlist: tl.tensor, sizes: tl.tensor, depth: tl.tensor, threshold: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The count, or with `BY_MASS` the mass, of the shortlisted scores that reach `threshold`."""
    amounts = tl.zeros(sizes.shape, tl.int64 if BY_MASS else tl.int32)
    for level in range(depth):
        scores = tl.load(shortlist + level * sizes.shape[0], level < sizes, -INF)
        amounts += tl.where((scores >= threshold) & (level < sizes), _mass(scores) if BY_MASS else 1, 0)
    return tl.sum(amounts)


@triton.jit
def _score_from_bits(magnitude_bits: tl.tensor) -> tl.tensor:
    """The negative float with this magnitude. Bits that would make a NaN give -inf."""
    return -tl.minimum(magnitude_bits, _INF_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _find_threshold(
    shortlist: tl.tensor, sizes: tl.tensor, amount: tl.tensor, BY_MASS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The highest threshold that keeps at least `amount` of the shortlist, by count or by mass, or -inf if none does.

    No score is above zero, so the bits of the magnitudes order them. The search fixes the top `BITS` bits and sets the
    rest, so with fewer than `_EXACT_BITS` the result is a lower bound.
    """
    depth = tl.max(sizes)
    known_bits = tl.full([], 0, tl.int32)
    unknown_bits = tl.full([], 0x7FFFFFFF, tl.int32)
    for _ in range(BITS):
        unknown_bits = unknown_bits >> 1
        candidate = _score_from_bits(known_bits | unknown_bits)
        is_enough = _amount_kept(shortlist, sizes, depth, candidate, BY_MASS) >= amount
        known_bits = tl.where(is_enough, known_bits, known_bits | (unknown_bits + 1))
    return _score_from_bits(known_bits | unknown_bits)


@triton.jit
def _top_p_mass(total_mass: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """The mass that top-p must keep."""
    return tl.maximum(tl.ceil(total_mass.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def truncate_kernel(
    logits: tl.tensor,  # [rows, vocab], changed in place
    truncation_params: tl.tensor,  # [rows, _NUM_PARAMS]
    shortlists: tl.tensor,  # [rows, ceil(vocab / LANES), LANES] scratch
    vocab: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    params = truncation_params + _NUM_PARAMS * program_id64(0)
    temperature = tl.load(params + _TEMPERATURE)
    top_k = tl.load(params + _TOP_K).to(tl.int32)
    top_p = tl.load(params + _TOP_P)
    if temperature == 0:
        return
    row = logits + program_id64(0) * vocab
    lanes = tl.arange(0, LANES)
    maxima = lane_maxima(row, vocab, LANES)
    max_logit = tl.max(maxima)
    if tl.abs(max_logit) == INF:
        return

    threshold = tl.log(tl.load(params + _MIN_P))
    if (top_k > 0) | (top_p < 1):
        # 1. The bound, from a first shortlist that holds only each lane's maximum.
        shortlist = shortlists + program_id64(0) * ((vocab + LANES - 1) // LANES * LANES) + lanes
        sizes = tl.full([LANES], 1, tl.int32)
        mass_to_keep = tl.full([], 0, tl.int64)
        tl.store(shortlist, tl.div_rn(maxima - max_logit, temperature))
        tl.debug_barrier()
        if top_k > 0:
            bound = _find_threshold(shortlist, sizes, top_k, BY_MASS=False, BITS=_BOUND_BITS)
        else:
            masses = tl.zeros([LANES], tl.int64)
            for first in range(0, vocab, LANES):
                scores = _load_scores(row, first + lanes, vocab, max_logit, temperature)
                masses += tl.where(scores >= threshold, _mass(scores), 0)
            total_mass = tl.sum(masses)
            mass_to_keep = _top_p_mass(total_mass, top_p)
            # In a flat row the maxima hold too little mass to give a bound. A second bound is the score that is so low
            # that top-p could drop a whole vocabulary of them.
            negligible = tl.log((total_mass - mass_to_keep).to(tl.float32) / _MASS_UNIT / vocab) - _ROUNDING_SLACK
            bound = _find_threshold(shortlist, sizes, mass_to_keep, BY_MASS=True, BITS=_BOUND_BITS)
            bound = tl.maximum(bound, negligible)

        # 2. The shortlist.
        tl.debug_barrier()
        bound = tl.maximum(bound, threshold)
        sizes = tl.zeros([LANES], tl.int32)
        for first in range(0, vocab, LANES):
            scores = _load_scores(row, first + lanes, vocab, max_logit, temperature)
            is_listed = (scores >= bound) & (scores > -INF)
            tl.store(shortlist + sizes * LANES, scores, is_listed)
            sizes += is_listed.to(tl.int32)
        tl.debug_barrier()

        # 3. The exact threshold. Top-p takes its share of the mass that top-k leaves.
        if top_k > 0:
            threshold = tl.maximum(threshold, _find_threshold(shortlist, sizes, top_k, BY_MASS=False, BITS=_EXACT_BITS))
            mass_to_keep = _top_p_mass(_amount_kept(shortlist, sizes, tl.max(sizes), threshold, BY_MASS=True), top_p)
        if top_p < 1:
            threshold = _find_threshold(shortlist, sizes, mass_to_keep, BY_MASS=True, BITS=_EXACT_BITS)

    # 4. The filtered scores.
    for first in range(0, vocab, LANES):
        scores = _load_scores(row, first + lanes, vocab, max_logit, temperature)
        tl.store(row + first + lanes, tl.where(scores < threshold, -INF, scores), first + lanes < vocab)


def truncate(logits: Tensor, truncation_params: Tensor) -> None:
    rows, vocab = logits.shape
    options = row_options(vocab)
    lanes = options["LANES"]
    shortlists = logits.new_empty((rows, ceil_div(vocab, lanes), lanes))
    launch(truncate_kernel, (rows,), logits, truncation_params, shortlists, vocab, **options)
