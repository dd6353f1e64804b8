"""Snapshots of recurrent states, from which a prefix cache hit goes on. The least recently used gives way."""

from dataclasses import dataclass, field

from surefoot.engine.core.block_pool import Block, BlockPool
from surefoot.engine.core.scheduler import SchedulerSequence
from surefoot.engine.core.tail_cache import TableChanges, TailCache
from surefoot.kernels.paging import BLOCK_SIZE

_REPLY_INTERVAL = 4  # in blocks, between the snapshots of a reply; only its latest is kept


@dataclass
class _Snapshots:
    """One sequence's snapshots. Positions are in blocks."""

    points: set[int]
    planned_end: int  # every position up to this has been given its snapshot, or none
    pending: dict[int, Block] = field(default_factory=dict)  # by position; the device may not have reached them yet
    latest_of_reply: Block | None = None
    changes: TableChanges = field(default_factory=TableChanges)


class SnapshotCache(TailCache):
    """A `Block` of the pool stands for a snapshot, under the hash of the block at whose end it was taken.

    The kernels take snapshots in the middle of a pass, so they cost no extra step. Without a free one, none is taken.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self._snapshots: dict[SchedulerSequence, _Snapshots] = {}

    def longest_resumable(self, seq: SchedulerSequence, num_blocks: int) -> int:
        return next((end for end in range(num_blocks, 0, -1) if self.pool.find(seq.block_hashes[end - 1])), 0)

    def admit(self, seq: SchedulerSequence, num_blocks: int, points: set[int]) -> None:
        own = self._snapshots[seq] = _Snapshots(points, planned_end=num_blocks)
        if num_blocks and (hit := self.pool.find(seq.block_hashes[num_blocks - 1])):
            # It need not be held, as a step restores its snapshots before it takes any. This only marks it as used.
            self.pool.share(hit)
            self.pool.release([hit])
            own.changes.restored_snapshot = hit.id

    def allocate(self, seq: SchedulerSequence, confirmed_end: int, end: int) -> None:
        own = self._snapshots[seq]
        for position in range(confirmed_end // BLOCK_SIZE, own.planned_end, -1):  # the latest is worth the most
            in_reply = position * BLOCK_SIZE >= seq.prefill_end and seq.keeps_cache and seq.cache_scope is not None
            is_due = position in own.points or (in_reply and position % _REPLY_INTERVAL == 0)
            if is_due and self.pool.num_free:
                own.pending[position] = self.pool.allocate()
                own.changes.new_entries.append((position - 1, own.pending[position].id))
        own.planned_end = max(own.planned_end, confirmed_end // BLOCK_SIZE)

    def take_changes(self, seq: SchedulerSequence) -> TableChanges:
        own = self._snapshots[seq]
        changes = own.changes
        own.changes = TableChanges()
        return changes

    def complete(self, seq: SchedulerSequence, confirmed_end: int) -> None:
        own = self._snapshots[seq]
        for position in sorted(position for position in own.pending if position * BLOCK_SIZE <= confirmed_end):
            snapshot = own.pending.pop(position)
            self.pool.publish(snapshot, seq.block_hashes[position - 1], seq.keeps_cache)
            self.pool.release([snapshot])
            if position not in own.points:
                if own.latest_of_reply is not None:
                    self.pool.recycle(own.latest_of_reply)
                own.latest_of_reply = snapshot

    def free(self, seq: SchedulerSequence) -> None:
        self.pool.release(list(self._snapshots.pop(seq).pending.values()))
