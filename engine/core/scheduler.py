"""Continuous batching: which tokens run in the next step, in which slots and blocks.

A step may be scheduled before the results of the one before it are known. The host then has only an upper bound on
a sequence's length, so work is described by its distance from the end, which the device resolves.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from surefoot.engine.core.block_pool import Block, BlockPool, chain_hash
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for


@dataclass(eq=False, kw_only=True)
class SchedulerSequence:
    """One reply, as the scheduler sees it."""

    tokens: list[int]  # the prompt, then the confirmed reply
    max_length: int
    max_drafts: int = 0
    needs_host_sync: bool = False  # a step needs the host to have read the one before, as a grammar does
    cache_scope: bytes | None = b""  # blocks are shared within a scope; None shares none
    keeps_cache: bool = True  # whether its shared blocks are worth memory once it has left
    unscored_from: int | None = None  # logits are wanted from this prompt position on, so it cannot come from cache

    slot: int | None = None
    blocks: list[Block] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    num_computed_tokens: int = 0  # confirmed positions whose target KV is written
    num_inflight_tokens: int = 0  # positions past those that steps in flight may add
    prefill_end: int = 0  # len(tokens) when it was admitted
    num_draft_computed_tokens: int = 0  # positions known to have draft KV; the drafter moves it on
    published: int = 0  # blocks offered to the prefix cache
    drafted_blocks: int = 0  # blocks known to have draft KV
    num_synced_blocks: int = 0  # blocks that the device's table has
    cached_tokens: int | None = None  # of the prompt, at its first admission

    @property
    def start_bound(self) -> int:
        """Where the next step starts: exactly during prefill, and at most afterwards."""
        return self.num_computed_tokens + self.num_inflight_tokens

    @property
    def is_prefilling(self) -> bool:
        return self.start_bound < self.prefill_end

    @property
    def num_uncomputed_tokens(self) -> int:
        """Confirmed tokens that the target will not have seen when the next step starts."""
        return max(1, self.prefill_end - self.start_bound)


S = TypeVar("S", bound=SchedulerSequence)


@dataclass
class ScheduledSequence(Generic[S]):
    """One sequence's share of a step: `size` confirmed tokens, starting `back` from its end, then drafts."""

    sequence: S
    slot: int
    generation: int  # of the slot; if that has moved on when the results arrive, they are dropped
    back: int
    size: int
    drafts: int
    start_bound: int
    is_prefill: bool
    new_blocks: tuple[int, list[int]]  # where they go in the block table, and their ids
    is_up_to_date: bool  # whether the host had all of the sequence's confirmed tokens

    @property
    def samples(self) -> bool:
        return self.size == self.back

    @property
    def is_admission(self) -> bool:
        """Whether the slot is new to the sequence, as its block table then is."""
        return self.new_blocks[0] == 0


@dataclass(frozen=True)
class SchedulerLimits:
    slots: int
    token_budget: int
    hash_lookahead: int = 0  # tokens past a block's end that its draft KV depends on, as an EAGLE head's does on one


