"""The blocks of layers with a sliding window. They have their own pool, and are freed as the window passes."""

from collections import deque
from dataclasses import dataclass, field

from surefoot.engine.core.block_pool import Block, BlockPool
from surefoot.engine.core.hybrid_cache import HybridCache, TableChanges, resume_points
from surefoot.engine.core.scheduler import SchedulerSequence
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for

_LAST_POINT_FROM_START = 128  # in blocks; each point keeps a window, and a long context is to cost little more than one


@dataclass
class _Window:
    """One sequence's blocks."""

    first: int  # the index of the first that it still holds
    blocks: deque[Block]
    points: set[int]
    num_published: int
    changes: TableChanges = field(default_factory=TableChanges)

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class WindowCache(HybridCache):
    """A freed block stays in the prefix cache if a resume point needs it. Any other is the first to be used again."""

    def __init__(self, pool: BlockPool, window: int) -> None:
        self.pool = pool
        self._blocks_behind = blocks_for(window - 1)  # that the first token of a block reads
        self._windows: dict[SchedulerSequence, _Window] = {}

    @property
    def usage(self) -> float:
        return 1 - self.pool.num_free / self.pool.size

    def longest_resumable(self, seq: SchedulerSequence, num_blocks: int) -> int:
        end = num_blocks
        for index in reversed(range(num_blocks)):
            if index < end - self._blocks_behind:
                break
            if self.pool.find(seq.block_hashes[index]) is None:
                end = index
        return end

    def can_admit(self, seq: SchedulerSequence, num_blocks: int, num_running: int) -> bool:
        """A prefill takes its blocks chunk by chunk, so it needs room for only one window."""
        hits = self._hits(seq, num_blocks)
        needed = min(len(hits) + blocks_for(len(seq.tokens)) - num_blocks, self._blocks_behind + 1)
        return needed - sum(block.ref_count > 0 for block in hits) + num_running <= self.pool.num_free

    def admit(self, seq: SchedulerSequence, num_blocks: int, num_shared_blocks: int) -> None:
        hits = self._hits(seq, num_blocks)
        points = resume_points(seq, num_shared_blocks, _LAST_POINT_FROM_START)
        window = _Window(num_blocks - len(hits), deque(hits), points | {num_blocks}, num_published=num_blocks)
        for index, block in enumerate(hits, window.first):
            self.pool.share(block)
            block.is_kept |= seq.keeps_cache
            window.changes.new_entries.append((index, block.id))
        self._windows[seq] = window

    def capacity(self, seq: SchedulerSequence) -> float:
        return (self._windows[seq].end + self.pool.num_free) * BLOCK_SIZE

    def allocate(self, seq: SchedulerSequence, confirmed_end: int, end: int) -> None:
        window = self._windows[seq]
        for index in range(window.end, blocks_for(end)):
            window.blocks.append(self.pool.allocate())
            window.changes.new_entries.append((index, window.blocks[-1].id))

    def take_changes(self, seq: SchedulerSequence) -> TableChanges:
        window = self._windows[seq]
        changes = window.changes
        window.changes = TableChanges()
        return changes

    def complete(self, seq: SchedulerSequence, confirmed_end: int) -> None:
        window = self._windows[seq]
        for index in range(window.num_published, seq.num_published_blocks):
            self.pool.publish(window.blocks[index - window.first], seq.block_hashes[index], seq.keeps_cache)
        window.num_published = seq.num_published_blocks
        while window.first < seq.num_computed_tokens // BLOCK_SIZE - self._blocks_behind:
            block = window.blocks.popleft()
            self.pool.release([block])
            if not any(point - self._blocks_behind <= window.first < point for point in window.points):
                self.pool.recycle(block)
            window.first += 1

    def free(self, seq: SchedulerSequence) -> None:
        """Its last window stays cached, for the next turn of a chat."""
        self.pool.release(self._windows.pop(seq).blocks)

    def _hits(self, seq: SchedulerSequence, num_blocks: int) -> list[Block]:
        hashes = seq.block_hashes[max(0, num_blocks - self._blocks_behind) : num_blocks]
        return [block for block_hash in hashes if (block := self.pool.find(block_hash))]
