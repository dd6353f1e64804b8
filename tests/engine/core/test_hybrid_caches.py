"""Recurrent states and sliding windows: what the prefix cache reuses of them, and the memory that they take."""

import random

import pytest

from surefoot import LLM, OptionError, SamplingParams
from surefoot.engine.core.scheduler import SchedulerSequence
from surefoot.engine.startup import kv_sizing
from surefoot.kernels.paging import BLOCK_SIZE
from tests.helpers import internals, tiny

KINDS = ["Qwen3.5", "Gemma 3", "LFM2"]  # a state, a window and a convolution


def random_tokens(count, seed):
    return random.Random(seed).choices(range(2, 256), k=count)


def run(llm, prompt, max_tokens=4, **options):
    [result] = llm.generate(
        prompt, SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True, logprobs=1, **options)
    )
    return result


def hybrid_pool(llm):
    return internals.scheduler(llm).hybrid_cache.pool


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("own_tokens", [10, 900])
def test_requests_that_share_a_prefix_reuse_most_of_it_and_then_all(family_model, name, own_tokens):
    llm = LLM(family_model(name))
    alone = LLM(family_model(name), enable_prefix_caching=False)
    prompts = [random_tokens(600, 0) + random_tokens(own_tokens, seed) for seed in (1, 2, 3)]
    results = [run(llm, prompt) for prompt in prompts]
    assert results[1].num_cached_tokens >= 512
    assert results[2].num_cached_tokens == 592
    assert [result.outputs for result in results[1:]] == [run(alone, prompt).outputs for prompt in prompts[1:]]


@pytest.mark.parametrize("name", KINDS)
def test_the_next_turn_of_a_chat_reuses_the_last(family_model, name):
    llm = LLM(family_model(name), speculative_config=tiny.drafting(family_model(name), 3))
    alone = LLM(family_model(name), speculative_config="off", enable_prefix_caching=False)
    prompt = random_tokens(200, 0)
    reply = run(llm, prompt, max_tokens=260).outputs[0].token_ids
    # The second history is that of a template that drops the reply's thinking, and the opening of it in the prompt.
    for history, reused in ((prompt + reply, 448), (prompt[:-12], 160)):
        next_prompt = history + random_tokens(30, 1)
        result = run(llm, next_prompt)
        assert result.num_cached_tokens >= reused
        assert result.outputs == run(alone, next_prompt).outputs


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_a_requests_replies_share_its_prompt(family_model, name, enable_prefix_caching):
    llm = LLM(family_model(name), speculative_config="off", enable_prefix_caching=enable_prefix_caching)
    model = internals.target_model(llm)
    forward = model.forward
    rows = []
    model.forward = lambda tokens, *others: rows.append(len(tokens)) or forward(tokens, *others)
    run(llm, random_tokens(325, 0), max_tokens=1, n=4)
    assert sum(rows) == 325 + 3 * 5


@pytest.mark.parametrize("limit", [0, 3])
def test_snapshots_stay_within_their_limit(family_model, limit):
    llm = LLM(family_model("Qwen3.5"), max_state_snapshots=limit)
    prompts = [random_tokens(300, seed) for seed in range(5)]
    first = [run(llm, prompt) for prompt in prompts]
    again = [run(llm, prompt) for prompt in reversed(prompts)][::-1]
    assert [result.outputs for result in again] == [result.outputs for result in first]
    assert [result.num_cached_tokens for result in again] == [0, 0, 0, 0, 288 if limit else 0]
    assert hybrid_pool(llm).num_touched == hybrid_pool(llm).size == limit
    assert len(internals.target_model(llm).stack.caches[0].snapshot_states) == limit + 1  # with the spare one


def run_to_the_end(scheduler, prompts, reply_length):
    """Runs prompts without a model. Returns their sequences."""
    seqs = [SchedulerSequence(tokens=list(prompt), max_length=len(prompt) + reply_length) for prompt in prompts]
    for seq in seqs:
        scheduler.add(seq)
    while scheduler.running or scheduler.waiting:
        for entry in scheduler.schedule():
            entry.seq.tokens += [len(entry.seq.tokens) % 251] * entry.samples
            scheduler.complete(entry, 0)
            if len(entry.seq.tokens) == entry.seq.max_length:
                scheduler.remove(entry.seq)
    return seqs


