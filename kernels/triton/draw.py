"""Samples tokens by the Gumbel-max trick. kernels/noise.py defines the hash; this file computes the same integers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, lane_maxima, program_id64
from surefoot.kernels.triton.launch import launch, row_options
from surefoot.kernels.types import Fault

_EMPTY = tl.constexpr(int(Fault.EMPTY))
_NOT_FINITE = tl.constexpr(int(Fault.NOT_FINITE))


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
def draw_row(
    scores: tl.tensor, vocab: tl.tensor, key: tl.tensor, is_greedy: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Samples a token from one row of scores, and returns it with the row's `Fault`. A tie goes to the lowest id."""
    max_score = tl.max(lane_maxima(scores, vocab, LANES))
    best = tl.full([LANES], -INF, tl.float32)
    best_ids = tl.zeros([LANES], tl.int32)
    for first in range(0, vocab, LANES):
        ids = first + tl.arange(0, LANES)
        x = tl.load(scores + ids, ids < vocab, -INF)
        if is_greedy == 0:  # noqa: SIM102 (Triton's `and` would take the maximum for greedy rows too)
            if tl.max(x) > -INF:  # a tile that is masked throughout needs no noise
                x = x - max_score + _gumbel(key, ids)
        best_ids = tl.where(x > best, ids, best_ids)
        best = tl.where(x > best, x, best)
    fault = tl.where(max_score == INF, _NOT_FINITE, tl.where(max_score == -INF, _EMPTY, 0))
    token = tl.where(fault == 0, tl.min(tl.where(best == tl.max(best), best_ids, vocab)), 0)
    return token, fault


@triton.jit
def draw_kernel(
    tokens: tl.tensor,  # [rows] out
    faults: tl.tensor,  # [rows] out
    scores: tl.tensor,  # [rows, vocab]
    vocab: tl.tensor,
    seeds: tl.tensor,  # [rows]
    counters: tl.tensor,  # [rows]
    greedy: tl.tensor,  # [rows]
    LANES: tl.constexpr,
) -> None:
    row = program_id64(0)
    key = noise_key(tl.load(seeds + row), tl.load(counters + row))
    token, fault = draw_row(scores + row * vocab, vocab, key, tl.load(greedy + row), LANES)
    tl.store(tokens + row, token)
    tl.store(faults + row, fault)


def draw(scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab = scores.shape
    tokens = torch.empty_like(seeds)
    faults = torch.empty_like(seeds, dtype=torch.uint8)
    launch(draw_kernel, (rows,), tokens, faults, scores, vocab, seeds, counters, greedy, **row_options(vocab))
    return tokens, faults