class Scheduler(Generic[S]):
    """First come, first served. When blocks run out, drafts go first and then the newest sequence, to be recomputed."""

    def __init__(self, pool: BlockPool, limits: SchedulerLimits) -> None:
        self.pool = pool
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self._limits = limits
        self._free_slots = list(reversed(range(limits.slots)))
        self._generations = [0] * limits.slots
        self._budget = 0

    def add(self, sequence: S) -> None:
        """Its `max_length` must fit the empty pool."""
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Ends a sequence that has finished or is aborted, if it is still here."""
        if sequence.slot is not None:
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[ScheduledSequence[S]]:
        """Confirmed tokens get the budget and the blocks first, so that drafts never hold up a prefill."""
        self._budget = self._limits.token_budget
        sizes: dict[S, int] = {}
        preemptions = self.preemptions
        for sequence in self.running:  # preemption shortens the list from its end
            waits = sequence.needs_host_sync and sequence.num_inflight_tokens and not sequence.is_prefilling
            if (
                self._budget
                and not waits
                and sequence.start_bound + 1 < sequence.max_length
                and self._make_room(sequence)
            ):
                sizes[sequence] = self._take_tokens(sequence)
        while self.preemptions == preemptions and self.waiting and self._budget and self._admit_next():
            sizes[self.running[-1]] = self._take_tokens(self.running[-1])

        plan, drafting = [], sum(1 for sequence in sizes if sequence.max_drafts and not sequence.is_prefilling)
        for sequence, size in sizes.items():
            share = 0
            if sequence.max_drafts and not sequence.is_prefilling:
                share, drafting = -(-self._budget // drafting), drafting - 1
            plan.append(self._assign(sequence, size, min(share, sequence.max_drafts)))
        return plan

    def shorten(self, work: ScheduledSequence[S], drafts: int) -> None:
        """Records that launched work has at most this many drafts, which tightens the next step's bounds."""
        work.sequence.num_inflight_tokens -= work.drafts - drafts
        work.drafts = drafts

    def is_current(self, work: ScheduledSequence[S]) -> bool:
        return self._generations[work.slot] == work.generation

    def complete(self, work: ScheduledSequence[S], accepted: int) -> None:
        """Records current work, once its new tokens are in `sequence.tokens`. Rejected drafts are just not counted."""
        sequence = work.sequence
        sequence.num_inflight_tokens -= work.size + work.drafts
        sequence.num_computed_tokens = min(
            sequence.num_computed_tokens + work.size + accepted, len(sequence.tokens) - 1
        )
        while sequence.cache_scope is not None and sequence.published < sequence.num_computed_tokens // BLOCK_SIZE:
            self.pool.publish(
                sequence.blocks[sequence.published], self._hash(sequence, sequence.published), sequence.keeps_cache
            )
            sequence.published += 1
        while (
            sequence.drafted_blocks
            < min(sequence.num_computed_tokens, sequence.num_draft_computed_tokens) // BLOCK_SIZE
        ):
            sequence.blocks[sequence.drafted_blocks].has_draft_kv = True
            sequence.drafted_blocks += 1

    def _hash(self, sequence: S, index: int) -> bytes:
        while (known := len(sequence.hashes)) <= index:
            tokens = sequence.tokens[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE + self._limits.hash_lookahead]
            sequence.hashes.append(chain_hash(sequence.hashes[-1] if known else sequence.cache_scope or b"", tokens))
        return sequence.hashes[index]

    def _cached_prefix(self, sequence: S) -> list[Block] | None:
        """None if a running prefill is about to supply the next block: waiting for it beats computing it twice."""
        hits: list[Block] = []
        # The last token always runs, for its logits.
        reusable = len(sequence.tokens) - 1 if sequence.unscored_from is None else sequence.unscored_from
        for index in range(0 if sequence.cache_scope is None else reusable // BLOCK_SIZE):
            wanted = self._hash(sequence, index)
            if (block := self.pool.find(wanted)) is None:
                makers = (s for s in self.running if s.published <= index < (s.prefill_end - 1) // BLOCK_SIZE)
                return None if any(self._hash(maker, index) == wanted for maker in makers) else hits
            hits.append(block)
        return hits

    def _admit_next(self) -> bool:
        """Takes blocks for the whole prompt at once, so that a prefill never has to preempt or be half wasted."""
        sequence = self.waiting[0]
        if not self._free_slots or (hits := self._cached_prefix(sequence)) is None:
            return False
        needed = blocks_for(len(sequence.tokens)) - sum(block.references > 0 for block in hits)
        if needed + len(self.running) > self.pool.free:  # without a block each to grow into, they would soon evict it
            return False
        for block in hits:
            self.pool.share(block)
        self.running.append(self.waiting.popleft())
        sequence.slot = self._free_slots.pop()
        sequence.blocks, sequence.published, sequence.num_synced_blocks = hits, len(hits), 0
        sequence.num_computed_tokens, sequence.num_inflight_tokens, sequence.prefill_end = (
            len(hits) * BLOCK_SIZE,
            0,
            len(sequence.tokens),
        )
        sequence.drafted_blocks = next((i for i, block in enumerate(hits) if not block.has_draft_kv), len(hits))
        sequence.num_draft_computed_tokens = sequence.drafted_blocks * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_computed_tokens
        self._grow(sequence, len(sequence.tokens))
        return True

    def _grow(self, sequence: S, positions: int) -> None:
        sequence.blocks.extend(self.pool.allocate() for _ in range(blocks_for(positions) - len(sequence.blocks)))

    def _make_room(self, sequence: S) -> bool:
        """Frees a block for the next position if it needs one. False if that cost the sequence its own place."""
        while blocks_for(sequence.start_bound + 1) - len(sequence.blocks) > self.pool.free:
            newest = self.running[-1]
            self._vacate(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _vacate(self, sequence: S) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        self._generations[sequence.slot] += 1
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.blocks = None, []

    def _take_tokens(self, sequence: S) -> int:
        size = min(sequence.num_uncomputed_tokens, self._budget)
        self._grow(sequence, sequence.start_bound + size)
        self._budget -= size
        return size

    def _assign(self, sequence: S, size: int, most_drafts: int) -> ScheduledSequence[S]:
        assert sequence.slot is not None
        start, back, is_prefill = sequence.start_bound, sequence.num_uncomputed_tokens, sequence.is_prefilling
        room = (len(sequence.blocks) + self.pool.free) * BLOCK_SIZE
        drafts = min(most_drafts, room - start - 1, sequence.max_length - start - 2)
        is_up_to_date = not sequence.num_inflight_tokens

        self._grow(sequence, start + size + drafts)
        new_blocks = sequence.num_synced_blocks, [block.id for block in sequence.blocks[sequence.num_synced_blocks :]]
        sequence.num_synced_blocks = len(sequence.blocks)
        sequence.num_inflight_tokens += size + drafts
        self._budget -= drafts
        return ScheduledSequence(
            sequence=sequence,
            slot=sequence.slot,
            generation=self._generations[sequence.slot],
            back=back,
            size=size,
            drafts=drafts,
            start_bound=start,
            is_prefill=is_prefill,
            new_blocks=new_blocks,
            is_up_to_date=is_up_to_date,
        )
