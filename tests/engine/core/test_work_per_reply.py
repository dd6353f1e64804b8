"""What depends only on a request's prompt is done once for all its replies, and outside the step."""

import time
from collections import Counter
from types import SimpleNamespace

import pytest

from surefoot import LLM, SamplingParams
from surefoot.engine.core import block_pool
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.server.protocol import CompletionRequest
from surefoot.engine.server.service import Service
from surefoot.sampling.slot_state import SlotState
from surefoot.spec_decode.lookup import factory
from surefoot.spec_decode.lookup.suffix_index import SuffixIndex
from surefoot.structured.matcher import Matcher
from tests.helpers import internals, tiny

NUM_BLOCKS = 125
PROMPT = [3 + index * 7 % 250 for index in range(16 * NUM_BLOCKS + 1)]


@pytest.fixture
def count(monkeypatch):
    """`count(owner, name)` counts the calls of a function in `count.calls`, or with `size` their work."""

    def watch(owner, name, size=lambda *_: 1):
        real = getattr(owner, name)

        def counted(*args):
            watch.calls[name] += size(*args)
            return real(*args)

        monkeypatch.setattr(owner, name, counted)

    watch.calls = Counter()
    return watch


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prompt_is_indexed_and_hashed_once_for_64_replies(long_target, count, temperature):
    engine = internals.engine(LLM(long_target, speculative_config={"num_speculative_tokens": 2}))
    count(factory, "PromptValues")
    count(factory.LookupFactory, "index_prompt")
    count(block_pool, "hash_block")
    count(SuffixIndex, "add_text", size=lambda _, text, salt: len(text))
    count(SlotState, "_make_bias")
    body = CompletionRequest(
        prompt=PROMPT, n=64, temperature=temperature, max_tokens=3, guided_json=tiny.PET, logit_bias={5: 1}
    )
    [request] = Service(engine, "tiny", {}, max_response_logprobs=1).prepare_completion(body).requests
    assert count.calls == {"PromptValues": 1, "index_prompt": 1, "hash_block": NUM_BLOCKS}

    count.calls.clear()
    seqs = engine.enqueue(request)
    while engine.is_busy:
        engine.step()
    assert count.calls.pop("add_text", 0) < len(PROMPT)  # the replies, for later requests to copy from
    assert count.calls == {"_make_bias": 1}
    assert [seq.num_cached_tokens for seq in seqs] == [0] + [16 * NUM_BLOCKS] * 63
    assert [len(seq.output.token_ids) for seq in seqs] == [3] * 64


@pytest.mark.parametrize("length", [48, 49, 50])
def test_hashes_made_beforehand_are_the_schedulers(target, heads, length):
    """An EAGLE head makes a block's hash cover one token more."""
    engine = internals.engine(LLM(target, speculative_config=heads["eagle3"][0]))
    hashes = []
    for n in (1, 2):
        params = SamplingParams(n=n, max_tokens=6, allowed_token_ids=[9])
        seqs = engine.add(EncodedPrompt(None, PROMPT[:length]), params)
        while engine.is_busy:
            engine.step()
        hashes += [seq.block_hashes for seq in seqs]
    assert len(hashes[0]) == 3
    assert hashes == [hashes[0]] * 3


def test_slow_matchers_are_made_over_several_steps(plain, count, monkeypatch):
    count(Matcher, "begin")
    # By this clock, each matcher takes twice the time that a step has for them.
    clock = SimpleNamespace(monotonic=lambda: 60 * count.calls["begin"], perf_counter=time.perf_counter)
    for module in ("surefoot.engine.core.engine", "surefoot.engine.core.pending_request"):
        monkeypatch.setattr(f"{module}.time", clock)
        monkeypatch.setattr(f"{module}.ATTACH_SECONDS_PER_STEP", 30)
    engine = internals.engine(plain)
    prompt = EncodedPrompt(None, [5], continued="ab")
    request = engine.processor.process(prompt, SamplingParams(n=4, structured_outputs={"regex": "abc"}))
    request.grammar.result()
    seqs = engine.enqueue(request)
    made = []
    while engine.is_busy:
        engine.step()
        made.append(count.calls["begin"])
    assert made[:4] == [1, 2, 3, 4]
    assert [seq.output.text for seq in seqs] == ["c"] * 4


def test_steps_with_no_time_to_spare_look_at_each_reply_once_to_attach_its_matcher(plain, monkeypatch):
    params = SamplingParams(n=200, max_tokens=3, structured_outputs={"regex": "[ab]+"})
    request = internals.engine(plain).processor.process(EncodedPrompt(None, [5, 6]), params)
    looks = []
    monkeypatch.setattr(type(request.seqs[0]), "is_finished", property(lambda seq: looks.append(seq)))
    attached = [request.attach_matchers(None, deadline=0) for _ in range(200)]
    assert attached == [None] * 199 + [request.seqs]
    assert all(seq.matcher is not None for seq in request.seqs)
    assert len(looks) == 2 * 200  # and once more, to return it
