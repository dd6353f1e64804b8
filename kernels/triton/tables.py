"""Kernels on the token table: preparing a forward pass's inputs, committing its tokens, and the n-gram lookup."""

import torch
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import program_id64
from surefoot.kernels.triton.launch import ceil_div, launch, specializing

_INPUT_LANES = 128  # rows for each program of `prepare_inputs_kernel`
_NGRAM_LANES = 1024  # positions that `ngram_kernel` tries at a time


@specializing()
def prepare_inputs_kernel(
    tokens: tl.tensor,  # [num_rows] out
    positions: tl.tensor,  # [num_rows] out
    row_slots: tl.tensor,  # [num_rows] out
    table: tl.tensor,  # [slots, table_width]
    table_width: tl.tensor,
    slots: tl.tensor,  # [num_seqs]
    starts: tl.tensor,  # [num_seqs] each sequence's first position
    query_start: tl.tensor,  # [num_seqs + 1] each sequence's first row
    num_seqs: tl.tensor,
    num_rows: tl.tensor,
    pad_slot: tl.tensor,
    lookahead: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row = program_id64(0) * LANES + tl.arange(0, LANES)
    # A binary search for the last sequence that starts at or before each row. Padding rows get `num_seqs`.
    seq_idx = tl.zeros([LANES], tl.int32)
    span = num_seqs + 1
    while span > 1:
        seq_idx = tl.where(tl.load(query_start + seq_idx + span // 2) <= row, seq_idx + span // 2, seq_idx)
        span -= span // 2
    is_real = seq_idx < num_seqs
    slot = tl.where(is_real, tl.load(slots + seq_idx, is_real, 0), pad_slot)
    position = tl.where(is_real, tl.load(starts + seq_idx, is_real, 0) + row - tl.load(query_start + seq_idx), 0)
    tl.store(tokens + row, tl.load(table + slot * table_width + position + lookahead), row < num_rows)
    tl.store(positions + row, position, row < num_rows)
    tl.store(row_slots + row, slot, row < num_rows)


@specializing()
def commit_kernel(
    table: tl.tensor,  # [slots, table_width], changed in place
    table_width: tl.tensor,
    lengths: tl.tensor,  # [slots], changed in place
    slots: tl.tensor,  # [num_seqs]
    tokens: tl.tensor,  # [num_seqs, width]
    kept: tl.tensor,  # [num_seqs] how many of the tokens to append
    width: tl.tensor,
    has_tally: tl.tensor,  # whether the next three are given
    counts: tl.tensor,  # [slots, vocab] the penalties' counts, changed in place
    is_counted: tl.tensor,  # [num_seqs, width] whether a token adds to `counts`
    vocab: tl.tensor,
) -> None:
    seq_idx = program_id64(0)
    slot = tl.load(slots + seq_idx)
    num_kept = tl.load(kept + seq_idx).to(tl.int32)
    length = tl.load(lengths + slot)
    for offset in range(num_kept):
        token = tl.load(tokens + seq_idx * width + offset)
        tl.store(table + slot * table_width + length + offset, token)
        if has_tally != 0:
            tl.atomic_add(counts + slot * vocab + token, 2, tl.load(is_counted + seq_idx * width + offset) != 0)
    tl.store(lengths + slot, length + num_kept, num_kept > 0)  # a slot that keeps nothing may appear more than once


@specializing()
def ngram_kernel(
    found: tl.tensor,  # [num_seqs] out: the position after the best match, or 0
    table: tl.tensor,  # [slots, table_width]
    table_width: tl.tensor,
    slots: tl.tensor,  # [num_seqs]
    lengths: tl.tensor,  # [num_seqs]
    min_n: tl.tensor,
    max_n: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    seq_idx = program_id64(0)
    tokens = table + tl.load(slots + seq_idx) * table_width
    length = tl.load(lengths + seq_idx).to(tl.int32)
    # A match is packed as (size << 32) + end, so the maximum is the longest match, and of those the latest.
    best = tl.zeros([LANES], tl.int64)
    for first in range(0, length, LANES):
        ends = first + tl.arange(0, LANES)
        matches = ends < length
        sizes = tl.zeros([LANES], tl.int64)
        for n in range(1, tl.minimum(max_n, length) + 1):
            matches &= ends >= n
            matches &= tl.load(tokens + ends - n, matches, 0) == tl.load(tokens + length - n)
            sizes += matches.to(tl.int64)
        best = tl.maximum(best, tl.where(sizes >= min_n, (sizes << 32) + ends, 0))
    tl.store(found + seq_idx, tl.max(best) & 0x7FFFFFFF)


def prepare_inputs(
    table: Tensor, slots: Tensor, starts: Tensor, query_start: Tensor, rows: int, lookahead: int
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = slots.new_empty(rows)
    positions = slots.new_empty(rows)
    row_slots = slots.new_empty(rows)
    pad_slot = len(table) - 1
    inputs = (table, table.shape[1], slots, starts, query_start, len(slots), rows, pad_slot, lookahead)
    grid = (ceil_div(rows, _INPUT_LANES),)
    launch(prepare_inputs_kernel, grid, tokens, positions, row_slots, *inputs, LANES=_INPUT_LANES)
    return tokens, positions, row_slots


def commit(
    table: Tensor, lengths: Tensor, slots: Tensor, tokens: Tensor, kept: Tensor, tally: tuple[Tensor, Tensor] | None
) -> None:
    # Empty tensors stand in for a missing tally, as None would make a second build.
    counts, is_counted = tally or (table.new_empty((0, 0), dtype=torch.int32), table.new_empty(0, dtype=torch.bool))
    launch(
        commit_kernel,
        (len(slots),),
        *(table, table.shape[1], lengths, slots, tokens, kept, tokens.shape[1]),
        *(int(tally is not None), counts, is_counted, counts.shape[1]),
        num_warps=1,
    )


def find_ngram(table: Tensor, slots: Tensor, lengths: Tensor, min_n: int, max_n: int) -> Tensor:
    found = torch.empty_like(slots)
    launch(ngram_kernel, (len(slots),), found, table, table.shape[1], slots, lengths, min_n, max_n, LANES=_NGRAM_LANES)
    return found
