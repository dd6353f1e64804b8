"""One seed, one answer: how a request is run must never show in its tokens or logprobs."""

import functools
import random
from collections import Counter
from concurrent.futures import wait

import pytest
import torch

from surefoot import LLM, SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.spec_decode.plan import Mode
from tests.helpers import gguf_files, internals, tiny
from tests.helpers.proposers import force_modes
from tests.helpers.random_requests import QUOTE_GRAMMARS, answer, random_request


@pytest.fixture(scope="module")
def short_drafter(tmp_path_factory, tokenizer):
    """Other shapes than the target's, and a context that most replies outgrow."""
    model = tiny.random_model(len(tokenizer), "qwen3", head_dim=8, num_hidden_layers=1, max_position_embeddings=48)
    return tiny.save(tmp_path_factory.mktemp("short"), model, tokenizer)


NUM_SEEDS = 46
NUM_QUICK_SEEDS = 9  # one for each proposer
DTYPES = ["float32", "bfloat16", "float16"]


@pytest.fixture(scope="module")
def compare_runs(target, drafter, short_drafter, heads, tokenizer):
    """Runs a seed's requests in a random engine, checks them against plain decoding, and counts what happened."""
    proposers = [
        *({"method": method} for method in ("auto", "suffix")),
        tiny.ngram(),
        *(tiny.drafting(model) for model in (target, drafter, drafter, short_drafter)),
        *(config for config, _ in heads.values()),
    ]

    @functools.cache
    def plain_llm(dtype):
        return LLM(target, dtype=dtype, speculative_config="off", enable_prefix_caching=False)

    def random_llm(rng, seed, dtype, length):
        choices = {"num_speculative_tokens": rng.choice([length, length, None]), "combine": rng.random() < 0.6}
        llm = tiny.with_graphs(
            target,
            tiny.padding_only if seed % 2 == 0 else None,
            dtype=dtype,
            speculative_config="off" if seed == NUM_SEEDS - 1 else proposers[seed % len(proposers)] | choices,
            max_num_seqs=rng.choice([1, 3, 16, 16]),
            max_num_batched_tokens=rng.choice([length + 1, 11, 40, 512]),
            enable_prefix_caching=rng.random() < 0.7,
            num_kv_blocks=rng.choice([7, 8, 9, 200]),
            max_model_len=112,
            num_threads=rng.choice([1, 2, 3]),
        )
        internals.engine(llm).max_steps_in_flight = rng.choice([1, 1, 2, 3])
        return llm

    @functools.cache
    def compare(seed):
        rng = random.Random(seed)
        stem = [rng.randrange(len(tokenizer)) for _ in range(50)]
        requests = [random_request(rng, stem, len(tokenizer)) for _ in range(8)]
        dtype = rng.choice(DTYPES)
        length = rng.choice([1, 2, 3, 5, 9])
        torch.set_num_threads(1)
        expected = [answer(plain_llm(dtype).generate([prompt], params)[0]) for prompt, params in requests]
        for (_, params), (outputs, *_) in zip(requests[:2], expected, strict=False):
            params.prediction = outputs[0].text.replace("e", "a").replace("\ufffd", "?")[:100]

        llm = random_llm(rng, seed, dtype, length)
        seen = Counter()
        if seed % 4 == 0 or internals.engine(llm).max_steps_in_flight > 1:  # a GPU's modes, in any order
            force_modes(llm, lambda: rng.choice([Mode.HOST, Mode.DEVICE] * 4 + [Mode.OFF]))
        for _ in ("cold", "warm"):
            order = rng.sample(range(8), 8)
            results = llm.generate([requests[i][0] for i in order], [requests[i][1] for i in order])
            for index, result in zip(order, results, strict=True):
                assert answer(result) == expected[index], f"seed {seed}, {requests[index][1]!r}"
                stats = result.speculation
                seen.update(accepted=stats.accepted, rejected=stats.drafted - stats.accepted)
                seen.update(stats.accepted_by_source)
                seen.update(cached=result.num_cached_tokens, failed=result.error is not None)
            assert tiny.is_empty(llm)
        seen.update(preempted=internals.scheduler(llm).num_preemptions)
        return seen

    return compare


@pytest.mark.filterwarnings("ignore:prediction has no effect")
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed >= NUM_QUICK_SEEDS else ()) for seed in range(NUM_SEEDS)]
)
def test_nothing_about_the_run_shows_in_the_answer(compare_runs, seed):
    compare_runs(seed)


