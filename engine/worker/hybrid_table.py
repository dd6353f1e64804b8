"""The device's side of a `HybridCache`: the table of window blocks, or that of snapshots."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.engine.core.scheduler import ScheduledSequence
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.models.base import LanguageModel
from surefoot.kernels.paging import NO_SNAPSHOT, CacheSize, Restore
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.runtime.transfer import write_entries
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.device_state import DeviceState


class HybridTable:
    """Has the shape of the block table."""

    def __init__(self, model: LanguageModel, device_state: DeviceState, size: CacheSize) -> None:
        self._model = model
        self._is_recurrent = model.cache_cost.state_bytes > 0
        self._table = lazy_zeros(device_state.block_table.shape, torch.int64, device_state.device)
        self._table[device_state.slot_state.pad_slot] = NO_SNAPSHOT if self._is_recurrent else size.num_window_blocks
        if not self._is_recurrent:
            device_state.window_table = self._table

    def update(self, entries: Sequence[ScheduledSequence[SequenceState]]) -> None:
        """Makes the changes that the scheduler has listed for a step."""
        new_entries: list[int] = []  # the slot, the column and the id of each
        restores = []
        for entry in entries:
            changes = entry.hybrid_changes
            assert changes is not None
            if entry.is_admission and self._is_recurrent:
                self._table[entry.slot].fill_(NO_SNAPSHOT)
            if changes.restored_snapshot is not None:
                restores.append(Restore(entry.slot, changes.restored_snapshot, entry.start_bound))
            for column, value in changes.new_entries:
                new_entries += (entry.slot, column, value)
        write_entries(self._table, new_entries)
        if restores:
            self._model.restore_states(restores)

    def added_to(self, batch: PagedBatch, lengths: Tensor) -> PagedBatch:
        """`lengths` has the number of confirmed tokens of each sequence in the batch."""
        if self._is_recurrent:
            return replace(batch, snapshot_table=self._table, confirmed_lengths=lengths)
        return replace(batch, window_table=self._table)
