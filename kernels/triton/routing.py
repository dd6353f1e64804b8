"""Chooses each row's experts from the router's logits."""

import torch
import triton.language as tl
from torch import Tensor

from surefoot.kernels.experts import SIGMOID_SUM_EPS, Routing
from surefoot.kernels.triton.arithmetic import INF, program_id64
from surefoot.kernels.triton.launch import WARP_SIZE, ceil_div, launch, specializing, tile_size

_SIGMOID_SUM_EPS = tl.constexpr(SIGMOID_SUM_EPS)
_ROWS = 4  # for each program, with a warp each


@specializing()
def route_kernel(
    ids: tl.tensor,  # [rows, TOP_K + SHARED]
    weights: tl.tensor,  # [rows, TOP_K + SHARED]
    logits: tl.tensor,  # [rows, EXPERTS + SHARED]
    selection_bias: tl.tensor,  # [EXPERTS], or None
    expert_scales: tl.tensor,  # [EXPERTS], or None
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,  # 1 if there is a shared expert, or else 0
    USES_SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS_TILE: tl.constexpr,
) -> None:
    """Routes ROWS rows, by taking the best expert that is left TOP_K times."""
    row = program_id64(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS_TILE)[None, :]
    is_expert = (row < rows) & (expert < EXPERTS)
    logits += row * (EXPERTS + SHARED)
    ranks = tl.load(logits + expert, is_expert, -INF)
    if USES_SIGMOID:
        scores = tl.sigmoid(ranks)
    else:
        scores = tl.exp(ranks - tl.max(ranks, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    if selection_bias is not None:
        ranks = scores + tl.load(selection_bias + expert, expert < EXPERTS, 0.0)
    # A NaN equals nothing, so it could never be found as the best. It goes first, where its weight shows the fault.
    ranks = tl.where(ranks == ranks, ranks, INF)

    places = tl.full([ROWS, EXPERTS_TILE], TOP_K, tl.int32)  # each expert's place in its row's order, or TOP_K
    for place in range(TOP_K):
        is_left = is_expert & (places == TOP_K)
        best = tl.max(tl.where(is_left, ranks, -INF), 1, keep_dims=True)
        chosen = tl.min(tl.where(is_left & (ranks == best), expert, EXPERTS_TILE), 1, keep_dims=True)
        places = tl.where(expert == chosen, place, places)
    is_chosen = places < TOP_K

    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1, keep_dims=True) + _SIGMOID_SUM_EPS * USES_SIGMOID
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, expert < EXPERTS, 0.0)
    first = row * (TOP_K + SHARED)
    tl.store(ids + first + places, expert, is_chosen)
    tl.store(weights + first + places, scores, is_chosen)
    if SHARED:
        tl.store(ids + first + TOP_K, EXPERTS, row < rows)
        tl.store(weights + first + TOP_K, tl.sigmoid(tl.load(logits + EXPERTS, row < rows, 0.0)), row < rows)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """`Kernels.route`."""
    rows = len(logits)
    weights = logits.new_empty((rows, routing.num_chosen))
    ids = torch.empty_like(weights, dtype=torch.int64)
    launch(
        route_kernel,
        (ceil_div(rows, _ROWS),),
        *(ids, weights, logits.contiguous(), routing.selection_bias, routing.expert_scales, rows),
        EXPERTS=routing.num_experts,
        TOP_K=routing.top_k,
        SHARED=int(routing.has_shared_expert),
        USES_SIGMOID=routing.uses_sigmoid,
        NORMALIZES=routing.normalizes,
        ROWS=_ROWS,
        EXPERTS_TILE=tile_size(routing.num_experts, WARP_SIZE),
        num_warps=_ROWS,
    )
    return ids, weights