@pytest.mark.parametrize("method", ["auto", "draft_model"])
def test_speculation_does_not_show_in_quotes(plain, target, drafter, method):
    params = [
        SamplingParams(seed=seed, temperature=seed % 2, max_tokens=40, logprobs=2, structured_outputs=grammar)
        for grammar in QUOTE_GRAMMARS
        for seed in range(4)
    ]
    prompts = [f"prompt {index}" for index in range(len(params))]
    config = {"method": "auto", "num_speculative_tokens": 4} if method == "auto" else tiny.drafting(drafter)
    results = LLM(target, speculative_config=config).generate(prompts, params)
    assert list(map(answer, results)) == list(map(answer, plain.generate(prompts, params)))
    assert all(result.error is None for result in results)
    assert sum(result.speculation.accepted for result in results) > 20


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:prediction has no effect")
def test_the_seeds_together_reach_every_source_and_event(compare_runs):
    seen = sum(map(compare_runs, range(NUM_SEEDS)), Counter())
    assert min(seen[event] for event in ("accepted", "rejected", "cached")) > 1000, seen
    assert seen["preempted"] > 40, seen
    assert min(seen[source] for source in ("grammar", "suffix", "prediction", "ngram", "model")) > 20, seen
    assert seen["failed"] < 92, seen  # of 736: some options and grammars leave no token, and must fail alike


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "method", "capture"),
    [
        (1, "draft_model", None),
        (2, "draft_model", tiny.padding_only),
        (2, "eagle3", tiny.padding_only),
        (3, "auto", None),
    ],
)
def test_late_results_aborts_stops_and_preemption_leave_the_answers_alone(
    plain, target, drafter, heads, tokenizer, depth, method, capture
):
    rng = random.Random(depth)
    requests = [random_request(rng, list(range(50)), len(tokenizer)) for _ in range(32)]
    speculative = {"draft_model": {"model": drafter}, "eagle3": heads["eagle3"][0], "auto": {}}[method]
    sizes = {"num_kv_blocks": 9, "max_model_len": 112, "max_num_seqs": 5, "async_scheduling": depth > 1}
    llm = tiny.with_graphs(target, capture, speculative_config=speculative | {"num_speculative_tokens": 5}, **sizes)
    engine = internals.engine(llm)
    collect = internals.runner(llm).collect
    events = Counter()
    engine.max_steps_in_flight = depth
    if depth > 1:
        force_modes(llm, lambda: rng.choice([Mode.HOST, *[Mode.DEVICE] * 5]))

    def counting(launched, is_current):
        events.update(late=bool(engine._in_flight), dropped=sum(not is_current(entry) for entry in launched.entries))
        return collect(launched, is_current)

    internals.runner(llm).collect = counting
    added = [engine.add(EncodedPrompt(None, prompt), params) for prompt, params in requests]
    wait([request.grammar for request in engine._pending if request.grammar])  # so that every run has the same steps
    while engine.is_busy:
        engine.step()
        if engine.scheduler.running and rng.random() < 0.04:
            engine.abort([rng.choice(engine.scheduler.running)])
    assert engine.scheduler.num_preemptions > 0
    assert (events["late"] > 50 and events["dropped"] > 5) if depth > 1 else not +events, events
    reasons = Counter(seq.output.finish_reason for seqs in added for seq in seqs)
    assert 0 < reasons["abort"] < 26
    assert reasons["stop"] > 3
    for seqs, (prompt, params) in zip(added, requests, strict=True):
        for seq, whole in zip(seqs, plain.generate([prompt], params)[0].outputs, strict=True):
            if seq.output.finish_reason == "abort":
                assert seq.output.token_ids == whole.token_ids[: len(seq.output.token_ids)]
            else:
                assert seq.output == whole
    assert tiny.is_empty(llm)


