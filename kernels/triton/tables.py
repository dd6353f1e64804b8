"""Kernels on the table of tokens: laying out a pass, committing its result, and the n-gram search."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import program
from surefoot.kernels.triton.launch import launch, tiles


@triton.jit(do_not_specialize=["table_width", "sequences", "rows", "spare_slot", "lookahead"])
def prepare_inputs_kernel(
    tokens: tl.tensor,
    positions: tl.tensor,
    row_slots: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    query_start: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    spare_slot: tl.tensor,
    lookahead: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row = program(0) * LANES + tl.arange(0, LANES)
    # Bisects for the last sequence that starts at or before each row. Rows past all of them get `sequences`.
    owner, span = tl.zeros([LANES], tl.int32), sequences + 1
    while span > 1:
        owner = tl.where(tl.load(query_start + owner + span // 2) <= row, owner + span // 2, owner)
        span -= span // 2
    is_real = owner < sequences
    slot = tl.where(is_real, tl.load(slots + owner, is_real, 0), spare_slot)
    position = tl.where(is_real, tl.load(starts + owner, is_real, 0) + row - tl.load(query_start + owner), 0)
    tl.store(tokens + row, tl.load(table + slot * table_width + position + lookahead), row < rows)
    tl.store(positions + row, position, row < rows)
    tl.store(row_slots + row, slot, row < rows)


@triton.jit(do_not_specialize=["table_width", "width"])
def commit_kernel(
    table: tl.tensor,
    table_width: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    kept: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    counted: tl.tensor,
    vocab: tl.tensor,
) -> None:
    sequence = program(0)
    slot, count = tl.load(slots + sequence), tl.load(kept + sequence).to(tl.int32)
    length = tl.load(lengths + slot)
    for offset in range(count):
        token = tl.load(tokens + sequence * width + offset)
        tl.store(table + slot * table_width + length + offset, token)
        if counts is not None:
            tl.atomic_add(counts + slot * vocab + token, 2, tl.load(counted + sequence * width + offset) != 0)
    tl.store(lengths + slot, length + count, count > 0)


@triton.jit(do_not_specialize=["table_width", "shortest", "longest"])
def ngram_kernel(
    found: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    sequence = program(0)
    text, length = table + tl.load(slots + sequence) * table_width, tl.load(lengths + sequence).to(tl.int32)
    best = tl.zeros([LANES], tl.int64)  # the size of a copy, then where it ends
    for first in range(0, length, LANES):
        ends = first + tl.arange(0, LANES)
        matches, sizes = ends < length, tl.zeros([LANES], tl.int64)
        for size in range(1, tl.minimum(longest, length) + 1):
            matches &= ends >= size
            matches &= tl.load(text + ends - size, matches, 0) == tl.load(text + length - size)
            sizes += matches.to(tl.int64)
        best = tl.maximum(best, tl.where(sizes >= shortest, (sizes << 32) + ends, 0))
    tl.store(found + sequence, tl.max(best) & 0x7FFFFFFF)


def prepare_inputs(
    table: Tensor, slots: Tensor, starts: Tensor, query_start: Tensor, rows: int, lookahead: int
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = slots.new_empty(rows), slots.new_empty(rows), slots.new_empty(rows)
    inputs = table, table.shape[1], slots, starts, query_start, len(slots), rows, len(table) - 1, lookahead
    launch(prepare_inputs_kernel, (tiles(rows, 128),), *outputs, *inputs, LANES=128)
    return outputs


def commit(
    table: Tensor, lengths: Tensor, slots: Tensor, tokens: Tensor, kept: Tensor, tally: tuple[Tensor, Tensor] | None
) -> None:
    tallying = (None, None, 0) if tally is None else (*tally, tally[0].shape[1])
    inputs = table, table.shape[1], lengths, slots, tokens, kept, tokens.shape[1]
    launch(commit_kernel, (len(slots),), *inputs, *tallying, num_warps=1)


def find_ngram(table: Tensor, slots: Tensor, lengths: Tensor, shortest: int, longest: int) -> Tensor:
    found = torch.empty_like(slots)
    launch(ngram_kernel, (len(slots),), found, table, table.shape[1], slots, lengths, shortest, longest, LANES=1024)
    return found
