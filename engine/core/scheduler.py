"""Continuous batching with chunked prefill: which tokens run in the next step, in which slots and blocks.

With async scheduling, a step is scheduled before the results of the one before it are known. The host then has only an
upper bound on a sequence's length. So a step's tokens are given by their distance from the sequence's end, and the
device, which knows the true length, turns that into positions.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, inf
from operator import attrgetter
from typing import Generic, TypeVar

from surefoot.engine.core.block_pool import Block, BlockPool, extend_hashes
from surefoot.engine.core.hybrid_cache import HybridCache, TableChanges
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for


@dataclass(eq=False, kw_only=True)
class SchedulerSequence:
    """The part of a sequence that the scheduler works with."""

    tokens: list[int]  # the prompt, then the confirmed reply
    max_length: int
    max_draft_len: int = 0
    needs_host_sync: bool = False  # each step must wait for the host to read the one before, for a logits processor
    sits_out: bool = False  # it keeps its slot and blocks, but is left out of steps
    cache_scope: bytes | None = b""  # only sequences of one scope share cached blocks; None shares none
    keeps_cache: bool = True  # whether its shared blocks are worth keeping after it has left
    prompt_logprobs_start: int | None = None  # logits are wanted from this position on, so it cannot be a cache hit

    # Set by the scheduler:
    slot: int | None = None
    blocks: list[Block] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    prefill_end: int = 0  # len(tokens) when it was last admitted
    has_sampled: bool = False  # its reply has begun, so after a preemption it goes before other prompts
    num_computed_tokens: int = 0  # confirmed positions that are in the target's KV cache
    num_inflight_tokens: int = 0  # positions past those that steps in flight may add
    num_cached_tokens: int | None = None  # prefix cache hits, at its first admission
    num_published_blocks: int = 0  # offered to the prefix cache
    num_synced_blocks: int = 0  # that the device's block table has
    num_draft_kv_blocks: int = 0  # marked as having the drafter's KV

    # Set by the scheduler at admission, and then moved on by the drafter:
    num_draft_computed_tokens: int = 0  # positions known to be in the drafter's KV cache

    @property
    def start_bound(self) -> int:
        """The position at which the next step starts: exact during prefill, and an upper bound afterwards."""
        return self.num_computed_tokens + self.num_inflight_tokens

    @property
    def is_prefilling(self) -> bool:
        return self.start_bound < self.prefill_end

    @property
    def num_uncomputed_tokens(self) -> int:
        """Confirmed tokens that the target will not have run when the next step starts."""
        return max(1, self.prefill_end - self.start_bound)


Seq = TypeVar("Seq", bound=SchedulerSequence)


@dataclass
class ScheduledSequence(Generic[Seq]):
    """One sequence's share of a step: `num_tokens` confirmed tokens, then a draft."""

    seq: Seq
    slot: int
    slot_generation: int  # if the slot has changed hands when the results arrive, they are dropped
    num_tokens: int
    max_draft_len: int  # the room for a draft; once the step is launched, the length of the draft
    distance_from_end: int  # how far before the end of its confirmed tokens the step starts
    start_bound: int  # the position of its first token, or an upper bound on that
    end_bound: int  # start_bound + num_tokens
    is_prefill: bool
    samples: bool  # whether the step reaches its last confirmed token, and so gives it a new one
    host_has_all_tokens: bool  # false if an earlier step of the sequence is in flight
    first_new_block: int  # where `new_block_ids` go in its row of the block table
    new_block_ids: list[int]
    hybrid_changes: TableChanges | None  # for a model with a `HybridCache`

    @property
    def is_admission(self) -> bool:
        """Whether this is the sequence's first step in its slot."""
        return self.first_new_block == 0


@dataclass(frozen=True)
class SchedulerLimits:
    num_slots: int
    token_budget: int  # for one step
    hash_lookahead: int = 0  # tokens past a block's end that the drafter's KV in that block depends on
    draft_share: float = 0.0  # of the budget, which prefill chunks leave to drafts that want it
    drafter_is_recurrent: bool = False  # it has no snapshots, so a prefix cache hit is of no use to it


def _unit_cost(_: SchedulerSequence) -> float:
    return 1.0


