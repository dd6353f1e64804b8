"""Whole replies drawn through the engine, against probabilities enumerated from transformers' model.

Replies have five tokens. The first comes from prefill, which leaves four to speculation: a draft of three, or several
shorter ones, where noise that is reused from step to step would show.
"""

import functools
import math
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy import stats

from surefoot import LLM, SamplingParams
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.kernels.types import Rule
from surefoot.sampling import noise
from surefoot.spec_decode import verifier
from surefoot.spec_decode.draft_builder import DraftBuilder
from surefoot.spec_decode.plan import Mode
from surefoot.spec_decode.types import DraftTokens
from tests.helpers import eagle_oracle, internals, tiny
from tests.helpers.proposers import FakeDrafter, force_modes

PROMPT, LENGTH, SAMPLES, LETTERS = [0, 2], 5, 10_000, "a$bc"
PROPOSER_SAMPLES = 4_000  # a proposer's fault is plainer than a rule's; a test below plants one
PASSES, FAILS = 1e-3, 1e-9
RULES = ["rejection", "block", "coupled"]
GRAMMAR = "(ab|b|ca|cc)+"
GRAMMAR_PREFIX = "(ab|b|ca|cc)*[ac]?"
OPTIONS = {
    "plain": {},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.5, "min_tokens": 3},
    "top-p": {"top_p": 0.85, "temperature": 1.3},
    "top-k": {"top_k": 2, "repetition_penalty": 1.5},
    "grammar": {"structured_outputs": {"regex": GRAMMAR}},
}
GRAMMAR_AND_PENALTIES = OPTIONS["grammar"] | {
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "presence_penalty": -0.5,
}


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    # An unrelated and overconfident drafter: shared noise skews a draw only where q and the residual differ widely.
    networks = [tiny.random_model(4, seed=7, sharpness=0.12), tiny.random_model(4, seed=8, sharpness=0.25)]
    folders = [tiny.save(tmp_path_factory.mktemp("abc"), net, tiny.letter_tokenizer()) for net in networks]
    layouts = {"eagle": eagle_oracle.LAYOUTS[0], "eagle3": "surefoot"}
    heads = {
        name: eagle_oracle.save_head(tmp_path_factory.mktemp(name), layouts[name], networks[0])[0] for name in layouts
    }
    return networks[0], *folders, heads


@pytest.fixture(autouse=True)
def _verify_in_few_groups(monkeypatch):
    """The usual groups are sized for a real vocabulary. A full batch is still split."""
    monkeypatch.setattr(verifier, "_MAX_SEQS_AT_ONCE", 200)


@functools.cache
@torch.no_grad()
def logits_after(network, reply):
    return network(torch.tensor([PROMPT + list(reply)])).logits[0, -1].tolist()


def next_token_probs(network, reply, options):
    logits = logits_after(network, reply)
    text, weights = "".join(LETTERS[token] for token in reply), {}
    for token, logit in enumerate(logits):
        if "structured_outputs" in options:
            pattern, whole = (GRAMMAR, text) if token == tiny.EOS else (GRAMMAR_PREFIX, text + LETTERS[token])
            if not re.fullmatch(pattern, whole):
                continue
        if token == tiny.EOS and len(reply) < options.get("min_tokens", 0):
            continue
        if token in PROMPT or token in reply:
            logit *= options.get("repetition_penalty", 1) ** (-1 if logit > 0 else 1)
        logit -= options.get("frequency_penalty", 0) * reply.count(token)
        logit -= options.get("presence_penalty", 0) * (token in reply)
        weights[token] = math.exp(logit / options.get("temperature", 1))
    ranked, kept = sorted(weights, key=weights.get, reverse=True)[: options.get("top_k", 4)], {}
    for token in ranked:
        if sum(kept.values()) < options.get("top_p", 1) * sum(weights[other] for other in ranked):
            kept[token] = weights[token]
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


def reply_probs(network, options, reply=()):
    if len(reply) == LENGTH or tiny.EOS in reply:
        return {reply: 1.0}
    return {
        whole: chance * rest
        for token, chance in next_token_probs(network, reply, options).items()
        for whole, rest in reply_probs(network, options, (*reply, token)).items()
    }


class Patchwork(FakeDrafter):
    """Before each draw, the prefix decides whether it stops, copies a token, or samples from a fixed and lopsided q."""

    def __init__(self, llm):
        super().__init__(llm)
        internals.runner(llm).drafts.probs = torch.zeros(1501, 4)

    def draw(self, slots, offset):
        state = self.device_state.slot_state
        slots = torch.tensor(slots)
        ends = state.lengths[slots]
        last = state.tokens[slots, ends + offset - 1]
        choice = (last + ends + offset) % 5
        stops, copies = choice == 0, choice == 1
        q = torch.where(copies[:, None], torch.eye(4)[last], torch.tensor([0.6, 0.1, 0.05, 0.25]))
        own_noise = noise.by_round(noise.Stream.PROPOSAL, ends, torch.tensor(offset))
        counters = torch.where(state.coupled[slots], noise.by_position(ends + offset), own_noise)
        tokens, _ = self.device_state.kernels.draw(q.log(), state.seeds[slots], counters, state.greedy[slots])
        return DraftTokens(tokens, ~stops, q.log()), (~copies).tolist()


