"""Temperature, min-p, top-k and top-p, without sorting.

Each cut is a threshold. The lanes' maxima give a bound under it, one pass copies the few scores above that bound to a
shortlist, and bisection on their bits finds the threshold exactly. Each lane keeps its own part of the shortlist, so
filling it takes no scan. Probability is summed in integers, as on a CPU.
"""

import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, lane_maxima, program
from surefoot.kernels.triton.launch import launch, row_options, tiles

_UNIT = tl.constexpr(2.0**40)  # the mass of the highest score
_INF_BITS = tl.constexpr(0x7F800000)
_BOUND_BITS = tl.constexpr(13)  # the exponent and five more: enough for a bound


@triton.jit
def _mass(scores: tl.tensor) -> tl.tensor:
    return (tl.exp(scores) * _UNIT).to(tl.int64)


@triton.jit
def _scores(row: tl.tensor, ids: tl.tensor, vocab: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.load(row + ids, ids < vocab, -INF) - top, temperature)


@triton.jit
def _weigh(
    shortlist: tl.tensor, sizes: tl.tensor, depth: tl.tensor, floor: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The count or the mass of the listed scores that reach `floor`."""
    weights = tl.zeros(sizes.shape, tl.int64 if BY_MASS else tl.int32)
    for level in range(depth):
        scores = tl.load(shortlist + level * sizes.shape[0], level < sizes, -INF)
        weights += tl.where((scores >= floor) & (level < sizes), _mass(scores) if BY_MASS else 1, 0)
    return tl.sum(weights)


@triton.jit
def _negated(bits: tl.tensor) -> tl.tensor:
    return -tl.minimum(bits, _INF_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _threshold(
    shortlist: tl.tensor, sizes: tl.tensor, wanted: tl.tensor, BY_MASS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The highest score that those at or above it weigh `wanted`, or -inf. With under 31 bits, a bound below it.

    No score is above zero, so the bits of their magnitudes order them.
    """
    depth, known, unknown = tl.max(sizes), tl.full([], 0, tl.int32), tl.full([], 0x7FFFFFFF, tl.int32)
    for _ in range(BITS):
        unknown = unknown >> 1
        is_enough = _weigh(shortlist, sizes, depth, _negated(known | unknown), BY_MASS) >= wanted
        known = tl.where(is_enough, known, known | (unknown + 1))
    return _negated(known | unknown)


@triton.jit
def _share(total: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.ceil(total.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def truncate_kernel(
    logits: tl.tensor, truncation_params: tl.tensor, scratch: tl.tensor, vocab: tl.tensor, LANES: tl.constexpr
) -> None:
    truncation_params += 4 * program(0)
    temperature, top_k, top_p = (
        tl.load(truncation_params),
        tl.load(truncation_params + 2).to(tl.int32),
        tl.load(truncation_params + 3),
    )
    if temperature == 0:
        return
    row, lanes = logits + program(0) * vocab, tl.arange(0, LANES)
    maxima = lane_maxima(row, vocab, LANES)
    top = tl.max(maxima)
    if tl.abs(top) == INF:
        return

    floor = tl.log(tl.load(truncation_params + 1))
    if (top_k > 0) | (top_p < 1):
        shortlist = scratch + program(0) * ((vocab + LANES - 1) // LANES * LANES) + lanes
        sizes, wanted = tl.full([LANES], 1, tl.int32), tl.full([], 0, tl.int64)
        tl.store(shortlist, tl.div_rn(maxima - top, temperature))
        tl.debug_barrier()
        if top_k > 0:
            bound = _threshold(shortlist, sizes, top_k, False, _BOUND_BITS)
        else:
            masses = tl.zeros([LANES], tl.int64)
            for first in range(0, vocab, LANES):
                scores = _scores(row, first + lanes, vocab, top, temperature)
                masses += tl.where(scores >= floor, _mass(scores), 0)
            total = tl.sum(masses)
            wanted = _share(total, top_p)
            # Scores so low that a whole vocabulary of them could be dropped are another bound, for a flat row.
            negligible = tl.log((total - wanted).to(tl.float32) / _UNIT / vocab) - 0.01
            bound = tl.maximum(_threshold(shortlist, sizes, wanted, True, _BOUND_BITS), negligible)

        tl.debug_barrier()
        bound, sizes = tl.maximum(bound, floor), tl.zeros([LANES], tl.int32)
        for first in range(0, vocab, LANES):
            scores = _scores(row, first + lanes, vocab, top, temperature)
            is_listed = (scores >= bound) & (scores > -INF)
            tl.store(shortlist + sizes * LANES, scores, is_listed)
            sizes += is_listed.to(tl.int32)
        tl.debug_barrier()

        if top_k > 0:
            floor = tl.maximum(floor, _threshold(shortlist, sizes, top_k, False, 31))
            wanted = _share(_weigh(shortlist, sizes, tl.max(sizes), floor, True), top_p)
        if top_p < 1:
            floor = _threshold(shortlist, sizes, wanted, True, 31)

    for first in range(0, vocab, LANES):
        scores = _scores(row, first + lanes, vocab, top, temperature)
        tl.store(row + first + lanes, tl.where(scores < floor, -INF, scores), first + lanes < vocab)


def truncate(logits: Tensor, truncation_params: Tensor) -> None:
    (rows, vocab), options = logits.shape, row_options(logits.shape[1])
    scratch = logits.new_empty((rows, tiles(vocab, options["LANES"]), options["LANES"]))
    launch(truncate_kernel, (rows,), logits, truncation_params, scratch, vocab, **options)
