"""One seed, one answer, for every family: under drafts, chunks, pipelining, preemption, `n` and the prefix cache."""

import random
from collections import Counter

import pytest
import torch

from surefoot import LLM, SamplingParams
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.spec_decode.plan import Mode
from tests.helpers import internals, tiny
from tests.helpers.proposers import force_modes
from tests.helpers.random_requests import answer, random_request

PROMPT = list(range(30, 100))
GREEDY = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)


@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_nothing_about_the_run_shows_in_the_answer(family_model, tokenizer, name):
    rng = random.Random(name)
    stem = [rng.randrange(len(tokenizer)) for _ in range(50)]
    requests = [random_request(rng, stem, len(tokenizer)) for _ in range(7)]
    requests.append(([*stem, 5], SamplingParams(seed=1, n=3, max_tokens=57, ignore_eos=True, logprobs=1)))
    target = family_model(name)
    dtype = rng.choice(["float32", "bfloat16"])
    plain = LLM(target, dtype=dtype, speculative_config="off", enable_prefix_caching=False, num_threads=1)
    expected = [answer(plain.generate([prompt], params)[0]) for prompt, params in requests]

    drafting = tiny.drafting(family_model(name, noise=0.01), 4)
    seen = Counter()
    for speculative, capture, depth, options in (
        (drafting, None, 1, {"max_num_batched_tokens": 11, "num_threads": 2}),
        (drafting, tiny.padding_only, 2, {"num_kv_blocks": 9, "max_num_seqs": 5, "num_threads": 1}),
        (tiny.ngram(20), None, 2, {"num_kv_blocks": 12, "max_state_snapshots": 2}),
    ):
        llm = tiny.with_graphs(
            target, capture, dtype=dtype, speculative_config=speculative, max_model_len=112, **options
        )
        internals.engine(llm).max_steps_in_flight = depth
        if depth > 1:
            force_modes(llm, lambda: rng.choice([Mode.HOST, Mode.DEVICE, Mode.DEVICE, Mode.OFF]))
        results = llm.generate(*zip(*requests, strict=True))
        assert list(map(answer, results)) == expected
        assert tiny.is_empty(llm)
        seen.update(preempted=internals.scheduler(llm).num_preemptions)
        for result in results:
            stats = result.speculation
            seen.update(
                accepted=stats.accepted, rejected=stats.drafted - stats.accepted, cached=result.num_cached_tokens
            )
    assert min(seen[event] for event in ("accepted", "rejected", "cached", "preempted")) > 0, seen


@pytest.mark.parametrize("name", ["Qwen3.5-MoE", "Gemma 4, small", "LFM2"])
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@torch.no_grad()
def test_a_model_that_drafts_for_itself_is_always_right(family_model, name, kernels):
    """A fault in a drafter's own state would change no reply, and would show only here."""
    target = family_model(name)
    speculative = tiny.drafting(target, 5, combine=False, quantization="none")
    llm = LLM(target, kernels=kernels, speculative_config=speculative, max_num_batched_tokens=24, async_scheduling=True)
    modes = random.Random(0)
    force_modes(llm, lambda: modes.choice([Mode.HOST, Mode.DEVICE, Mode.DEVICE, Mode.OFF]))
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    cold, warm = (llm.generate(PROMPT, params)[0] for _ in range(2))
    assert warm.num_cached_tokens == 64
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    for result in (cold, warm):
        assert result.speculation.accepted == result.speculation.drafted > 10


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4, small"])
@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_an_eagle_head_drafts_for_it(family_model, heads, name, method):
    target = family_model(name)
    speculative = heads[method][0] | {"num_speculative_tokens": 3, "combine": False}
    llm = LLM(target, speculative_config=speculative, max_num_batched_tokens=24)
    cold, warm = (llm.generate(PROMPT, GREEDY)[0] for _ in range(2))
    assert cold.outputs == warm.outputs == LLM(target, speculative_config="off").generate(PROMPT, GREEDY)[0].outputs
    assert warm.num_cached_tokens == 64
    assert warm.speculation == cold.speculation
    assert cold.speculation.drafted > 100