def engine_for(letters, proposer, rule):
    _, target, drafter, heads = letters
    speculative = {
        "model": tiny.drafting(drafter, 3, combine=False),
        "unmasked": tiny.drafting(drafter, 3, combine=False),
        "combined": tiny.drafting(drafter, 3),
        "tuned": tiny.drafting(drafter, None),
        "patchwork": tiny.ngram(3),
        "ngram": tiny.ngram(3),
        "suffix": {"method": "suffix", "num_speculative_tokens": 3},
        "auto": {"num_speculative_tokens": 3},
        **{
            method: config | {"num_speculative_tokens": 3, "combine": method == "eagle"}
            for method, config in heads.items()
        },
    }[proposer] | {"verification": rule}
    llm = LLM(target, speculative_config=speculative, max_num_seqs=500, max_num_batched_tokens=2000, max_model_len=16)
    if proposer == "patchwork":
        Patchwork(llm)
    if proposer == "unmasked":
        force_modes(llm, lambda: Mode.DEVICE)
        internals.engine(llm).max_steps_in_flight = 2
    if proposer == "tuned":  # prices at which some drafts pay and others do not
        tuner = internals.proposer(llm).tuner
        tuner.record_step = lambda times, drafting_seconds: None
        tuner.target_cost.seconds = lambda rows, sequences, drafts=0: sequences + 0.1 * drafts
        tuner.drafter_cost.seconds = lambda rows, sequences, drafts=0: 0.02 * rows
    return llm


def p_value(letters, llm, options, samples=SAMPLES):
    [result] = llm.generate(PROMPT, SamplingParams(n=samples, seed=1, max_tokens=LENGTH, **options))
    assert 0.05 < result.speculation.accepted / result.speculation.drafted < 0.9
    probs, counts = reply_probs(letters[0], options), Counter(tuple(output.token_ids) for output in result.outputs)
    assert counts.keys() <= probs.keys()
    rare = [reply for reply in probs if probs[reply] * samples < 8]
    cells = [[reply] for reply in probs if reply not in rare] + [rare] * bool(rare)
    observed, expected = ([sum(table[reply] for reply in cell) for cell in cells] for table in (counts, probs))
    return stats.chisquare(observed, [chance * samples for chance in expected]).pvalue


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("proposer", "name"),
    [
        *(("model", name) for name in OPTIONS),
        *(("patchwork", name) for name in ("penalties", "top-p", "grammar")),
        ("ngram", "grammar"),
    ],
)
def test_replies_follow_the_target(letters, rule, proposer, name):
    assert p_value(letters, engine_for(letters, proposer, rule), OPTIONS[name]) > PASSES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("proposer", "rule", "name"),
    [
        ("unmasked", "block", "grammar"),
        ("unmasked", "rejection", "grammar"),
        ("combined", "block", "grammar"),
        ("combined", "rejection", "top-p"),
        ("tuned", "block", "plain"),
        ("tuned", "rejection", "grammar"),
        ("tuned", "coupled", "penalties"),
        ("suffix", "block", "penalties"),
        ("auto", "rejection", "grammar"),
        ("auto", "coupled", "grammar"),
        ("eagle", "block", "grammar"),
        ("eagle3", "rejection", "penalties"),
    ],
)
def test_every_proposer_leaves_the_distribution_alone(letters, proposer, rule, name):
    assert p_value(letters, engine_for(letters, proposer, rule), OPTIONS[name], PROPOSER_SAMPLES) > PASSES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rule", "combine"),
    [
        ("dflash", "block", True),
        ("dflash2", "rejection", False),
        ("dspark", "block", False),
        ("mtp", "rejection", True),
        ("assistant", "block", False),
    ],
)
def test_every_head_leaves_the_distribution_alone(tmp_path, kind, rule, combine):
    network, target, config = tiny.save_with_head(tmp_path, kind, tiny.letter_tokenizer(), seed=7, sharpness=0.12)
    config |= {"num_speculative_tokens": 3, "verification": rule, "combine": combine}
    llm = LLM(target, speculative_config=config, max_num_seqs=500, max_num_batched_tokens=2000, max_model_len=16)
    assert p_value([network], llm, GRAMMAR_AND_PENALTIES, PROPOSER_SAMPLES) > PASSES