@pytest.mark.parametrize("kind", tiny.HEAD_KINDS)
def test_a_head_does_not_show_in_the_answer(headed, tokenizer, kind):
    rng = random.Random(kind)
    stem = [rng.randrange(len(tokenizer)) for _ in range(50)]
    requests = [random_request(rng, stem, len(tokenizer)) for _ in range(4)]
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
    for grammar in ({"json": tiny.SMALL_PET}, {"regex": "([ab]{1,3} )+"}):
        requests.append(
            ([*stem, 5], SamplingParams(seed=1, n=2, max_tokens=50, structured_outputs=grammar, **penalties))
        )
    requests.append(([*stem[:45], 5], SamplingParams(seed=1, n=3, max_tokens=40, ignore_eos=True, logprobs=1)))
    target, config = headed(kind)
    dtype = rng.choice(DTYPES)
    plain = LLM(target, dtype=dtype, speculative_config="off", enable_prefix_caching=False, num_threads=1)
    expected = [answer(plain.generate([prompt], params)[0]) for prompt, params in requests]

    seen = Counter()
    for choices, capture, depth, options in (
        ({"num_speculative_tokens": 4, "combine": False}, None, 1, {"max_num_batched_tokens": 11, "num_threads": 2}),
        ({"num_speculative_tokens": 7}, tiny.padding_only, 2, {"num_kv_blocks": 8, "max_num_seqs": 5}),
        ({}, None, 1, {}),
    ):
        options |= {"dtype": dtype, "max_model_len": 112}
        llm = tiny.with_graphs(target, capture, speculative_config=config | choices, **options)
        internals.engine(llm).max_steps_in_flight = depth
        if depth > 1:
            force_modes(llm, lambda: rng.choice([Mode.HOST, Mode.DEVICE, Mode.DEVICE, Mode.OFF]))
        results = llm.generate(*zip(*requests, strict=True))
        assert list(map(answer, results)) == expected
        assert tiny.is_empty(llm)
        seen.update(preempted=internals.scheduler(llm).num_preemptions)
        for result in results:
            stats = result.speculation
            seen.update(accepted=stats.accepted_by_source.get("model", 0), rejected=stats.drafted - stats.accepted)
            seen.update(
                looked_up=stats.drafted - stats.drafted_by_source.get("model", 0), cached=result.num_cached_tokens
            )
    assert min(seen[event] for event in ("accepted", "rejected", "looked_up", "cached", "preempted")) > 0, seen


@pytest.mark.slow
def test_a_gguf_file_of_every_block_type_gives_one_answer(tmp_path, tokenizer):
    model = gguf_files.wide_model(len(tokenizer))
    path = gguf_files.save(tmp_path / "all-types.gguf", model, tokenizer, gguf_files.PACKED_TYPES)
    rng = random.Random(0)
    requests = [random_request(rng, list(range(50)), len(tokenizer)) for _ in range(16)]
    alone = LLM(path, speculative_config="off", enable_prefix_caching=False, num_threads=1)
    expected = [answer(alone.generate([prompt], params)[0]) for prompt, params in requests]
    assert sum(len(output.token_ids) for outputs, *_ in expected for output in outputs) > 200

    prompts, params = zip(*requests, strict=True)
    for speculative, options in (
        (tiny.drafting(path), {"num_kv_blocks": 9, "max_model_len": 112}),
        (tiny.ngram(), {"max_num_batched_tokens": 11, "num_threads": 2}),
    ):
        llm = LLM(path, speculative_config=speculative, **options)
        for _ in ("cold", "warm"):
            results = llm.generate(prompts, params)
            assert list(map(answer, results)) == expected
        assert sum(result.speculation.drafted for result in results) > 20


def test_the_reference_path_gives_the_same_tokens(plain, target, drafter, tokenizer):
    rng = random.Random(0)
    prompts, params = zip(*(random_request(rng, list(range(50)), len(tokenizer)) for _ in range(16)), strict=True)
    expected = [[output.token_ids for output in result.outputs] for result in plain.generate(prompts, params)]
    for speculative in (tiny.drafting(drafter), tiny.ngram()):
        llm = LLM(target, kernels="reference", speculative_config=speculative, max_num_batched_tokens=40)
        assert [[output.token_ids for output in result.outputs] for result in llm.generate(prompts, params)] == expected


@pytest.mark.real_model
def test_smollm2_gives_one_answer():
    system = [{"role": "system", "content": "You are a careful assistant who keeps every answer short and plain."}]
    cases = [
        ("Why is the sky blue?", {"temperature": 0}),
        ("My cat Miso is 4. Describe her.", {"temperature": 0, "structured_outputs": {"json": tiny.PET}}),
        ("Tell a story", {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}),
        ("Invent a pet.", {"top_k": 40, "n": 2, "structured_outputs": {"json": tiny.SMALL_PET}}),
    ]
    chats = [system + tiny.user(text) for text, _ in cases]
    params = [SamplingParams(seed=7, max_tokens=32, logprobs=2, **options) for _, options in cases]
    alone = LLM(tiny.SMOL, speculative_config="off", enable_prefix_caching=False)
    expected = [alone.chat(chat, own)[0].outputs for chat, own in zip(chats, params, strict=True)]

    llm = LLM(tiny.SMOL, speculative_config=tiny.drafting(tiny.SMOL, 3), num_kv_blocks=8, max_model_len=128)
    assert [result.outputs for result in llm.chat(chats, params)] == expected
    assert internals.scheduler(llm).num_preemptions > 0
    llm = LLM(tiny.SMOL, speculative_config=tiny.ngram(5), max_num_batched_tokens=13, num_threads=1)
    for _ in ("cold", "warm"):
        results = llm.chat(chats, params)
        assert [result.outputs for result in results] == expected
    assert all(result.num_cached_tokens >= 16 for result in results)
