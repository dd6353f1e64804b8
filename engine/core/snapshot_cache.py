"""Decides where a sequence's recurrent state is copied to a snapshot, from which a prefix cache hit can go on."""

from dataclasses import dataclass, field

from surefoot.engine.core.hybrid_cache import HybridCache, TableChanges, resume_points
from surefoot.engine.core.scheduler import SchedulerSequence
from surefoot.engine.core.snapshot_pool import SnapshotPool, Use
from surefoot.kernels.paging import BLOCK_SIZE

_REPLY_INTERVAL = 4  # in blocks, between the snapshots of a reply; only its latest is kept


@dataclass
class _Snapshots:
    """One sequence's snapshots. Positions are in blocks."""

    points: dict[int, Use]  # of its prompt
    planned_end: int  # every position up to this has been given its snapshot, or none
    pending: dict[int, int] = field(default_factory=dict)  # ids by position; the device may not have reached them yet
    latest_of_reply: bytes = b""  # its block hash
    changes: TableChanges = field(default_factory=TableChanges)


class SnapshotCache(HybridCache):
    """The kernels take snapshots in the middle of a pass, so they cost no extra step. With none free, none is taken."""

    def __init__(self, pool: SnapshotPool) -> None:
        self.pool = pool
        self._snapshots: dict[SchedulerSequence, _Snapshots] = {}

    def longest_resumable(self, seq: SchedulerSequence, num_blocks: int) -> int:
        return next((end for end in range(num_blocks, 0, -1) if seq.block_hashes[end - 1] in self.pool), 0)

    def admit(self, seq: SchedulerSequence, num_blocks: int, num_shared_blocks: int) -> None:
        # It need not be held, as a step restores its snapshots before it takes any.
        hit = self.pool.hit(seq.block_hashes[num_blocks - 1]) if num_blocks else None
        points = dict.fromkeys(resume_points(seq, num_shared_blocks), Use.GUESS)
        if points:
            points[max(points)] = Use.NEXT_TURN if seq.keeps_cache else Use.SIBLINGS
        is_next_turn = hit is not None and hit.use is Use.NEXT_TURN  # then it parts only from its own last turn
        if num_shared_blocks in points and seq.keeps_cache and not is_next_turn:
            points[num_shared_blocks] = Use.SHARED
        changes = TableChanges(restored_snapshot=None if hit is None else hit.id)
        self._snapshots[seq] = _Snapshots(points, planned_end=num_blocks, changes=changes)

    def allocate(self, seq: SchedulerSequence, confirmed_end: int, end: int) -> None:
        own = self._snapshots[seq]
        keeps_reply = seq.keeps_cache and seq.cache_scope is not None
        for position in range(confirmed_end // BLOCK_SIZE, own.planned_end, -1):  # the latest is worth the most
            is_reply_point = (
                keeps_reply and position * BLOCK_SIZE >= seq.prefill_end and position % _REPLY_INTERVAL == 0
            )
            if is_reply_point:
                self.pool.drop_unless_hit(own.latest_of_reply)
            if (is_reply_point or position in own.points) and self.pool.num_free:
                own.pending[position] = self.pool.allocate()
                own.changes.new_entries.append((position - 1, own.pending[position]))
        own.planned_end = max(own.planned_end, confirmed_end // BLOCK_SIZE)

    def take_changes(self, seq: SchedulerSequence) -> TableChanges:
        own = self._snapshots[seq]
        changes = own.changes
        own.changes = TableChanges()
        return changes

    def complete(self, seq: SchedulerSequence, confirmed_end: int) -> None:
        own = self._snapshots[seq]
        for position in sorted(position for position in own.pending if position * BLOCK_SIZE <= confirmed_end):
            block_hash = seq.block_hashes[position - 1]
            self.pool.publish(own.pending.pop(position), block_hash, own.points.get(position, Use.NEXT_TURN))
            if position not in own.points:
                own.latest_of_reply = block_hash

    def free(self, seq: SchedulerSequence) -> None:
        for snapshot in self._snapshots.pop(seq).pending.values():
            self.pool.release(snapshot)
