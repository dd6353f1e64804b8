"""The scheduler against a mock device that keeps, for each cached position, the text that led up to it."""

import functools
import random
from collections import Counter, deque

import pytest

from surefoot.engine.core.block_pool import BlockPool
from surefoot.engine.core.scheduler import Scheduler, SchedulerLimits, SchedulerSequence
from surefoot.engine.core.snapshot_cache import SnapshotCache
from surefoot.engine.core.snapshot_pool import SnapshotPool
from surefoot.engine.core.window_cache import WindowCache
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for

SEEDS = range(700)
HYBRID_SEEDS = range(200)


class MockWindows:
    """The layers with a window. It fails if one would read a block that was freed and used again."""

    def __init__(self, rng, num_blocks):
        self.window = rng.choice([3, 16, 17, 40])
        fewest = min(num_blocks, blocks_for(self.window) + 1)
        self.cache = WindowCache(BlockPool(rng.randint(fewest, num_blocks)), self.window)
        self.tables, self.kv = {}, {}

    def start_step(self, entry):
        self.tables[entry.slot] = self.tables.get(entry.slot, {}) | dict(entry.hybrid_changes.new_entries)

    def forward(self, slot, text, start, confirmed):
        for at in range(start, len(text)):
            self.kv[self.tables[slot][at // BLOCK_SIZE], at % BLOCK_SIZE] = text[: at + 1]
        for at in range(max(0, start - self.window + 1), len(text)):
            assert self.kv[self.tables[slot][at // BLOCK_SIZE], at % BLOCK_SIZE] == text[: at + 1]


class MockStates:
    """The recurrent layers, where a state is the text that it has taken in. It fails if one has other text."""

    def __init__(self, rng, num_blocks):
        self.cache = SnapshotCache(SnapshotPool(rng.choice([0, 1, 3, 30])))
        self.tables, self.states, self.snapshots = {}, {}, {}

    def start_step(self, entry):
        changes = entry.hybrid_changes
        if entry.is_admission:
            self.tables[entry.slot] = {}
            restored = changes.restored_snapshot
            self.states[entry.slot] = [] if restored is None else self.snapshots[restored]
            assert len(self.states[entry.slot]) == entry.start_bound
        self.tables[entry.slot] |= dict(changes.new_entries)

    def forward(self, slot, text, start, confirmed):
        saved = len(self.states[slot])
        assert saved <= start
        assert self.states[slot] == text[:saved]
        self.states[slot] = text[:confirmed]
        for column, snapshot in self.tables[slot].items():
            assert 0 <= snapshot < self.cache.pool.size
            if saved < (column + 1) * BLOCK_SIZE <= confirmed:
                self.snapshots[snapshot] = text[: (column + 1) * BLOCK_SIZE]


HYBRIDS = {"windows": MockWindows, "states": MockStates}


class MockDevice:
    """Fails if a forward pass would read KV that was not computed from the sequence's own text."""

    def __init__(self, rng, limits, hybrid):
        self.rng, self.limits, self.hybrid = rng, limits, hybrid
        self.texts, self.tables = {}, {}
        self.target_kv, self.draft_kv = {}, {}

    def forward(self, cache, slot, text, start, lookahead=0):
        addresses = [(self.tables[slot][at // BLOCK_SIZE], at % BLOCK_SIZE) for at in range(len(text) - lookahead)]
        for at, address in enumerate(addresses):
            if at >= start:
                cache[address] = text[: at + 1 + lookahead]
            assert cache[address] == text[: at + 1 + lookahead]

    def draft(self, entry, text, drafts):
        """A drafter that runs only now and then, from where the scheduler says that its cache ends."""
        seq, lookahead = entry.seq, self.limits.hash_lookahead
        assert entry.host_has_all_tokens <= (text == seq.tokens)
        if entry.max_draft_len and self.rng.random() < 0.5:
            self.forward(self.draft_kv, entry.slot, text + drafts[:-1], seq.num_draft_computed_tokens, lookahead)
            seq.num_draft_computed_tokens = len(seq.tokens) - lookahead

    def run(self, entry):
        slot = entry.slot
        if entry.is_admission:
            self.texts[slot], self.tables[slot] = list(entry.seq.tokens), {}
        self.tables[slot] |= dict(enumerate(entry.new_block_ids, entry.first_new_block))
        text = self.texts[slot]
        drafts = [self.rng.randrange(2) for _ in range(self.rng.randint(0, entry.max_draft_len))]
        self.draft(entry, text, drafts)
        start = len(text) - entry.distance_from_end
        assert 0 <= start <= entry.start_bound
        self.forward(self.target_kv, slot, text[: start + entry.num_tokens] + drafts, start)
        if self.hybrid:
            self.hybrid.forward(slot, text[: start + entry.num_tokens] + drafts, start, start + entry.num_tokens)
        accepted = self.rng.randint(0, len(drafts))
        tokens = [*drafts[:accepted], self.rng.randrange(2)] if entry.samples else []
        text += tokens
        assert len(text) <= entry.seq.max_length
        return tokens, accepted


def random_sequence(rng, stems, capacity):
    prompt = (rng.choice(stems)[: rng.randint(0, 70)] + [rng.randrange(2) for _ in range(3)])[: capacity - 1]
    return SchedulerSequence(
        tokens=prompt,
        max_length=min(capacity, len(prompt) + rng.randint(1, 90)),
        max_draft_len=rng.choice([0, 1, 5, 20]),
        keeps_cache=rng.random() < 0.7,
        needs_host_sync=rng.random() < 0.3,
        cache_scope=rng.choice([b"", b"", b"other", None]),
    )


@functools.cache
def simulate(seed, hybrid_name=None):
    """Runs random sequences to their ends, checking each step. Returns counts of what happened."""
    rng = random.Random(seed)
    pool = BlockPool(rng.randint(2, 9))
    limits = SchedulerLimits(rng.randint(1, 5), rng.choice([1, 3, 16, 40, 200]), rng.randint(0, 1))
    hybrid = HYBRIDS[hybrid_name](rng, pool.size) if hybrid_name else None
    scheduler = Scheduler(pool, limits, hybrid and hybrid.cache)
    device, depth = MockDevice(rng, limits, hybrid), rng.randint(1, 3)
    stems = [[rng.randrange(2) for _ in range(70)] for _ in range(2)]
    everyone = [random_sequence(rng, stems, pool.size * BLOCK_SIZE) for _ in range(12)]
    to_add, live, in_flight = list(everyone), [], deque()

    for _ in range(20_000):
        if not (to_add or live):
            break
        while to_add and rng.random() < 0.3:
            live.append(to_add.pop())
            scheduler.add(live[-1])
        if live and rng.random() < 0.01:
            scheduler.remove(live.pop(rng.randrange(len(live))))
        entries = scheduler.schedule()
        assert entries or in_flight or not live, "stalled"
        assert sum(entry.num_tokens + entry.max_draft_len for entry in entries) <= limits.token_budget
        for entry in entries if hybrid else ():
            hybrid.start_step(entry)
        if entries:
            in_flight.append([(entry, *device.run(entry)) for entry in entries])
        if in_flight and (len(in_flight) >= depth or not entries):
            for entry, tokens, accepted in in_flight.popleft():
                if scheduler.is_current(entry):
                    stops = bool(tokens) and rng.random() < 0.02
                    entry.seq.tokens += tokens[: rng.randint(1, len(tokens))] if stops else tokens
                    scheduler.complete(entry, accepted)
                    if stops or len(entry.seq.tokens) == entry.seq.max_length:
                        live.remove(entry.seq)
                        scheduler.remove(entry.seq)
        holders = Counter(block for seq in scheduler.running for block in seq.blocks)
        assert all(block.ref_count == count for block, count in holders.items())
        assert pool.num_free == pool.size - len(holders)

    assert not any((to_add, live, scheduler.running, scheduler.waiting)), "some request never ended"
    for each in [pool, hybrid.cache.pool] if hybrid else [pool]:
        taken = [each.allocate() for _ in range(each.size)]
        assert sorted(getattr(block, "id", block) for block in taken) == list(range(each.size))
    return Counter(preemptions=scheduler.num_preemptions, cached=sum(s.num_cached_tokens or 0 for s in everyone))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_ends_and_every_block_comes_back(seed):
    simulate(seed)


def test_the_seeds_together_preempt_and_hit_the_prefix_cache():
    totals = sum(map(simulate, SEEDS), Counter())
    assert totals["preemptions"] > 400
    assert totals["cached"] > 4000


@pytest.mark.parametrize("hybrid_name", HYBRIDS)
def test_windows_and_states_hold_each_sequences_own_text(hybrid_name):
    totals = sum((simulate(seed, hybrid_name) for seed in HYBRID_SEEDS), Counter())
    assert totals["preemptions"] > 80
    assert totals["cached"] > 400


def run_step(scheduler):
    entries = scheduler.schedule()
    for entry in entries:
        entry.seq.tokens += [0] * entry.samples
        scheduler.complete(entry, num_accepted=0)
    return entries


def test_prefill_is_chunked_beside_decoding_and_drafts_get_what_is_left():
    scheduler = Scheduler(BlockPool(20), SchedulerLimits(num_slots=2, token_budget=10))
    scheduler.add(SchedulerSequence(tokens=[1], max_length=50, max_draft_len=3))
    run_step(scheduler)
    scheduler.add(SchedulerSequence(tokens=[2] * 16, max_length=50, max_draft_len=9))
    steps = [[(entry.num_tokens, entry.max_draft_len) for entry in run_step(scheduler)] for _ in range(3)]
    assert steps == [[(1, 0), (9, 0)], [(1, 2), (7, 0)], [(1, 3), (1, 5)]]


def test_drafts_keep_their_share_of_the_budget_beside_a_prefill():
    scheduler = Scheduler(BlockPool(20), SchedulerLimits(num_slots=2, token_budget=21, draft_share=0.25))
    scheduler.add(SchedulerSequence(tokens=[1], max_length=50, max_draft_len=8))
    run_step(scheduler)
    scheduler.add(SchedulerSequence(tokens=[2] * 40, max_length=50, max_draft_len=8))
    assert [(entry.num_tokens, entry.max_draft_len) for entry in run_step(scheduler)] == [(1, 5), (15, 0)]
    without_drafts = scheduler.schedule(lambda _: 0)
    assert [(entry.num_tokens, entry.max_draft_len) for entry in without_drafts] == [(1, 0), (20, 0)]


def test_drafts_give_way_before_anyone_is_preempted():
    scheduler = Scheduler(BlockPool(3), SchedulerLimits(num_slots=2, token_budget=99))
    for token in (1, 2):
        scheduler.add(SchedulerSequence(tokens=[token] * 13, max_length=32, max_draft_len=8))
    run_step(scheduler)
    assert [entry.max_draft_len for entry in run_step(scheduler)] == [8, 2]
    assert scheduler.num_preemptions == 0


@pytest.mark.parametrize(("lookahead", "reused"), [(0, 32), (1, 16)])
def test_a_block_hash_can_cover_the_next_token(lookahead, reused):
    scheduler = Scheduler(BlockPool(20), SchedulerLimits(num_slots=2, token_budget=99, hash_lookahead=lookahead))
    first, second = (SchedulerSequence(tokens=[0] * 32 + [last] * 3, max_length=50) for last in (1, 2))
    for seq in (first, second):
        scheduler.add(seq)
        run_step(scheduler)
    assert second.num_cached_tokens == reused


def test_used_pages_are_taken_before_new_ones():
    pool = BlockPool(1000)
    for _ in range(50):
        pool.release([pool.allocate() for _ in range(3)])
    assert pool.num_touched == 3


def test_a_preempted_reply_resumes_ahead_of_a_running_prefill():
    scheduler = Scheduler(BlockPool(100), SchedulerLimits(num_slots=2, token_budget=8))
    reply, prompt = (SchedulerSequence(tokens=[1] * size, max_length=500, cache_scope=None) for size in (10, 400))

    def step():
        entries = scheduler.schedule()
        for entry in entries:
            entry.seq.tokens += [1] * entry.samples
            scheduler.complete(entry, 0)
        return [(entry.seq, entry.num_tokens) for entry in entries]

    scheduler.add(reply)
    scheduler.add(prompt)
    assert [step(), step()] == [[(reply, 8)], [(reply, 2), (prompt, 6)]]
    scheduler.remove(reply)
    scheduler.waiting.appendleft(reply)
    assert [step(), step(), step()] == [[(reply, 8)], [(reply, 3), (prompt, 5)], [(reply, 1), (prompt, 7)]]
