"""Temperature, min-p, top-k and top-p, without sorting.

Each filter is a threshold on the score. Lane i of a row is its tokens i, i + LANES, i + 2 LANES and so on. The kernels
run in this order, and all leave a row at temperature 0 without reading it:

    lane_maxima_kernel   each lane's maximum                      split
    total_mass_kernel    the row's mass, for top-p without top-k  split
    threshold_kernel     the threshold                            one program a row
    truncate_kernel      the scores, with -inf below it           split

For top-k and top-p, the lanes' maxima give a lower bound on the threshold. One pass copies the few scores that reach
the bound to a shortlist, and a search of that finds the exact threshold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, program_id64
from surefoot.kernels.triton.launch import WARP_SIZE, launch, specializing
from surefoot.kernels.triton.shortlist import BOUND_BITS, EXACT_BITS, MASS_UNIT, amount_kept, find_threshold, mass
from surefoot.kernels.triton.vocab_splits import VocabSplits, split_ids

_ROUNDING_SLACK = tl.constexpr(0.01)
_SEARCH_LANES_PER_THREAD = 8  # threshold_kernel has a multiprocessor to itself, so it takes more warps than the others

# The columns of a row's parameters.
_TEMPERATURE, _MIN_P, _TOP_K, _TOP_P = (tl.constexpr(column) for column in range(4))
_NUM_PARAMS = tl.constexpr(4)


@triton.jit
def _load_scores(
    row_logits: tl.tensor, ids: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    return tl.div_rn(tl.load(row_logits + ids, ids < VOCAB, -INF) - max_logit, temperature)


@triton.jit
def _max_logit(maxima: tl.tensor, row: tl.tensor, SPLITS_TILE: tl.constexpr) -> tl.tensor:
    return tl.max(tl.load(maxima + row * SPLITS_TILE + tl.arange(0, SPLITS_TILE)))


@triton.jit
def _top_p_mass(total_mass: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """The mass that top-p must keep."""
    return tl.maximum(tl.ceil(total_mass.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)


@specializing("logits", "shortlists")
def lane_maxima_kernel(
    logits: tl.tensor,  # [rows, VOCAB]
    truncation_params: tl.tensor,  # [rows, _NUM_PARAMS]
    maxima: tl.tensor,  # [rows, SPLITS_TILE] out: the highest logit that each program saw
    shortlists: tl.tensor,  # [rows, SPLITS, LANES] out: the first level gets each lane's maximum
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Each of a row's SPLITS_TILE programs takes an equal share of the lanes. NaN counts as +inf."""
    row = program_id64(0)
    if tl.load(truncation_params + row * _NUM_PARAMS + _TEMPERATURE) == 0:
        return
    lanes = split_ids(LANES // SPLITS_TILE)
    ids = tl.arange(0, SPLITS_TILE)[:, None] * LANES + lanes[None, :]
    x = tl.load(logits + row * VOCAB + ids, ids < VOCAB, -INF)
    lane_maxima = tl.max(tl.where(x == x, x, INF), 0)
    tl.store(shortlists + row * SPLITS * LANES + lanes, lane_maxima)
    tl.store(maxima + row * SPLITS_TILE + tl.program_id(1), tl.max(lane_maxima))


@specializing("logits")
def total_mass_kernel(
    logits: tl.tensor,
    truncation_params: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,  # [rows, SPLITS] out: the mass that min-p leaves in each split
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    row = program_id64(0)
    params = truncation_params + row * _NUM_PARAMS
    temperature = tl.load(params + _TEMPERATURE)
    if (temperature != 0) & (tl.load(params + _TOP_K) <= 0) & (tl.load(params + _TOP_P) < 1):
        max_logit = _max_logit(maxima, row, SPLITS_TILE)
        scores = _load_scores(logits + row * VOCAB, split_ids(LANES), max_logit, temperature, VOCAB)
        is_kept = scores >= tl.log(tl.load(params + _MIN_P))
        tl.store(masses + row * SPLITS + tl.program_id(1), tl.sum(tl.where(is_kept, mass(scores), 0)))


@specializing("logits", "shortlists")
def threshold_kernel(
    logits: tl.tensor,
    truncation_params: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    shortlists: tl.tensor,
    thresholds: tl.tensor,  # [rows] out: the lowest score that is kept
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    row = program_id64(0)
    params = truncation_params + row * _NUM_PARAMS
    temperature = tl.load(params + _TEMPERATURE)
    top_k = tl.load(params + _TOP_K).to(tl.int32)
    top_p = tl.load(params + _TOP_P)
    if temperature == 0:
        return
    max_logit = _max_logit(maxima, row, SPLITS_TILE)
    threshold = tl.log(tl.load(params + _MIN_P))
    if ((top_k > 0) | (top_p < 1)) & (tl.abs(max_logit) < INF):
        # The bound, from a first shortlist that holds only each lane's maximum.
        lanes = tl.arange(0, LANES)
        shortlist = shortlists + row * SPLITS * LANES + lanes
        sizes = tl.full([LANES], 1, tl.int32)
        mass_to_keep = tl.full([], 0, tl.int64)
        lane_maxima = tl.div_rn(tl.load(shortlist) - max_logit, temperature)
        tl.debug_barrier()
        tl.store(shortlist, lane_maxima)
        tl.debug_barrier()
        if top_k > 0:
            bound = find_threshold(shortlist, sizes, top_k, BY_MASS=False, BITS=BOUND_BITS)
        else:
            split = tl.arange(0, SPLITS_TILE)
            total_mass = tl.sum(tl.load(masses + row * SPLITS + split, split < SPLITS, 0))
            mass_to_keep = _top_p_mass(total_mass, top_p)
            # In a flat row the maxima hold too little mass to give a bound. A second bound is the score that is so low
            # that top-p could drop a whole vocabulary of them.
            negligible = tl.log((total_mass - mass_to_keep).to(tl.float32) / MASS_UNIT / VOCAB) - _ROUNDING_SLACK
            bound = find_threshold(shortlist, sizes, mass_to_keep, BY_MASS=True, BITS=BOUND_BITS)
            bound = tl.maximum(bound, negligible)

        # The shortlist.
        tl.debug_barrier()
        bound = tl.maximum(bound, threshold)
        sizes = tl.zeros([LANES], tl.int32)
        for first in range(0, VOCAB, LANES):
            scores = _load_scores(logits + row * VOCAB, first + lanes, max_logit, temperature, VOCAB)
            is_listed = (scores >= bound) & (scores > -INF)
            tl.store(shortlist + sizes * LANES, scores, is_listed)
            sizes += is_listed.to(tl.int32)
        tl.debug_barrier()

        # The exact threshold. Top-p takes its share of the mass that top-k leaves.
        if top_k > 0:
            threshold = tl.maximum(threshold, find_threshold(shortlist, sizes, top_k, BY_MASS=False, BITS=EXACT_BITS))
            mass_to_keep = _top_p_mass(amount_kept(shortlist, sizes, tl.max(sizes), threshold, BY_MASS=True), top_p)
        if top_p < 1:
            threshold = find_threshold(shortlist, sizes, mass_to_keep, BY_MASS=True, BITS=EXACT_BITS)
    tl.store(thresholds + row, threshold)


@specializing("logits")
def truncate_kernel(
    logits: tl.tensor,  # changed in place
    truncation_params: tl.tensor,
    maxima: tl.tensor,
    thresholds: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    row = program_id64(0)
    temperature = tl.load(truncation_params + row * _NUM_PARAMS + _TEMPERATURE)
    if temperature == 0:
        return
    max_logit = _max_logit(maxima, row, SPLITS_TILE)
    if tl.abs(max_logit) < INF:  # a row without a softmax stays as it is, so that its draw fails
        ids = split_ids(LANES)
        scores = _load_scores(logits + row * VOCAB, ids, max_logit, temperature, VOCAB)
        tl.store(logits + row * VOCAB + ids, tl.where(scores < tl.load(thresholds + row), -INF, scores), ids < VOCAB)


def truncate(logits: Tensor, truncation_params: Tensor) -> None:
    rows, vocab = logits.shape
    splits = VocabSplits(vocab)
    maxima = logits.new_empty((rows, splits.count_tile))
    masses = logits.new_empty((rows, splits.count), dtype=torch.int64)
    shortlists = logits.new_empty((rows, splits.count, splits.lanes))
    thresholds = logits.new_empty(rows)
    common = (logits, truncation_params, maxima)
    search_options = splits.options(max(1, splits.lanes // (WARP_SIZE * _SEARCH_LANES_PER_THREAD)))
    launch(lane_maxima_kernel, (rows, splits.count_tile), *common, shortlists, **splits.options())
    launch(total_mass_kernel, (rows, splits.count), *common, masses, **splits.options())
    launch(threshold_kernel, (rows,), *common, masses, shortlists, thresholds, **search_options)
    launch(truncate_kernel, (rows, splits.count), *common, thresholds, **splits.options())
