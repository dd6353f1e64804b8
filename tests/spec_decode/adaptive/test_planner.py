"""The planner's choice of a mode, and what a sequence costs when it is not drafted for."""

from collections import Counter

import pytest

from surefoot import LLM, SamplingParams
from surefoot.spec_decode.adaptive.averages import LinearCost
from surefoot.spec_decode.adaptive.planner import Load, Planner
from surefoot.spec_decode.adaptive.tuner import Tuner
from surefoot.spec_decode.lookup.forced import ForcedDrafter
from surefoot.spec_decode.lookup.json.drafter import JsonDrafter
from surefoot.spec_decode.lookup.suffix import HistoryDrafter, SuffixDrafter
from surefoot.spec_decode.plan import NO_DRAFTS, NO_PLAN, Group, Mode
from surefoot.spec_decode.types import BlockShape, PassSize
from surefoot.structured.backends.guidance_recognizer import GuidanceRecognizer
from tests.helpers import internals

JSON = Group(is_constrained=True, has_prediction=False)
SCHEMA = {"type": "array", "items": {"enum": ["red green", "the cat"]}, "minItems": 20}


def planned_modes(num_seqs, modes, lookup_unit_seconds, num_steps=200):
    """Counts the modes that are planned for a GPU whose pass takes 6 ms, apart from probes and with them."""
    tuner = Tuner(knee=250, drafter_size_ratio=0.05, drafter_acceptance=0.7)
    tuner.target_cost._coefficients = [6e-3, 24e-6, 5e-6, 5e-6, 3e-3]
    tuner.drafter_cost.observe(PassSize(1, 1), 0.4e-3)
    tuner.lookup_cost = LinearCost(lookup_unit_seconds)
    stats = tuner.host_stats_of(JSON)
    stats.draft_len.value, stats.num_accepted.value = 4, 3
    planner = Planner(tuner, lambda _: modes, 16, is_fixed_length=False, overlaps_host=True, is_async=True)
    load = Load({JSON: num_seqs}, num_seqs)
    plans = [NO_PLAN if planner.take_rest() else planner.plan(load) for _ in range(num_steps)]
    choices = [plan.choices.get(JSON, NO_DRAFTS) for plan in plans]
    return Counter("probe" if choice.is_probe else choice.mode for choice in choices)


@pytest.mark.parametrize(
    ("num_seqs", "lookup_unit_seconds", "has_head", "expected"),
    [
        (1, 50e-6, True, Mode.HOST),
        (64, 2e-6, False, Mode.HOST),
        (64, 50e-6, False, Mode.OFF),
        (64, 50e-6, True, Mode.DEVICE),
    ],
)
def test_the_hosts_time_decides_the_mode(num_seqs, lookup_unit_seconds, has_head, expected):
    modes = [Mode.HOST, *[Mode.DEVICE] * has_head, Mode.OFF]
    counts = planned_modes(num_seqs, modes, lookup_unit_seconds)
    assert set(counts) <= {expected, "probe"}
    assert counts[expected] > 190


@pytest.mark.parametrize("lookup_unit_seconds", [2e-6, 4e-6, 8e-6])
def test_two_groups_leave_the_host_together_as_the_load_rises(lookup_unit_seconds):
    tuner = Tuner(knee=250, drafter_size_ratio=0.05, drafter_acceptance=0.1)
    tuner.target_cost._coefficients = [6e-3, 24e-6, 5e-6, 5e-6, 3e-3]
    tuner.lookup_cost = LinearCost(lookup_unit_seconds)
    tuner.step_cost = LinearCost(20e-6, fixed_units=30)
    groups = [JSON, Group(is_constrained=False, has_prediction=False)]
    for group, num_accepted in zip(groups, (0.8, 0.6), strict=True):
        tuner.host_stats_of(group).num_accepted.value = num_accepted
    planner = Planner(tuner, lambda _: [Mode.HOST, Mode.OFF], 16, False, overlaps_host=True, is_async=True)
    assert len(planner.plan(Load(dict.fromkeys(groups, 1), 2)).choices) == 2
    for size in range(2, 33):
        load = Load(dict.fromkeys(groups, size), 2 * size)
        without_drafts = planner._predict(dict.fromkeys(groups, NO_DRAFTS), load)
        assert planner.plan(load).seconds_per_token <= without_drafts.seconds_per_token


