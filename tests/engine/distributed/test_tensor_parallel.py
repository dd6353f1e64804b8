"""Real gloo ranks, against one rank."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest
import torch
from torch.testing import assert_close

from surefoot import LLM, AsyncLLM, GenerationError, OptionError, SamplingParams
from surefoot.engine.distributed.group import Group
from surefoot.engine.distributed.ranks import Ranks
from tests import ON_GPU
from tests.engine.models.test_decoder import our_logits
from tests.helpers import internals, tiny

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 3, reason="needs a GPU for each rank")

PROMPTS = ["the cat sat on the mat " * 3, "red green", "b"]
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)


def followers(engine):
    return [psutil.Process(process.pid) for process in engine.ranks.processes]


def texts(llm, params):
    return [result.outputs[0].text for result in llm.generate(PROMPTS, params)]


def test_two_ranks_give_one_ranks_output(target, drafter, plain, monkeypatch):
    options = {"speculative_config": tiny.drafting(drafter, 3), "max_num_batched_tokens": 16}
    with LLM(target, tensor_parallel_size=2, **options) as llm:
        [follower] = followers(internals.engine(llm))
        params = SamplingParams(temperature=0, max_tokens=120, structured_outputs={"json": tiny.SMALL_PET})
        results = llm.generate(PROMPTS, params)
        assert [result.outputs[0].text for result in results] == texts(plain, params)
        for result in results:
            jsonschema.validate(json.loads(result.outputs[0].text), tiny.SMALL_PET)
            assert result.speculation.accepted_by_source["model"] > 0

        [whole, _], [half, _] = (
            internals.target_model(plain)._layers._layers,
            internals.target_model(llm)._layers._own._layers,
        )
        assert (2 * half.qkv._outputs, 2 * half.gated_up._outputs) == (whole.qkv._outputs, whole.gated_up._outputs)

        def interrupted_sum(group, part):
            monkeypatch.undo()
            os.kill(os.getpid(), signal.SIGINT)
            return group.sum(part)

        monkeypatch.setattr(Group, "sum", interrupted_sum)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("hi", ENDLESS)
        assert texts(llm, params) == texts(plain, params)
    assert not follower.is_running()


@torch.no_grad()
def test_three_ranks_that_divide_nothing_but_the_heads_and_the_death_of_one(tmp_path, tokenizer):
    """Each KV head serves three of the six heads, so the middle rank needs both, and each is held twice."""
    model = tiny.random_model(len(tokenizer), num_attention_heads=6, attention_bias=True, mlp_bias=True)
    llm, tokens = (
        LLM(tiny.save(tmp_path, model, tokenizer), tensor_parallel_size=3),
        torch.randint(0, len(tokenizer), (30,)),
    )
    logits = our_logits(llm, tokens, 30)
    assert_close(logits, model(tokens[None]).logits[0], atol=2e-4, rtol=0)
    assert our_logits(llm, tokens, 7).equal(logits)

    survivor, victim = followers(internals.engine(llm))

    def kill(logits, prefixes):
        if prefixes.output_lengths.max() == 3:
            victim.kill()
        return logits

    for params in (SamplingParams(ignore_eos=True, speculation=False, logits_processors=[kill]), ENDLESS):
        with pytest.raises(GenerationError, match=r"rank 2 died \(Killed"):
            llm.generate(PROMPTS, params)
    assert not survivor.is_running()
    assert not victim.is_running()


def test_a_head_drafts_across_ranks_and_an_idle_engine_learns_of_a_death(target, heads, plain):
    params = SamplingParams(seed=2, max_tokens=30)

    async def last(llm):
        return [result async for result in llm.generate("the cat", params)][-1]

    speculative = heads["eagle3"][0] | {"num_speculative_tokens": 2}
    with AsyncLLM(target, tensor_parallel_size=2, speculative_config=speculative) as llm:
        result = asyncio.run(last(llm))
        assert result.outputs[0].token_ids == tiny.reply_of(plain.generate("the cat", params)).token_ids
        assert result.speculation.drafted_by_source["model"] > 0
        followers(internals.engine(llm))[0].kill()
        internals.engine_thread(llm)._thread.join(60)
        assert "rank 1 died" in str(internals.engine_thread(llm).stopped)  # which /health reports
        with pytest.raises(GenerationError, match="rank 1 died"):
            asyncio.run(last(llm))


def test_no_rank_outlives_a_killed_engine_even_if_it_has_forked(target):
    script = (
        "import os, sys, surefoot; llm = surefoot.LLM(sys.argv[1], tensor_parallel_size=2); "
        "print(llm._engine.ranks.processes[0].pid, llm._engine.ranks._folder, flush=True); "
        "os.kill(os.getpid(), 9) if os.fork() else (os.close(1), os.close(2), os.read(0, 1), os._exit(0))"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script, target], stdin=pipe, stdout=pipe, stderr=pipe) as engine:
        # The follower shares stderr, so that ends only once it has gone too. The fork lives until stdin closes.
        held, engine.stdin = engine.stdin, None
        with held:
            pid, folder = engine.communicate(timeout=120)[0].decode().split()
    assert engine.returncode == -signal.SIGKILL
    assert int(pid) > 0
    assert not Path(folder).exists()


def test_a_rank_that_dies_as_they_meet_is_named(target, monkeypatch):
    monkeypatch.setattr(Ranks, "order", lambda ranks, _: ranks.processes[0].kill())
    with pytest.raises(GenerationError, match=r"rank 1 died \(Killed"):
        LLM(target, tensor_parallel_size=2)


def test_ranks_round_their_weights_as_one_does(tmp_path, tokenizer):
    model = tiny.random_model(len(tokenizer), head_dim=32, intermediate_size=150)
    folder, tokens = tiny.save(tmp_path, model, tokenizer), torch.arange(30)
    one, two = (our_logits(LLM(folder, quantization="int8", tensor_parallel_size=n), tokens, 30) for n in (1, 2))
    assert_close(two, one, atol=5e-3, rtol=0)


def test_a_size_that_does_not_divide_the_heads(target):
    with pytest.raises(OptionError, match="does not divide the model's 4 heads; give one of 1, 2, 4"):
        LLM(target, tensor_parallel_size=3)
