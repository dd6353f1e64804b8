"""Samples tokens by the Gumbel-max trick. kernels/noise.py defines the hash; this file computes the same integers.

Each split of a row finds its own winner, with scores measured from its own maximum. A second kernel picks the best.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, program_id64
from surefoot.kernels.triton.launch import launch, specializing
from surefoot.kernels.triton.vocab_splits import VocabSplits, split_ids
from surefoot.kernels.types import Fault

_EMPTY = tl.constexpr(int(Fault.EMPTY))
_NOT_FINITE = tl.constexpr(int(Fault.NOT_FINITE))
_NO_TOKEN = tl.constexpr(2**31 - 1)  # above every id

# The columns of a split's winner: the split's highest score, the winner's noisy score less that, and the winner's lane,
# which a float holds exactly.
_MAX_SCORE, _NOISY_SCORE, _LANE = (tl.constexpr(column) for column in range(3))
WINNER_COLUMNS = tl.constexpr(3)


@triton.jit
def _mix64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def noise_key(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return _mix64(seed.to(tl.uint64, bitcast=True) + _mix64(counter.to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15))


@triton.jit
def uniform(key: tl.tensor) -> tl.tensor:
    return (key >> 40).to(tl.float32) * 2.0**-24


@triton.jit
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = _mix32(_mix32(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no log1p. In -log1p(-u) = log(1 - u) * u / ((1 - u) - 1), the quotient undoes the rounding of 1 - u.
    one_minus_u = 1 - u
    return -tl.log(tl.where(one_minus_u == 1, u, tl.log(one_minus_u) * tl.div_rn(u, one_minus_u - 1)))


@triton.jit
def write_winner(winners: tl.tensor, scores: tl.tensor, ids: tl.tensor, key: tl.tensor, is_greedy: tl.tensor) -> None:
    """Draws from this program's split, given as [LANES] scores. `winners` is the row's [SPLITS, WINNER_COLUMNS]."""
    max_score = tl.max(tl.where(scores == scores, scores, INF))
    noisy = scores - max_score
    if (is_greedy == 0) & (max_score > -INF):  # a split that is masked throughout needs no noise
        noisy += _gumbel(key, ids)
    best = tl.max(noisy)
    lane = tl.min(tl.where(noisy == best, ids, _NO_TOKEN)) % ids.shape[0]
    winner = winners + tl.program_id(1) * WINNER_COLUMNS
    tl.store(winner + _MAX_SCORE, max_score)
    tl.store(winner + _NOISY_SCORE, best)
    tl.store(winner + _LANE, lane.to(tl.float32))


@triton.jit
def pick_winner(
    winners: tl.tensor, LANES: tl.constexpr, SPLITS: tl.constexpr, SPLITS_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The best of a row's [SPLITS, WINNER_COLUMNS] winners, and the row's `Fault`. A tie goes to the lowest id."""
    split = tl.arange(0, SPLITS_TILE)
    winner = winners + split * WINNER_COLUMNS
    maxima = tl.load(winner + _MAX_SCORE, split < SPLITS, -INF)
    ids = split * LANES + tl.load(winner + _LANE, split < SPLITS, 0.0).to(tl.int32)
    max_score = tl.max(maxima)
    noisy = tl.where(maxima == -INF, -INF, maxima - max_score + tl.load(winner + _NOISY_SCORE, split < SPLITS, 0.0))
    fault = tl.where(max_score == INF, _NOT_FINITE, tl.where(max_score == -INF, _EMPTY, 0))
    token = tl.min(tl.where(noisy == tl.max(noisy), ids, _NO_TOKEN))
    return tl.where(fault == 0, token, 0), fault


@specializing("scores")
def draw_kernel(
    winners: tl.tensor,  # [rows, SPLITS, WINNER_COLUMNS] out
    scores: tl.tensor,  # [rows, VOCAB]
    seeds: tl.tensor,  # [rows]
    counters: tl.tensor,  # [rows]
    greedy: tl.tensor,  # [rows]
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    row = program_id64(0)
    ids = split_ids(LANES)
    x = tl.load(scores + row * VOCAB + ids, ids < VOCAB, -INF)
    key = noise_key(tl.load(seeds + row), tl.load(counters + row))
    write_winner(winners + row * SPLITS * WINNER_COLUMNS, x, ids, key, tl.load(greedy + row))


@specializing()
def pick_token_kernel(
    tokens: tl.tensor,  # [rows] out
    faults: tl.tensor,  # [rows] out
    winners: tl.tensor,  # [rows, SPLITS, WINNER_COLUMNS]
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    row = program_id64(0)
    token, fault = pick_winner(winners + row * SPLITS * WINNER_COLUMNS, LANES, SPLITS, SPLITS_TILE)
    tl.store(tokens + row, token)
    tl.store(faults + row, fault)


def draw(scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab = scores.shape
    splits = VocabSplits(vocab)
    winners = scores.new_empty((rows, splits.count, WINNER_COLUMNS.value))
    tokens = torch.empty_like(seeds)
    faults = torch.empty_like(seeds, dtype=torch.uint8)
    launch(draw_kernel, (rows, splits.count), winners, scores, seeds, counters, greedy, **splits.options())
    launch(pick_token_kernel, (rows,), tokens, faults, winners, **splits.options(num_warps=1))
    return tokens, faults
