"""Merges the partial results of the tokens whose keys were split over several programs."""

import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, downcast
from surefoot.kernels.triton.attention_output import apply_sinks_and_gates
from surefoot.kernels.triton.attention_plan import FIRST_PARTIAL, MERGE_COLUMNS, NUM_PARTIALS, TOKEN, WorkList
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, specializing, tile_size

_MAX_PROGRAMS = 2048  # about as many as a large GPU holds at once, so that a list with nothing in it costs one wave
_SPLITS_AT_ONCE = 16


@specializing("out", "partial_outputs", "gates", "gate_stride")
def merge_kernel(
    out: tl.tensor,  # [tokens, HEADS, DIM]
    merges: tl.tensor,  # this and the next three are the fields of WorkList
    num_merges: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor,  # this and the next two are for apply_sinks_and_gates
    gates: tl.tensor,
    gate_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Averages one head's partial outputs, each weighted by its split's share of the softmax."""
    head = tl.program_id(0)
    dims = tl.arange(0, DIM_TILE)
    for index in range(tl.program_id(1), tl.load(num_merges), tl.num_programs(1)):
        merge = merges + index * MERGE_COLUMNS
        num_partials = tl.load(merge + NUM_PARTIALS)
        first_partial = tl.load(merge + FIRST_PARTIAL)
        max_lse = tl.full([], -INF, tl.float32)
        total = tl.full([], 0, tl.float32)
        acc = tl.zeros([DIM_TILE], tl.float32)
        for first in range(0, num_partials, SPLITS_TILE):
            split = first + tl.arange(0, SPLITS_TILE)
            partial = (first_partial + split) * HEADS + head
            lse = tl.load(partial_lse + partial, split < num_partials, -INF)
            is_output = (split < num_partials)[:, None] & (dims < DIM)[None, :]
            outputs = tl.load(partial_outputs + partial[:, None] * DIM + dims[None, :], is_output, 0.0)
            new_max = tl.maximum(max_lse, tl.max(lse))
            shift = tl.where(new_max == -INF, 0.0, new_max)
            weights = tl.exp2(lse - shift)
            rescale = tl.exp2(max_lse - shift)
            max_lse = new_max
            total = total * rescale + tl.sum(weights)
            acc = acc * rescale + tl.sum(outputs * weights[:, None], 0)
        token = tl.load(merge + TOKEN).to(tl.int64)
        total_lse = max_lse + tl.log2(total)
        output = apply_sinks_and_gates(acc / total, total_lse, sinks, gates, gate_stride, token, head, dims, DIM)
        tl.store(out + (token * HEADS + head) * DIM + dims, downcast(output, out), dims < DIM)


def merge_splits(out: Tensor, work: WorkList, sinks: Tensor | None, gates: Tensor | None) -> None:
    """Writes the split tokens' rows of the [tokens, heads, head_dim] output."""
    _, heads, head_dim = out.shape
    launch(
        merge_kernel,
        (heads, min(len(work.merges), ceil_div(_MAX_PROGRAMS, heads))),
        *(out, work.merges, work.num_merges, work.partial_outputs, work.partial_lse),
        *(sinks, gates, 0 if gates is None else gates.shape[1]),
        HEADS=heads,
        DIM=head_dim,
        DIM_TILE=tile_size(head_dim),
        SPLITS_TILE=_SPLITS_AT_ONCE,
        **no_spill_options(4),
    )