@pytest.mark.parametrize("keeps_replies", [True, False])
def test_a_full_batch_of_chats_keeps_its_snapshots(family_model, keeps_replies):
    """A template may replace a reply by a shorter one, without its thinking."""
    scheduler = internals.scheduler(LLM(family_model("Qwen3.5")))
    histories = [random_tokens(400, seed) for seed in range(64)]
    for turn in range(5):
        prompts = [history + random_tokens(70, turn) for history in histories]
        seqs = run_to_the_end(scheduler, prompts, 100)
        assert turn == 0 or min(seq.num_cached_tokens for seq in seqs) >= len(histories[0]) - 65
        histories = [seq.tokens for seq in seqs] if keeps_replies else prompts


def test_a_system_prompts_snapshot_outlasts_a_full_batch(family_model):
    scheduler = internals.scheduler(LLM(family_model("Qwen3.5")))
    for wave in range(3):
        prompts = [random_tokens(600, 0) + random_tokens(100, (wave + 1) * 100 + seed) for seed in range(64)]
        seqs = run_to_the_end(scheduler, prompts, 100)
        assert wave == 0 or {seq.num_cached_tokens for seq in seqs} == {592}
    # With the pool full, a new prefix still gets its turn.
    [_], [second] = (run_to_the_end(scheduler, [random_tokens(600, 1) + [seed] * 300], 9) for seed in (1, 2))
    assert second.num_cached_tokens >= 512


def test_states_leave_room_for_a_context_that_was_asked_for(family_model, monkeypatch):
    block_bytes = internals.runner(LLM(family_model("Qwen3.5"))).cache_cost.block_bytes
    monkeypatch.setattr(kv_sizing, "free_bytes", lambda _: 2 * 300 * block_bytes)
    assert internals.scheduler(LLM(family_model("Qwen3.5"))).pool.size < 256
    assert internals.scheduler(LLM(family_model("Qwen3.5"), max_model_len=4096)).pool.size >= 256


def test_a_long_reply_keeps_only_its_latest_snapshot(family_model):
    llm = LLM(family_model("Qwen3.5"), speculative_config="off")
    run(llm, [5], max_tokens=400)
    assert hybrid_pool(llm).num_touched == 1


def test_state_memory_does_not_grow_with_the_draft_length(family_model):
    configs = "off", "auto", tiny.ngram(1), tiny.ngram(16)
    costs = {internals.runner(LLM(family_model("Qwen3.5"), speculative_config=config)).cache_cost for config in configs}
    assert len(costs) == 1


def test_sequences_wait_if_memory_has_no_state_for_them(family_model, monkeypatch, caplog):
    target = family_model("Qwen3.5")
    roomy = LLM(target)
    state_bytes = internals.runner(roomy).cache_cost.state_bytes
    monkeypatch.setattr(kv_sizing, "free_bytes", lambda _: 20 * state_bytes)
    llm = LLM(target, max_num_seqs=8, max_model_len=64)
    assert "allows 3 sequences at once, not 8" in caplog.text
    assert run(llm, [5, 6], n=8).outputs == run(roomy, [5, 6], n=8).outputs
    with pytest.raises(OptionError, match=r"max_state_snapshots=50 does not fit.*give at most \d"):
        LLM(target, max_state_snapshots=50)


def test_a_long_context_costs_what_the_full_layers_need(family_model):
    target = family_model("Gemma 3")
    roomy = LLM(target, max_num_batched_tokens=64)
    cost = internals.runner(roomy).cache_cost
    assert cost.window_block_bytes == cost.block_bytes
    memory = 4096 // BLOCK_SIZE * cost.block_bytes + 6 * cost.window_block_bytes
    tight = LLM(target, kv_cache_memory_bytes=memory, max_model_len=4096)
    prompt = random_tokens(4000, 0)
    assert run(tight, prompt, max_tokens=40).outputs == run(roomy, prompt, max_tokens=40).outputs
    assert hybrid_pool(tight).size == 6
    assert hybrid_pool(roomy).num_touched < 24  # of the 253 that the full layer takes
