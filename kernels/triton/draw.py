"""The Gumbel draw, with the integers of kernels/noise.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, lane_maxima, program
from surefoot.kernels.triton.launch import launch, row_options
from surefoot.kernels.types import Fault

_EMPTY, _NOT_FINITE = tl.constexpr(int(Fault.EMPTY)), tl.constexpr(int(Fault.NOT_FINITE))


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
    # -log1p(-u), which Triton lacks: the quotient undoes the rounding of 1 - u.
    rest = 1 - u
    return -tl.log(tl.where(rest == 1, u, tl.log(rest) * tl.div_rn(u, rest - 1)))


@triton.jit
def draw_row(
    scores: tl.tensor, vocab: tl.tensor, key: tl.tensor, is_greedy: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token and the fault."""
    top = tl.max(lane_maxima(scores, vocab, LANES))
    best, best_ids = tl.full([LANES], -INF, tl.float32), tl.zeros([LANES], tl.int32)
    for first in range(0, vocab, LANES):
        ids = first + tl.arange(0, LANES)
        x = tl.load(scores + ids, ids < vocab, -INF)
        if is_greedy == 0:  # noqa: SIM102 (Triton's `and` would take the maximum for greedy rows too)
            if tl.max(x) > -INF:
                x = x - top + _gumbel(key, ids)
        best_ids = tl.where(x > best, ids, best_ids)
        best = tl.where(x > best, x, best)
    fault = tl.where(top == INF, _NOT_FINITE, tl.where(top == -INF, _EMPTY, 0))
    return tl.where(fault == 0, tl.min(tl.where(best == tl.max(best), best_ids, vocab)), 0), fault


@triton.jit
def draw_kernel(
    tokens: tl.tensor,
    faults: tl.tensor,
    scores: tl.tensor,
    vocab: tl.tensor,
    seeds: tl.tensor,
    counters: tl.tensor,
    greedy: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row = program(0)
    key = noise_key(tl.load(seeds + row), tl.load(counters + row))
    token, fault = draw_row(scores + row * vocab, vocab, key, tl.load(greedy + row), LANES)
    tl.store(tokens + row, token)
    tl.store(faults + row, fault)


def draw(scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
    (rows, vocab), tokens, faults = scores.shape, torch.empty_like(seeds), torch.empty_like(seeds, dtype=torch.uint8)
    launch(draw_kernel, (rows,), tokens, faults, scores, vocab, seeds, counters, greedy, **row_options(vocab))
    return tokens, faults
