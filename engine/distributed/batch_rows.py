"""Sends a pass's `PagedBatch` to the other ranks as one tensor, with a row for each sequence.

A row has the sequence's first position, its slot and its confirmed length, and then its row of each table.
"""

from dataclasses import replace

import torch
from torch import Tensor

from surefoot.engine.distributed.messages import RunLayers
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.types import PagedBatch

_NUM_NUMBERS = 3  # before the tables


def pack_batch(batch: PagedBatch, start: int, end: int) -> tuple[RunLayers, Tensor]:
    """No CUDA graph is captured over ranks, so the batch has no padding and its bounds are the true lengths."""
    first_rows = batch.query_start[:-1]
    slots = batch.slots[first_rows]
    starts = batch.positions[first_rows]
    confirmed = starts + batch.query_start.diff() if batch.confirmed_lengths is None else batch.confirmed_lengths
    width = min(blocks_for(batch.context_bound), batch.block_table.shape[1])
    tables = batch.block_table, batch.window_table, batch.snapshot_table
    columns = [torch.stack([starts, slots, confirmed], dim=1)]
    columns += [table[slots, :width] for table in tables if table is not None]
    has_windows = batch.window_table is not None
    has_snapshots = batch.snapshot_table is not None
    command = RunLayers(list(batch.query_bounds), batch.context_bound, width, has_windows, has_snapshots, start, end)
    return command, torch.cat(columns, dim=1)


def empty_rows(run: RunLayers, device: torch.device) -> Tensor:
    width = _NUM_NUMBERS + run.table_width * (1 + run.has_windows + run.has_snapshots)
    return torch.empty((len(run.query_lengths), width), dtype=torch.int64, device=device)


def unpack_batch(run: RunLayers, rows: Tensor, num_states: int) -> PagedBatch:
    """A recurrent state is found by its slot, so with `num_states` the sequences keep theirs."""
    starts, slots, confirmed = rows[:, :_NUM_NUMBERS].unbind(1)
    slots = slots.clamp(max=num_states) if num_states else torch.arange(len(rows), device=rows.device)
    tables = []
    for table_rows in rows[:, _NUM_NUMBERS:].split(run.table_width, dim=1):
        table = rows.new_zeros((max(num_states + 1, len(rows)), run.table_width))
        tables.append(table.index_copy_(0, slots, table_rows))
    return replace(
        PagedBatch.of(tables[0], slots, starts, run.query_lengths, run.context_bound),
        window_table=tables[1] if run.has_windows else None,
        snapshot_table=tables[-1] if run.has_snapshots else None,
        confirmed_lengths=confirmed.contiguous(),
    )
