"""The scheduler against a mock device that keeps, for each cached position, the text that led up to it."""

import random
from collections import Counter, deque

import pytest

from surefoot.engine.core.block_pool import BlockPool
from surefoot.engine.core.scheduler import Scheduler, SchedulerLimits, SchedulerSequence
from surefoot.kernels.paging import BLOCK_SIZE


class Device:
    """Fails if a forward pass would read KV that was not computed from the sequence's own text."""

    def __init__(self, rng, limits):
        self.rng, self.limits = rng, limits
        self.texts, self.tables = {}, {}
        self.target_kv, self.draft_kv = {}, {}

    def forward(self, cache, slot, text, start, lookahead=0):
        places = [(self.tables[slot][at // BLOCK_SIZE], at % BLOCK_SIZE) for at in range(len(text) - lookahead)]
        for at, place in enumerate(places):
            if at >= start:
                cache[place] = text[: at + 1 + lookahead]
            assert cache[place] == text[: at + 1 + lookahead]

    def draft(self, work, text, drafts):
        """A drafter that runs only now and then, from where the scheduler says that its cache ends."""
        sequence, lookahead = work.sequence, self.limits.hash_lookahead
        assert work.is_up_to_date <= (text == sequence.tokens)
        if work.drafts and self.rng.random() < 0.5:
            self.forward(self.draft_kv, work.slot, text + drafts[:-1], sequence.num_draft_computed_tokens, lookahead)
            sequence.num_draft_computed_tokens = len(sequence.tokens) - lookahead

    def run(self, work):
        slot = work.slot
        if work.is_admission:
            self.texts[slot], self.tables[slot] = list(work.sequence.tokens), {}
        self.tables[slot] |= dict(enumerate(work.new_blocks[1], work.new_blocks[0]))
        text = self.texts[slot]
        drafts = [self.rng.randrange(2) for _ in range(self.rng.randint(0, work.drafts))]
        self.draft(work, text, drafts)
        start = len(text) - work.back
        assert 0 <= start <= work.start_bound
        self.forward(self.target_kv, slot, text[: start + work.size] + drafts, start)
        accepted = self.rng.randint(0, len(drafts))
        tokens = [*drafts[:accepted], self.rng.randrange(2)] if work.samples else []
        text += tokens
        assert len(text) <= work.sequence.max_length
        return tokens, accepted


def random_sequence(rng, stems, capacity):
    prompt = (rng.choice(stems)[: rng.randint(0, 70)] + [rng.randrange(2) for _ in range(3)])[: capacity - 1]
    return SchedulerSequence(
        tokens=prompt,
        max_length=min(capacity, len(prompt) + rng.randint(1, 90)),
        max_drafts=rng.choice([0, 1, 5, 20]),
        keeps_cache=rng.random() < 0.7,
        needs_host_sync=rng.random() < 0.3,
        cache_scope=rng.choice([b"", b"", b"other", None]),
    )


def simulate(seed):
    rng = random.Random(seed)
    pool = BlockPool(rng.randint(2, 9))
    limits = SchedulerLimits(rng.randint(1, 5), rng.choice([1, 3, 16, 40, 200]), rng.randint(0, 1))
    scheduler, device, depth = Scheduler(pool, limits), Device(rng, limits), rng.randint(1, 3)
    stems = [[rng.randrange(2) for _ in range(70)] for _ in range(2)]
    everyone = [random_sequence(rng, stems, pool.size * BLOCK_SIZE) for _ in range(12)]
    arrivals, live, in_flight = list(everyone), [], deque()

    for _ in range(20_000):
        if not (arrivals or live):
            break
        while arrivals and rng.random() < 0.3:
            live.append(arrivals.pop())
            scheduler.add(live[-1])
        if live and rng.random() < 0.01:
            scheduler.remove(live.pop(rng.randrange(len(live))))
        plan = scheduler.schedule()
        assert plan or in_flight or not live, "stalled"
        assert sum(work.size + work.drafts for work in plan) <= limits.token_budget
        if plan:
            in_flight.append([(work, *device.run(work)) for work in plan])
        if in_flight and (len(in_flight) >= depth or not plan):
            for work, tokens, accepted in in_flight.popleft():
                if scheduler.is_current(work):
                    stops = bool(tokens) and rng.random() < 0.02
                    work.sequence.tokens += tokens[: rng.randint(1, len(tokens))] if stops else tokens
                    scheduler.complete(work, accepted)
                    if stops or len(work.sequence.tokens) == work.sequence.max_length:
                        live.remove(work.sequence)
                        scheduler.remove(work.sequence)
        holders = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert all(block.references == count for block, count in holders.items())
        assert pool.free == pool.size - len(holders)

    assert not any((arrivals, live, scheduler.running, scheduler.waiting)), "some request never ended"
    assert sorted(pool.allocate().id for _ in range(pool.size)) == list(range(pool.size))
    return Counter(preemptions=scheduler.preemptions, cached=sum(s.cached_tokens or 0 for s in everyone))


def test_every_request_ends_and_every_block_comes_back():
    totals = sum(map(simulate, range(700)), Counter())
    assert totals["preemptions"] > 400
    assert totals["cached"] > 4000


def run_step(scheduler):
    plan = scheduler.schedule()
    for work in plan:
        work.sequence.tokens += [0] * work.samples
        scheduler.complete(work, accepted=0)
    return plan


def test_prefill_is_chunked_beside_decoding_and_drafts_get_what_is_left():
    scheduler = Scheduler(BlockPool(20), SchedulerLimits(slots=2, token_budget=10))
    scheduler.add(SchedulerSequence(tokens=[1], max_length=50, max_drafts=3))
    run_step(scheduler)
    scheduler.add(SchedulerSequence(tokens=[2] * 16, max_length=50, max_drafts=9))
    steps = [[(work.size, work.drafts) for work in run_step(scheduler)] for _ in range(3)]
    assert steps == [[(1, 0), (9, 0)], [(1, 2), (7, 0)], [(1, 3), (1, 5)]]


def test_drafts_give_way_before_anyone_is_preempted():
    scheduler = Scheduler(BlockPool(3), SchedulerLimits(slots=2, token_budget=99))
    for token in (1, 2):
        scheduler.add(SchedulerSequence(tokens=[token] * 13, max_length=32, max_drafts=8))
    run_step(scheduler)
    assert [work.drafts for work in run_step(scheduler)] == [8, 2]
    assert scheduler.preemptions == 0


@pytest.mark.parametrize(("lookahead", "reused"), [(0, 32), (1, 16)])
def test_a_block_hash_can_cover_the_next_token(lookahead, reused):
    scheduler = Scheduler(BlockPool(20), SchedulerLimits(slots=2, token_budget=99, hash_lookahead=lookahead))
    first, second = (SchedulerSequence(tokens=[0] * 32 + [last] * 3, max_length=50) for last in (1, 2))
    for sequence in (first, second):
        scheduler.add(sequence)
        run_step(scheduler)
    assert second.cached_tokens == reused


def test_used_pages_are_taken_before_new_ones():
    pool = BlockPool(1000)
    for _ in range(50):
        pool.release([pool.allocate() for _ in range(3)])
    assert pool.touched == 3
