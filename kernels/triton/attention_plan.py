"""Lists a pass's attention work on the device, where the true lengths are. Layers of one shape share the lists.

An item is one tile of rows and one split of the keys that they see. The pass's work, in tiles times keys, is divided
into about `target_items` equal shares, and each sequence gets as many splits as its keys make shares. So a long
sequence is spread over many programs whatever runs beside it, and a short one is not split.

Each split of a token leaves a partial result. A merge is one such token, with the place of its partial results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.attention_tiles import Tiling
from surefoot.kernels.triton.launch import ceil_div, launch, specializing
from surefoot.kernels.types import AttentionSpec, PagedBatch

# The columns of an item. Rows are numbered through the whole pass. With more than one split, the item's partial result
# for token t has the index PARTIAL_BASE + t * SPLITS.
FIRST_ROW, END_ROW, SLOT, KEYS_START, KEYS_END, SPLITS, PARTIAL_BASE = (tl.constexpr(column) for column in range(7))
ITEM_COLUMNS = tl.constexpr(7)
# The columns of a merge.
TOKEN, FIRST_PARTIAL, NUM_PARTIALS = (tl.constexpr(column) for column in range(3))
MERGE_COLUMNS = tl.constexpr(3)

_MAX_SPLITS = tl.constexpr(64)  # a merge reads its partial results in series
_LANES = 128  # sequences, items or merges at a time


class WorkList(NamedTuple):
    """The work of the sequences that take one tiling. Each list is as long as its worst case, and filled in part."""

    tiling: Tiling
    items: Tensor  # [most items, ITEM_COLUMNS] int32
    num_items: Tensor  # [1]
    merges: Tensor  # [most merges, MERGE_COLUMNS] int32
    num_merges: Tensor  # [1]
    partial_outputs: Tensor  # [most partial results, heads, head_dim] scratch, which each layer overwrites
    partial_lse: Tensor  # [most partial results, heads] scratch: each split's log-sum-exp, in base 2


@triton.jit
def _measure(
    seq_idx: tl.tensor,
    num_seqs: tl.tensor,
    query_start: tl.tensor,
    positions: tl.tensor,
    min_tokens: tl.tensor,
    max_tokens: tl.tensor,
    window: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence's tokens, and the keys that its last token sees. Both are 0 if it takes another tiling."""
    end = tl.load(query_start + seq_idx + 1, seq_idx < num_seqs, 0)
    tokens = (end - tl.load(query_start + seq_idx, seq_idx < num_seqs, 0)).to(tl.int32)
    is_listed = (tokens >= min_tokens) & (tokens <= max_tokens)
    context = tl.load(positions + end - 1, is_listed, -1).to(tl.int32) + 1
    return tl.where(is_listed, tokens, 0), tl.minimum(context, window)


