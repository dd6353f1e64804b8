"""What async scheduling must not cost. tests/e2e/test_seed_invariance.py shows that it leaves replies the same."""

import pytest

from surefoot import LLM, GenerationError, SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from tests.helpers import internals, tiny

UNCONSTRAINED = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
CONSTRAINED = SamplingParams(temperature=0, max_tokens=40, structured_outputs={"regex": "[0-9]{50}"})


def tokens_after_twenty_steps(target, requests):
    engine = internals.engine(LLM(target, speculative_config="off", async_scheduling=True))
    seqs = [engine.add(EncodedPrompt(None, [token] * 3), params)[0] for token, params in enumerate(requests)]
    while len(engine.scheduler.waiting) < len(requests):
        engine.queue_ready_requests()
    for _ in range(20):
        engine.step()
    return [len(seq.output.token_ids) for seq in seqs]


def test_a_few_constrained_replies_hold_up_no_others_and_many_are_not_held_up(target):
    assert tokens_after_twenty_steps(target, [UNCONSTRAINED, UNCONSTRAINED, CONSTRAINED]) == [19, 19, 10]
    assert tokens_after_twenty_steps(target, [UNCONSTRAINED, CONSTRAINED, CONSTRAINED]) == [20, 20, 20]


@pytest.mark.parametrize("key", [{"suffix_history_tokens": 1000}, {"combine": True}, {"method": "suffix"}])
def test_a_suffix_source_that_was_asked_for_still_drafts(target, key):
    llm = LLM(target, speculative_config={"num_speculative_tokens": 4, **key}, async_scheduling=True)
    _, again = (llm.generate("hi", UNCONSTRAINED)[0] for _ in range(2))
    assert again.speculation.accepted_by_source["suffix"] > 25


def test_drafts_that_were_not_made_do_not_loosen_the_next_bound(target):
    speculative = {"method": "suffix", "num_speculative_tokens": 9}
    engine = internals.engine(LLM(target, speculative_config=speculative, async_scheduling=True))
    [seq] = engine.add(EncodedPrompt(None, [1, 2, 3]), SamplingParams(seed=0, allowed_token_ids=range(50, 250)))
    engine.add(EncodedPrompt(None, [4]), SamplingParams(speculation=False, ignore_eos=True, max_tokens=20))
    inflight_counts = set()
    for _ in range(6):
        engine.step()
        inflight_counts.add(seq.num_inflight_tokens)
    assert inflight_counts == {3, 0, 1}  # the prompt, a wait, and a token without drafts


def test_a_processors_error_outlives_the_chunk_before_it(target):
    def failing(logits, prefixes):
        raise KeyError("lost")

    llm = LLM(target, max_num_batched_tokens=16, async_scheduling=True)
    with pytest.raises(GenerationError) as caught:
        llm.generate(list(range(40)), SamplingParams(logits_processors=[failing]))
    assert isinstance(caught.value.__cause__, KeyError)
    assert tiny.is_empty(llm)