def test_a_block_is_priced_once_so_its_drafts_grow_to_its_end():
    """The same pass, at a third of the target's, pays for only a short draft if each token needs one."""
    lengths = {}
    for block in (None, BlockShape(num_rows=7, num_tokens=7)):
        tuner = Tuner(knee=250, drafter_size_ratio=0.3, drafter_acceptance=0.7, block=block)
        tuner.target_cost._coefficients = [6e-3, 24e-6, 5e-6, 5e-6, 3e-3]
        tuner.drafter_cost.observe(PassSize(1, 1), 2e-3)
        planner = Planner(tuner, lambda _: [Mode.DEVICE], 16, is_fixed_length=False, overlaps_host=True, is_async=True)
        *_, plan = (planner.plan(Load({JSON: 1}, 1)) for _ in range(40))
        lengths[block] = plan.choices[JSON].draft_len
    assert list(lengths.values()) == [2, 7]


def test_a_blocks_later_draws_are_timed_apart_from_its_pass(headed):
    target, config = headed("dspark")
    llm = LLM(target, speculative_config=config | {"num_speculative_tokens": 4, "combine": False})
    tuner = internals.proposer(llm).tuner
    passes, draws = [], []
    tuner.drafter_cost.observe = lambda size, seconds: passes.append(size)
    tuner.draw_cost.observe = lambda num_seqs, seconds: draws.append(num_seqs)
    stats = llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))[0].speculation
    assert passes == [PassSize(5, 1)] * stats.drafted_by_position[0]
    assert draws == [1] * sum(stats.drafted_by_position[1:])


def test_a_mode_that_does_not_pay_is_still_probed_now_and_then():
    assert 0 < planned_modes(64, [Mode.HOST, Mode.OFF], 50e-6, num_steps=3000)["probe"] < 30


@pytest.mark.parametrize("lookups_are_dear", [True, False])
def test_no_lookup_or_extra_mask_is_made_for_a_sequence_that_is_not_drafted_for(target, monkeypatch, lookups_are_dear):
    llm = LLM(target)
    proposer = internals.proposer(llm)
    proposer.tuner.lookup_cost = LinearCost(1.0 if lookups_are_dear else 1e-9)
    monkeypatch.setattr(proposer.tuner.lookup_cost, "observe", lambda *_: None)
    monkeypatch.setattr(proposer.planner, "_with_probe", lambda choices, *_: choices)
    calls = Counter()

    def count(owner, name, weight=lambda _: 1):
        method = getattr(owner, name)

        def counted(*args):
            result = method(*args)
            calls[name] += weight(result)
            return result

        monkeypatch.setattr(owner, name, counted)

    for drafter in (JsonDrafter, ForcedDrafter, SuffixDrafter, HistoryDrafter):
        count(drafter, "lookup")
    count(GuidanceRecognizer, "compute_mask")
    count(GuidanceRecognizer, "compute_masks", lambda results: sum(map(len, results)))
    params = [SamplingParams(seed=seed, max_tokens=30, structured_outputs={"json": SCHEMA}) for seed in range(8)]
    results = llm.generate([[5, 6]] * 8, params)
    num_drafted = sum(result.speculation.drafted for result in results)
    if lookups_are_dear:
        assert calls["lookup"] == num_drafted == 0
        assert calls["compute_mask"] + calls["compute_masks"] == 8 * 30
    else:
        assert calls["lookup"] > 0
        assert num_drafted > 0