@pytest.fixture(scope="module")
def hybrid_letters(tmp_path_factory):
    """As `letters`, but the target and the drafter have recurrent states."""
    settings = TINY_FAMILIES["Qwen3.5"]
    networks = [
        tiny.random_model(4, **settings, seed=seed, sharpness=sharpness) for seed, sharpness in ((7, 0.12), (8, 0.2))
    ]
    folders = [tiny.save(tmp_path_factory.mktemp("hybrid"), net, tiny.letter_tokenizer()) for net in networks]
    return networks[0], *folders, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("proposer", "rule", "name"), [("model", "block", "penalties"), ("unmasked", "rejection", "grammar")]
)
def test_a_hybrids_replies_follow_it(hybrid_letters, proposer, rule, name):
    llm = engine_for(hybrid_letters, proposer, rule)
    assert p_value(hybrid_letters, llm, OPTIONS[name], PROPOSER_SAMPLES) > PASSES


@pytest.mark.slow
def test_it_catches_a_state_that_forgets_its_ring(hybrid_letters):
    llm = engine_for(hybrid_letters, "model", "block")
    model = internals.target_model(llm)
    forward = model.forward

    def forgetting(*arguments):
        model.stack.caches[0].ring.zero_()
        return forward(*arguments)

    model.forward = forgetting
    assert p_value(hybrid_letters, llm, {}, PROPOSER_SAMPLES) < FAILS


@pytest.mark.slow
def test_it_catches_a_draft_that_is_dropped_for_what_was_drawn(letters, monkeypatch):
    choose = DraftBuilder._choose

    def dropping_b(builder, chain, drawn):
        chain.is_open = drawn.token != 2
        if chain.is_open:
            choose(builder, chain, drawn)

    monkeypatch.setattr(DraftBuilder, "_choose", dropping_b)
    assert p_value(letters, engine_for(letters, "model", "block"), {}, PROPOSER_SAMPLES) < FAILS


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_it_catches_resampling_from_p(letters, monkeypatch, rule):
    draw_next = verifier._Probs.draw_next

    def from_p(probs, accepted, weight):
        probs.q = torch.zeros_like(probs.q)
        return draw_next(probs, accepted, weight)

    monkeypatch.setattr(verifier._Probs, "draw_next", from_p)
    assert p_value(letters, engine_for(letters, "model", rule), {}) < FAILS


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_it_catches_shared_noise_under_the_ratio_test(letters, monkeypatch, rule):
    by_round = noise.by_round

    def shared(stream, lengths, offsets):
        is_proposal = stream == noise.Stream.PROPOSAL
        return noise.by_position(lengths + offsets) if is_proposal else by_round(stream, lengths, offsets)

    monkeypatch.setattr(noise, "by_round", shared)
    assert p_value(letters, engine_for(letters, "model", rule), {}) < FAILS


@pytest.mark.slow
def test_it_catches_noise_that_is_reused_in_the_next_step(letters, monkeypatch):
    monkeypatch.setattr(noise, "by_round", lambda stream, lengths, offsets: (stream << 56) + lengths + offsets)
    assert p_value(letters, engine_for(letters, "model", "block"), OPTIONS["penalties"]) < FAILS


@pytest.mark.slow
def test_it_catches_a_q_that_was_not_the_one_sampled(letters, monkeypatch):
    def with_a_flat_q(batch):
        return verifier.rejection(replace(batch, q=torch.full_like(batch.q, 0.25)))

    monkeypatch.setitem(verifier.RULES, Rule.REJECTION, with_a_flat_q)
    assert p_value(letters, engine_for(letters, "model", "rejection"), OPTIONS["top-k"]) < FAILS


@pytest.mark.slow
def test_block_verification_accepts_most_and_is_the_default_without_a_seed(letters):
    params = SamplingParams(n=1000, seed=1, max_tokens=14, ignore_eos=True)
    lengths = {
        rule: engine_for(letters, "model", rule).generate(PROMPT, params)[0].speculation.mean_acceptance_length
        for rule in RULES
    }
    assert lengths["block"] > lengths["rejection"] > lengths["coupled"]
    llm = engine_for(letters, "model", "auto")
    assert llm.generate(PROMPT, params)[0].speculation.mean_acceptance_length == lengths["coupled"]
    params.seed = None
    unseeded = llm.generate(PROMPT, params)[0].speculation.mean_acceptance_length
    assert unseeded > (lengths["rejection"] + lengths["coupled"]) / 2


def test_rules_mix_in_one_batch(letters):
    llm, greedy = engine_for(letters, "model", "block"), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    sampled = SamplingParams(n=20, seed=5, max_tokens=12)
    together = llm.generate([PROMPT] * 3, [greedy, sampled, greedy])
    assert [result.outputs for result in together[:2]] == [
        llm.generate(PROMPT, p)[0].outputs for p in (greedy, sampled)
    ]
