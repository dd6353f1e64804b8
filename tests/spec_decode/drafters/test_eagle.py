"""EAGLE heads in the engine: every draft must be the one that an uncached run of the same head gives."""

import random
from collections import Counter

import pytest

from surefoot import LLM, ModelError, SamplingParams
from surefoot.spec_decode.lookup.base import LookupToken
from surefoot.spec_decode.plan import Mode
from tests.helpers import eagle_oracle, internals, tiny
from tests.helpers.proposers import force_modes, watch_drafts

DRAFTS = 3
UNROUNDED = {"quantization": "none"}  # as the oracle's weights are


def greedy(max_tokens=10, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def watched(llm):
    """A list that gets (confirmed text, draft, sources) for each draft that is made."""
    seen = []
    state = internals.device_state(llm).slot_state

    def record(batch, seq_idx, draft, sources):
        slot = batch.entries[seq_idx].slot
        seen.append((state.tokens[slot, : state.lengths[slot]].tolist(), draft, sources))

    watch_drafts(llm, record)
    return seen


def alone(config, **more):
    return config | UNROUNDED | {"num_speculative_tokens": DRAFTS, "combine": False, **more}


@pytest.mark.parametrize("layout", eagle_oracle.LAYOUTS)
def test_each_layout_drafts_as_its_formulas_say(tmp_path, target, tokenizer, layout):
    config, oracle = eagle_oracle.save_head(tmp_path, layout, tiny.random_model(len(tokenizer)))
    llm = LLM(target, speculative_config=alone(config), max_num_batched_tokens=9)
    seen = watched(llm)
    llm.generate(list(range(2, 24)), greedy(6))
    assert len(seen) >= 2
    assert all(draft == oracle.draft(text, len(draft)) for text, draft, _ in seen)


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
@pytest.mark.parametrize(("depth", "budget"), [(1, 11), (1, 512), (2, 24)])
def test_drafts_survive_chunks_prefix_hits_and_preemption(target, heads, method, depth, budget):
    (config, oracle), rng = heads[method], random.Random(budget)
    stem = [rng.randrange(2, 290) for _ in range(48)]
    prompts = [[*stem[: rng.choice([32, 33, 48])], rng.randrange(2, 290)] for _ in range(8)]
    llm = LLM(
        target, speculative_config=alone(config), max_num_batched_tokens=budget, num_kv_blocks=10, max_model_len=96
    )
    internals.engine(llm).max_steps_in_flight = depth
    force_modes(llm, lambda: Mode.HOST if depth == 1 else Mode.DEVICE)
    seen = watched(llm)
    llm.generate(prompts[0], greedy(speculation=False))  # leaves blocks that the head has not been through
    results = llm.generate(prompts, greedy(44))
    assert internals.scheduler(llm).num_preemptions > 0
    assert sum(result.num_cached_tokens for result in results) > 100
    assert len(seen) > 80
    assert all(draft == oracle.draft(text, len(draft)) for text, draft, _ in rng.sample(seen, 60))
    assert tiny.is_empty(llm)


def test_a_shared_prefix_is_nearly_all_reused_and_drafts_as_it_does_cold(target, heads):
    prefix, config = list(range(2, 130)), alone(heads["eagle3"][0])
    warm, cold = (LLM(target, speculative_config=config) for _ in range(2))
    warm.generate([*prefix, 5, 6], greedy())
    seen = [watched(llm) for llm in (warm, cold)]
    reused = [llm.generate([*prefix, 7, 8], greedy())[0].num_cached_tokens for llm in (warm, cold)]
    assert reused == [len(prefix) - 16, 0]
    assert seen[0] == seen[1] != []


def test_a_head_goes_on_from_another_sources_drafts(target, heads):
    config, oracle = heads["eagle3"]

    class EchoOfTheHead:
        """Supplies the first two drafts, as the head would have."""

        def __init__(self, seq):
            self.tokens = seq.tokens

        def lookup(self, draft_tokens, max_len, grammar):
            if not draft_tokens:
                yield [LookupToken(token, "suffix", object(), 1.0) for token in oracle.draft(self.tokens, 2)]

    llm = LLM(target, speculative_config=config | UNROUNDED | {"num_speculative_tokens": 4})
    internals.proposer(llm).lookup_factory.for_sequence = lambda seq: [EchoOfTheHead(seq)]
    seen = watched(llm)
    llm.generate(list(range(2, 24)), greedy(12))
    assert Counter(tuple(sources) for *_, sources in seen)["suffix", "suffix", "model", "model"] >= 3
    assert all(draft == oracle.draft(text, len(draft)) for text, draft, _ in seen)


def test_the_method_is_read_from_the_head_and_a_wrong_one_is_named(target, heads):
    config = heads["eagle3"][0]
    llm = LLM(target, speculative_config={"model": config["model"], "num_speculative_tokens": 2, "combine": False})
    assert llm.generate([5, 6], greedy())[0].speculation.drafted_by_source["model"] > 0
    for method in ("draft_model", "eagle"):
        with pytest.raises(ModelError, match="eagle3"):
            LLM(target, speculative_config={"method": method, "model": config["model"]})