@triton.jit
def _num_splits(keys: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.minimum((keys + share - 1) // share, _MAX_SPLITS).to(tl.int32)


@specializing()
def attention_plan_kernel(
    items: tl.tensor,  # this and the next three are outputs; see WorkList
    num_items: tl.tensor,
    merges: tl.tensor,
    num_merges: tl.tensor,
    query_start: tl.tensor,  # [sequences + 1]
    positions: tl.tensor,  # [tokens]
    slots: tl.tensor,  # [tokens]
    group: tl.tensor,  # rows for each token
    window: tl.tensor,
    tile_rows: tl.tensor,
    tile_keys: tl.tensor,
    min_tokens: tl.tensor,
    max_tokens: tl.tensor,
    target_items: tl.tensor,  # 0 for no splits
    min_keys_per_split: tl.tensor,
    LANES: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
) -> None:
    """Writes one sequence's items and merges. Each program finds its place in the lists by measuring the others."""
    seq_idx = tl.program_id(0)
    num_seqs = tl.num_programs(0)
    is_last = seq_idx == num_seqs - 1
    tokens, keys = _measure(seq_idx, num_seqs, query_start, positions, min_tokens, max_tokens, window)
    if (tokens == 0) & ~is_last:
        return
    lanes = tl.arange(0, LANES)

    work = tl.zeros([LANES], tl.int64)
    for first in range(0, num_seqs, LANES):
        all_tokens, all_keys = _measure(first + lanes, num_seqs, query_start, positions, min_tokens, max_tokens, window)
        work += ((all_tokens * group + tile_rows - 1) // tile_rows).to(tl.int64) * all_keys
    share = tl.maximum((tl.sum(work) + target_items - 1) // tl.maximum(target_items, 1), min_keys_per_split)
    share = tl.where(target_items == 0, window, share)

    first_item = tl.full([], 0, tl.int32)
    first_merge = tl.full([], 0, tl.int32)
    first_partial = tl.full([], 0, tl.int32)
    for first in range(0, seq_idx, LANES):
        all_tokens, all_keys = _measure(first + lanes, seq_idx, query_start, positions, min_tokens, max_tokens, window)
        all_splits = _num_splits(all_keys, share)
        first_item += tl.sum((all_tokens * group + tile_rows - 1) // tile_rows * all_splits)
        first_merge += tl.sum(tl.where(all_splits > 1, all_tokens, 0))
        first_partial += tl.sum(tl.where(all_splits > 1, all_tokens * all_splits, 0))

    tiles = (tokens * group + tile_rows - 1) // tile_rows
    splits = _num_splits(keys, share)
    merged_tokens = tl.where(splits > 1, tokens, 0)
    tl.store(num_items, first_item + tiles * splits, is_last)
    tl.store(num_merges, first_merge + merged_tokens, is_last)

    start = tl.load(query_start + seq_idx).to(tl.int32)
    for first in range(0, tiles * splits, LANES):
        # Tiles that read the same keys are neighbours, to share the L2 cache. The last sees the most, so it goes first.
        index = first + lanes
        split = index // tiles
        first_row = start * group + (tiles - 1 - index % tiles) * tile_rows
        end_row = tl.minimum(first_row + tile_rows, (start + tokens) * group)
        # Key tiles lie at multiples of `tile_keys`, whichever rows read them.
        keys_start = tl.maximum(tl.load(positions + first_row // group).to(tl.int32) - window + 1, 0)
        keys_start = keys_start // tile_keys * tile_keys
        last_seen_token = (end_row - 1) // group if IS_CAUSAL else start + tokens - 1
        keys_end = tl.load(positions + last_seen_token).to(tl.int32) + 1
        key_tiles = (keys_end - keys_start + tile_keys - 1) // tile_keys
        split_start = keys_start + key_tiles * split // splits * tile_keys
        split_end = keys_start + key_tiles * (split + 1) // splits * tile_keys

        item = items + (first_item + index) * ITEM_COLUMNS
        is_item = index < tiles * splits
        tl.store(item + FIRST_ROW, first_row, is_item)
        tl.store(item + END_ROW, end_row, is_item)
        tl.store(item + SLOT, tl.load(slots + start).to(tl.int32), is_item)
        tl.store(item + KEYS_START, split_start, is_item)
        tl.store(item + KEYS_END, tl.minimum(split_end, keys_end), is_item)
        tl.store(item + SPLITS, splits, is_item)
        tl.store(item + PARTIAL_BASE, first_partial - start * splits + split, is_item)

    for first in range(0, merged_tokens, LANES):
        offset = first + lanes
        merge = merges + (first_merge + offset) * MERGE_COLUMNS
        tl.store(merge + TOKEN, start + offset, offset < tokens)
        tl.store(merge + FIRST_PARTIAL, first_partial + offset * splits, offset < tokens)
        tl.store(merge + NUM_PARTIALS, splits, offset < tokens)


def plan_work(spec: AttentionSpec, tiling: Tiling, batch: PagedBatch) -> WorkList:
    """Lists the work of the batch's sequences that take this tiling."""
    group = spec.heads // spec.kv_heads
    num_seqs = len(batch.query_bounds)
    num_tokens = len(batch.positions)
    target_items = ceil_div(tiling.target_programs, spec.kv_heads)

    # Only a sequence's last tile can be part empty. A tile of x shares has ceil(x) splits: under x + 1, and under 2 x
    # if it is split at all. So splitting adds fewer than `target_items` items, and fewer than twice that are splits.
    most_tiles = num_tokens * group // tiling.rows + min(num_seqs, num_tokens // tiling.min_tokens)
    most_partials = min(ceil_div(2 * target_items * tiling.rows, group), num_tokens * _MAX_SPLITS.value)
    most_merges = min(most_partials // 2, num_tokens)

    empty = batch.positions.new_empty
    work = WorkList(
        tiling,
        items=empty((most_tiles + target_items if num_seqs else 0, ITEM_COLUMNS.value), dtype=torch.int32),
        num_items=empty(1, dtype=torch.int32),
        merges=empty((most_merges if num_seqs else 0, MERGE_COLUMNS.value), dtype=torch.int32),
        num_merges=empty(1, dtype=torch.int32),
        partial_outputs=empty((most_partials, spec.heads, spec.head_dim), dtype=torch.float32),
        partial_lse=empty((most_partials, spec.heads), dtype=torch.float32),
    )
    launch(
        attention_plan_kernel,
        (num_seqs,),
        *(work.items, work.num_items, work.merges, work.num_merges),
        *(batch.query_start, batch.positions, batch.slots, group, spec.window),
        *(tiling.rows, tiling.keys, tiling.min_tokens, tiling.max_tokens, target_items, tiling.min_keys_per_split),
        LANES=_LANES,
        IS_CAUSAL=spec.is_causal,
    )
    return work
