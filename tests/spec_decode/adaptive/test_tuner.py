"""The self-tuned draft length, on a simulated clock: each pass is charged what its size would cost on a CPU."""

import random
from types import SimpleNamespace

import pytest

from surefoot import LLM, SamplingParams
from surefoot.spec_decode.adaptive.cost_model import PassCost
from surefoot.spec_decode.types import PassSize
from tests.helpers import internals, tiny

DRAFTER_SHARE = 0.08


def cpu_seconds(rows):
    """A sharper knee than the tuner's model has, so that it is not handed its own formula."""
    return (0.1**3 + (0.02 * rows) ** 3) ** (1 / 3) + 0.002 * rows


class Simulated:
    """An engine whose passes take simulated time, and whose host takes none."""

    def __init__(self, target, speculative, clients):
        self.llm = LLM(target, speculative_config=speculative, max_num_seqs=clients)
        self.seconds = 0.0
        self._charge(internals.target_model(self.llm), 1)
        proposer = internals.proposer(self.llm)
        if proposer is not None:
            self._charge(internals.draft_network(self.llm), DRAFTER_SHARE)
            proposer.tuner._drafter_size_ratio = DRAFTER_SHARE
        timeline = internals.device_state(self.llm).timeline
        rng = random.Random(0)

        def run(work):
            before = self.seconds
            result = work()
            timeline._keep(SimpleNamespace(seconds=(self.seconds - before) * rng.lognormvariate(0, 0.1)))
            return result

        timeline.run = run
        timeline.now = lambda: 0.0

    def _charge(self, network, share):
        forward = network.forward

        def charged(tokens, *rest):
            self.seconds += share * cpu_seconds(len(tokens))
            return forward(tokens, *rest)

        network.forward = charged

    def run(self, count=32, temperature=0):
        rng, before = random.Random(count), self.seconds
        options = {"temperature": temperature, "max_tokens": 24, "ignore_eos": True, "cache_salt": str(before)}
        prompts = [[rng.randrange(2, 290) for _ in range(20)] for _ in range(count)]
        params = [SamplingParams(seed=seed, **options) for seed in range(count)]
        self.results = self.llm.generate(prompts, params)
        return self.seconds - before

    @property
    def mean_draft_len(self):
        stats = [result.speculation for result in self.results]
        return sum(each.drafted for each in stats) / sum(each.target_passes for each in stats)


@pytest.fixture(scope="module")
def useless(tmp_path_factory, tokenizer):
    return tiny.save(tmp_path_factory.mktemp("useless"), tiny.random_model(len(tokenizer), seed=5), tokenizer)


@pytest.fixture(scope="module")
def good(tmp_path_factory, tokenizer):
    return tiny.save(tmp_path_factory.mktemp("good"), tiny.perturb(tiny.random_model(len(tokenizer)), 0.003), tokenizer)


@pytest.mark.parametrize(("clients", "temperature"), [(1, 0), (4, 1), (16, 0), (32, 1)])
def test_a_useless_drafter_costs_little(target, useless, clients, temperature):
    off, tuned = (Simulated(target, c, clients).run(32, temperature) for c in ("off", tiny.drafting(useless, None)))
    assert off / tuned > 0.96


@pytest.mark.slow
@pytest.mark.parametrize(("clients", "temperature"), [(1, 0), (1, 1), (4, 0), (32, 0)])
def test_it_comes_near_the_best_fixed_length(target, good, clients, temperature):
    fixed = ["off", *(tiny.drafting(good, length, combine=False) for length in (1, 3, 5))]
    best = min(Simulated(target, config, clients).run(32, temperature) for config in fixed)
    assert best / Simulated(target, tiny.drafting(good, None, combine=False), clients).run(32, temperature) > 0.93


def test_drafting_gives_way_to_a_crowd_and_comes_back(target, good):
    simulated, lengths = Simulated(target, tiny.drafting(good, None, combine=False), 32), []
    simulated.run(2)
    for clients in (1, 4, 5, 8, 32, 8, 5, 4, 1):
        assert simulated.run(clients) < 1.08 * Simulated(target, "off", 32).run(clients)
        lengths.append(simulated.mean_draft_len)
    assert min(lengths[0], lengths[-1]) > 1.5 > 3 * lengths[4]
    assert simulated.results[0].speculation.mean_acceptance_length > 2


def test_probes_find_a_drafter_that_has_become_useful(target):
    simulated = Simulated(target, tiny.drafting(target, None, combine=False), 1)
    network = internals.draft_network(simulated.llm)
    logits = network.logits
    network.logits = lambda hidden, _wanted: logits(hidden).roll(1, 1)
    simulated.run(6)
    simulated.run(7)
    assert 0 < simulated.mean_draft_len < 0.2
    network.logits = logits
    simulated.run(40)
    simulated.run(4)
    assert simulated.mean_draft_len > 3


def test_the_cost_model_follows_a_machine_that_slows_down():
    cost, rng = PassCost(knee=40), random.Random(0)
    cost.observe(PassSize(100, 1), 10 * cpu_seconds(100))  # a cold start
    for _ in range(150):
        rows = rng.choice([1, 1, 2, 4, 8, 100])
        cost.observe(PassSize(rows, 1, min(rows, 8) - 1), cpu_seconds(rows) * rng.lognormvariate(0, 0.1))
    for step in range(40):  # sees only single rows from here on, one of them held up
        cost.observe(PassSize(1, 1), 2 * cpu_seconds(1) * (50 if step == 30 else 1))
    for rows in (1, 4, 8):
        assert cost.seconds(rows, 1, rows - 1) == pytest.approx(2 * cpu_seconds(rows), rel=0.2)


def expert_seconds(rows):
    """A pass of a model whose rows each read 8 of 32 experts, which are two thirds of what one row reads."""
    experts = {expert for row in range(rows) for expert in random.Random(row).sample(range(32), 8)}
    return max(0.02 + 0.005 * len(experts), 0.005 * rows)


def test_the_cost_model_knows_that_rows_wake_experts():
    """The first draft tokens cost the most, which the model of a dense network cannot follow."""
    worst_errors = {}
    for share in (1.0, 8 / 32):
        cost = PassCost(knee=6)
        cost.active_share = share
        for rows in [200, 1, 2, 1, 3, 1, 4] * 30:
            cost.observe(PassSize(rows, 1, 0 if rows > 4 else rows - 1), expert_seconds(rows))
        worst_errors[share] = max(
            abs(cost.seconds(rows, 1, rows - 1) / expert_seconds(rows) - 1) for rows in (2, 8, 16)
        )
    assert worst_errors[8 / 32] < 0.25 < 0.75 < worst_errors[1.0]


def test_the_tuner_is_told_each_networks_experts(family_model, drafter):
    tuner = internals.proposer(LLM(family_model("Qwen3-MoE"), speculative_config=tiny.drafting(drafter))).tuner
    assert (tuner.target_cost.active_share, tuner.drafter_cost.active_share) == (2 / 6, 1)