class Scheduler(Generic[Seq]):
    """First come, first served. When blocks run out, drafts shrink first, and then the newest sequence is preempted."""

    def __init__(self, pool: BlockPool, limits: SchedulerLimits, hybrid_cache: HybridCache | None = None) -> None:
        self.pool = pool
        self.hybrid_cache = hybrid_cache or HybridCache()
        self.waiting: deque[Seq] = deque()
        self.running: list[Seq] = []
        self.num_preemptions = 0
        self._limits = limits
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._slot_generations = [0] * limits.num_slots
        self._budget = 0  # tokens left in the step that is being scheduled
        self._prefill_cost_left = inf
        self._row_cost: Callable[[Seq], float] = _unit_cost

    def add(self, seq: Seq) -> None:
        """Queues a sequence, whose `max_length` must fit the empty pool."""
        self.waiting.append(seq)

    def remove(self, seq: Seq) -> None:
        """Frees a sequence that has finished or was aborted, if it is still here."""
        if seq.slot is not None:
            self._free(seq)
        elif seq in self.waiting:
            self.waiting.remove(seq)

    def schedule(
        self,
        max_draft_len: Callable[[Seq], int] = attrgetter("max_draft_len"),
        max_prefill_cost: float = inf,
        row_cost: Callable[[Seq], float] = _unit_cost,
    ) -> list[ScheduledSequence[Seq]]:
        """Plans one step, with room for a draft of up to `max_draft_len(seq)` tokens for each decoding sequence.

        Confirmed tokens get the blocks first, and the budget too, but for the drafts' share of it. Prefill ends
        with the row that reaches `max_prefill_cost`, where each of a sequence's rows costs `row_cost(seq)`.
        Preempted replies get their rows before prompts do.
        """
        self._prefill_cost_left = max_prefill_cost
        self._row_cost = row_cost
        wanted = {seq: length for seq in self.running if not seq.is_prefilling and (length := max_draft_len(seq))}
        spare_budget = max(0, self._limits.token_budget - len(self.running))
        reserved = min(sum(wanted.values()), int(self._limits.draft_share * spare_budget))
        self._budget = self._limits.token_budget - reserved
        num_tokens: dict[Seq, int] = {}
        preemptions_before = self.num_preemptions
        for seq in self.running:  # preemption shortens this list, from its end
            if self._budget and self._is_runnable(seq) and self._make_room(seq) and not seq.is_prefilling:
                num_tokens[seq] = self._take_tokens(seq)
        may_admit = self.num_preemptions == preemptions_before
        prefilling = [seq for seq in self.running if seq.is_prefilling]
        resuming = [seq for seq in prefilling if seq.has_sampled]
        num_tokens |= self._continue_prefills(resuming)
        while may_admit and self.waiting and self.waiting[0].has_sampled and (admitted := self._admit_next()):
            num_tokens[admitted] = self._take_tokens(admitted)
        num_tokens |= self._continue_prefills([seq for seq in prefilling if not seq.has_sampled])
        while may_admit and self.waiting and (admitted := self._admit_next()):
            num_tokens[admitted] = self._take_tokens(admitted)
        self._budget += reserved
        return self._add_drafts(num_tokens, wanted)

    def shorten_draft(self, entry: ScheduledSequence[Seq], draft_len: int) -> None:
        """Records that a launched draft has at most this many tokens, which tightens the next step's bounds."""
        entry.seq.num_inflight_tokens -= entry.max_draft_len - draft_len
        entry.max_draft_len = draft_len

    def is_current(self, entry: ScheduledSequence[Seq]) -> bool:
        """False if the sequence has finished, or been aborted or preempted, since the step was scheduled."""
        return self._slot_generations[entry.slot] == entry.slot_generation

    def complete(self, entry: ScheduledSequence[Seq], num_accepted: int) -> None:
        """Records a finished step, once its new tokens are in `seq.tokens`. Rejected drafts are simply not counted."""
        seq = entry.seq
        seq.has_sampled |= entry.samples
        seq.num_inflight_tokens -= entry.num_tokens + entry.max_draft_len
        confirmed_end = min(seq.num_computed_tokens + entry.num_tokens, len(seq.tokens) - 1)
        seq.num_computed_tokens = min(confirmed_end + num_accepted, len(seq.tokens) - 1)
        while seq.cache_scope is not None and seq.num_published_blocks < seq.num_computed_tokens // BLOCK_SIZE:
            index = seq.num_published_blocks
            self.pool.publish(seq.blocks[index], self._block_hash(seq, index), seq.keeps_cache)
            seq.num_published_blocks += 1
        while seq.num_draft_kv_blocks < min(seq.num_computed_tokens, seq.num_draft_computed_tokens) // BLOCK_SIZE:
            seq.blocks[seq.num_draft_kv_blocks].has_draft_kv = True
            seq.num_draft_kv_blocks += 1
        self.hybrid_cache.complete(seq, confirmed_end)

    def _continue_prefills(self, seqs: list[Seq]) -> dict[Seq, int]:
        """Gives rows to running prefills, for as long as there is room. They have all but their window's blocks."""
        return {seq: self._take_tokens(seq) for seq in seqs if self._is_runnable(seq) and self._has_hybrid_room(seq)}

    def _is_runnable(self, seq: Seq) -> bool:
        waits_for_host = seq.needs_host_sync and seq.num_inflight_tokens > 0 and not seq.is_prefilling
        may_reach_max_length = seq.start_bound + 1 >= seq.max_length  # through the steps in flight
        lacks_room = seq.is_prefilling and not self._has_room_for_prefill()
        waits_for_own_blocks = seq.num_inflight_tokens > 0 and not self._has_hybrid_room(seq)  # its window moves on
        return not (waits_for_host or may_reach_max_length or lacks_room or waits_for_own_blocks or seq.sits_out)

    def _has_hybrid_room(self, seq: Seq) -> bool:
        return seq.start_bound < self.hybrid_cache.capacity(seq)

    def _has_room_for_prefill(self) -> bool:
        return self._budget > 0 and self._prefill_cost_left > 0

    def _block_hash(self, seq: Seq, index: int) -> bytes:
        hashes = seq.block_hashes
        if len(hashes) <= index:
            extend_hashes(hashes, seq.tokens, seq.cache_scope or b"", self._limits.hash_lookahead, index + 1)
        return hashes[index]

    def _cached_prefix(self, seq: Seq) -> list[Block] | None:
        """Returns the sequence's prefix cache hits.

        Returns None if a running prefill is about to publish the next block, as waiting beats computing it twice.
        """
        if seq.cache_scope is None:
            return []
        # The last token always runs, for its logits.
        reusable = len(seq.tokens) - 1 if seq.prompt_logprobs_start is None else seq.prompt_logprobs_start
        hits: list[Block] = []
        for index in range(reusable // BLOCK_SIZE):
            block_hash = self._block_hash(seq, index)
            block = self.pool.find(block_hash)
            if block is None:
                return None if self._is_being_prefilled(index, block_hash) else hits
            hits.append(block)
        return hits

    def _is_being_prefilled(self, index: int, block_hash: bytes) -> bool:
        return any(
            self._block_hash(seq, index) == block_hash
            for seq in self.running
            if seq.num_published_blocks <= index < (seq.prefill_end - 1) // BLOCK_SIZE
        )

    def _admit_next(self) -> Seq | None:
        """Admits the first waiting sequence, if there is room.

        It takes the blocks for its whole prompt at once, so a prefill never has to preempt or be half wasted.
        """
        seq = self.waiting[0]
        hits = self._cached_prefix(seq) if self._free_slots and self._has_room_for_prefill() else None
        if hits is None:
            return None
        num_shared_blocks = len(hits)
        del hits[self.hybrid_cache.longest_resumable(seq, len(hits)) :]
        needed = blocks_for(len(seq.tokens)) - sum(block.ref_count > 0 for block in hits)
        # Each running sequence needs a block to grow into, or it would soon preempt this one.
        if needed + len(self.running) > self.pool.num_free:
            return None
        if not self.hybrid_cache.can_admit(seq, len(hits), len(self.running)):
            return None
        for block in hits:
            self.pool.share(block)
        self.hybrid_cache.admit(seq, len(hits), num_shared_blocks)
        self.running.append(self.waiting.popleft())
        seq.slot = self._free_slots.pop()
        seq.blocks = hits
        seq.prefill_end = len(seq.tokens)
        seq.num_computed_tokens = len(hits) * BLOCK_SIZE
        seq.num_inflight_tokens = 0
        seq.num_published_blocks = len(hits)
        seq.num_synced_blocks = 0
        seq.num_draft_kv_blocks = next((i for i, block in enumerate(hits) if not block.has_draft_kv), len(hits))
        if self._limits.drafter_is_recurrent:
            seq.num_draft_kv_blocks = 0
        seq.num_draft_computed_tokens = seq.num_draft_kv_blocks * BLOCK_SIZE
        if seq.num_cached_tokens is None:
            seq.num_cached_tokens = seq.num_computed_tokens
        self._allocate(seq, len(seq.tokens))
        return seq

    def _allocate(self, seq: Seq, num_positions: int) -> None:
        for _ in range(blocks_for(num_positions) - len(seq.blocks)):
            seq.blocks.append(self.pool.allocate())

    def _make_room(self, seq: Seq) -> bool:
        """Preempts until there is a block for the sequence's next position. False if it preempted the sequence."""
        while blocks_for(seq.start_bound + 1) - len(seq.blocks) > self.pool.num_free or not self._has_hybrid_room(seq):
            newest = self.running[-1]
            self._free(newest)
            self.waiting.appendleft(newest)
            self.num_preemptions += 1
            if newest is seq:
                return False
        return True

    def _free(self, seq: Seq) -> None:
        assert seq.slot is not None
        self.running.remove(seq)
        self.pool.release(seq.blocks)
        self.hybrid_cache.free(seq)
        self._slot_generations[seq.slot] += 1
        self._free_slots.append(seq.slot)
        seq.slot = None
        seq.blocks = []

    def _take_tokens(self, seq: Seq) -> int:
        """Gives the sequence's confirmed tokens their budget and blocks. Returns how many will run."""
        num_tokens = min(seq.num_uncomputed_tokens, self._budget)
        if seq.is_prefilling:
            row_cost = self._row_cost(seq)
            hybrid_room = self.hybrid_cache.capacity(seq) - seq.start_bound
            num_tokens = ceil(min(num_tokens, self._prefill_cost_left / row_cost, hybrid_room))
            self._prefill_cost_left -= num_tokens * row_cost
        end = seq.start_bound + num_tokens
        self._allocate(seq, end)
        self.hybrid_cache.allocate(seq, end, end)
        self._budget -= num_tokens
        return num_tokens

    def _add_drafts(self, num_tokens: dict[Seq, int], wanted: dict[Seq, int]) -> list[ScheduledSequence[Seq]]:
        """Shares what is left of the budget evenly among the drafts, and returns the step."""
        drafting = {seq for seq in num_tokens if seq in wanted}
        scheduled = []
        for seq, count in num_tokens.items():
            draft_len = 0
            if seq in drafting:
                share = -(-self._budget // len(drafting))  # rounded up
                draft_len = min(share, wanted[seq])
                drafting.remove(seq)
            scheduled.append(self._schedule_sequence(seq, count, draft_len))
        return scheduled

    def _schedule_sequence(self, seq: Seq, num_tokens: int, draft_len: int) -> ScheduledSequence[Seq]:
        assert seq.slot is not None
        start = seq.start_bound
        # A draft must fit the free blocks, and leave room under max_length for the target's own token after it.
        capacity = int(min((len(seq.blocks) + self.pool.num_free) * BLOCK_SIZE, self.hybrid_cache.capacity(seq)))
        draft_len = min(draft_len, capacity - start - 1, seq.max_length - start - 2)
        self._allocate(seq, start + num_tokens + draft_len)
        self.hybrid_cache.allocate(seq, start + num_tokens, start + num_tokens + draft_len)
        entry = ScheduledSequence(
            seq=seq,
            slot=seq.slot,
            slot_generation=self._slot_generations[seq.slot],
            num_tokens=num_tokens,
            max_draft_len=draft_len,
            distance_from_end=seq.num_uncomputed_tokens,
            start_bound=start,
            end_bound=start + num_tokens,
            is_prefill=seq.is_prefilling,
            samples=num_tokens == seq.num_uncomputed_tokens,
            host_has_all_tokens=seq.num_inflight_tokens == 0,
            first_new_block=seq.num_synced_blocks,
            new_block_ids=[block.id for block in seq.blocks[seq.num_synced_blocks :]],
            hybrid_changes=self.hybrid_cache.take_changes(seq),
        )
        seq.num_synced_blocks = len(seq.blocks)
        seq.num_inflight_tokens += num_tokens + draft_len
        self._budget -= draft_len
        return entry
