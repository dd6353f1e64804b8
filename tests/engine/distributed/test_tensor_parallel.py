"""Tensor parallelism over real processes, against a single rank."""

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

import tests
from surefoot import LLM, AsyncLLM, GenerationError, OptionError, SamplingParams
from surefoot.engine.distributed import ranks, watchdog
from surefoot.engine.distributed.group import Group
from surefoot.engine.distributed.messages import AllocateCache, Connect, LoadShard
from surefoot.engine.distributed.ranks import Ranks
from tests import ON_GPU
from tests.helpers import internals, tiny
from tests.helpers.logits import target_logits

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 3, reason="needs a GPU for each rank")

PROMPTS = ["the cat sat on the mat " * 3, "red green", "b"]
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)

FORK_AND_DIE = """
import os, signal, sys
from surefoot import LLM
from tests.helpers import internals

llm = LLM(sys.argv[1], tensor_parallel_size=2)
ranks = internals.engine(llm).ranks
print(ranks.processes[0].pid, ranks.rendezvous_folder, flush=True)
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
os.close(1)
os.close(2)
os.read(0, 1)
os._exit(0)
"""


def followers(engine):
    return [psutil.Process(process.pid) for process in engine.ranks.processes]


def texts(llm, params):
    return [result.outputs[0].text for result in llm.generate(PROMPTS, params)]


@pytest.mark.slow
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

        [whole, _] = internals.target_model(plain).stack.layers
        [half, _] = internals.target_model(llm).stack.shard.layers
        assert 2 * half.mixer.qkv._outputs == whole.mixer.qkv._outputs
        assert 2 * half.feed_forward[0].linear._outputs == whole.feed_forward[0].linear._outputs

        def interrupted_all_reduce(group, part):
            monkeypatch.undo()
            os.kill(os.getpid(), signal.SIGINT)
            return group.all_reduce(part)

        monkeypatch.setattr(Group, "all_reduce", interrupted_all_reduce)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("hi", ENDLESS)
        assert texts(llm, params) == texts(plain, params)
    assert not follower.is_running()


@pytest.mark.slow
@torch.no_grad()
def test_three_uneven_shards_and_the_death_of_one_rank(tmp_path, tokenizer):
    """Each KV head serves three of the six heads, so the middle rank needs both, and each is held twice."""
    model = tiny.random_model(len(tokenizer), num_attention_heads=6, attention_bias=True, mlp_bias=True)
    llm = LLM(tiny.save(tmp_path, model, tokenizer), tensor_parallel_size=3)
    tokens = torch.randint(0, len(tokenizer), (30,))
    logits = target_logits(llm, tokens, 30)
    assert_close(logits, model(tokens[None]).logits[0], atol=2e-4, rtol=0)
    assert target_logits(llm, tokens, 7).equal(logits)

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


def test_an_eagle_head_drafts_across_ranks_and_an_idle_engine_learns_of_a_death(target, heads, plain):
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
        assert "rank 1 died" in str(internals.engine_thread(llm).stop_message)  # which /health reports
        with pytest.raises(GenerationError, match="rank 1 died"):
            asyncio.run(last(llm))


def shorten_timeouts(monkeypatch):
    monkeypatch.setattr(ranks, "ANSWER_SECONDS", 1)
    monkeypatch.setattr(ranks, "_LOAD_SECONDS", 1)
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.1)


@pytest.mark.slow
def test_a_hung_rank_is_named_and_no_process_is_left(tmp_path, tokenizer, monkeypatch):
    model = tiny.random_model(len(tokenizer), num_attention_heads=6)
    with LLM(tiny.save(tmp_path, model, tokenizer), tensor_parallel_size=3) as llm:
        llm.generate("hi", SamplingParams(max_tokens=2))
        folder = Path(internals.engine(llm).ranks.rendezvous_folder)
        healthy, hung = followers(internals.engine(llm))
        hung.suspend()
        shorten_timeouts(monkeypatch)
        for _ in range(2):
            with pytest.raises(GenerationError, match=r"^rank 2 did not answer for 1 s .*suspended.* engine again$"):
                llm.generate(PROMPTS, ENDLESS)
    assert not healthy.is_running()
    assert not hung.is_running()
    assert not folder.exists()


@pytest.mark.slow
def test_a_server_learns_of_a_hang_that_no_process_shows(target, monkeypatch):
    """The follower never gets its command, so it is alive and asleep, as in a deadlock."""

    async def generate(llm):
        return [result async for result in llm.generate("the cat", ENDLESS)]

    with AsyncLLM(target, tensor_parallel_size=2) as llm:
        [follower] = followers(internals.engine(llm))
        monkeypatch.setattr(Ranks, "send_command", lambda *_: None)
        shorten_timeouts(monkeypatch)
        with pytest.raises(GenerationError, match=r"a rank did not answer for 1 s, so all ranks have stopped; check"):
            asyncio.run(generate(llm))
        assert "did not answer" in str(internals.engine_thread(llm).stop_message)  # which /health reports
    assert not follower.is_running()


@pytest.mark.slow
@pytest.mark.parametrize("command_type", [LoadShard, Connect, AllocateCache])
def test_a_rank_that_hangs_as_the_engine_starts_is_named(target, monkeypatch, command_type):
    send_to = ranks._send_to
    hung = []

    def suspend_and_send(process, command):
        if isinstance(command, command_type):
            hung.append(psutil.Process(process.pid))
            hung[0].suspend()
            shorten_timeouts(monkeypatch)
        send_to(process, command)

    monkeypatch.setattr(ranks, "_send_to", suspend_and_send)
    with pytest.raises(GenerationError, match="rank 1 did not answer for 1 s"):
        LLM(target, tensor_parallel_size=2)
    assert not hung[0].is_running()


@pytest.mark.slow
def test_no_rank_outlives_a_killed_engine_even_if_it_has_forked(target):
    command = [sys.executable, "-c", FORK_AND_DIE, target]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(tests.__file__).parents[1], stdin=pipe, stdout=pipe, stderr=pipe) as engine:
        # The fork lives until stdin closes, so stdin is kept from `communicate`. The follower shares stderr, so
        # `communicate` returns only once the follower has gone too.
        stdin = engine.stdin
        engine.stdin = None
        with stdin:
            pid, folder = engine.communicate(timeout=120)[0].decode().split()
    assert engine.returncode == -signal.SIGKILL
    assert int(pid) > 0
    assert not Path(folder).exists()


def test_a_rank_that_dies_while_connecting_is_named(target, monkeypatch):
    monkeypatch.setattr(Ranks, "send_command", lambda ranks, _: ranks.processes[0].kill())
    with pytest.raises(GenerationError, match=r"rank 1 died \(Killed"):
        LLM(target, tensor_parallel_size=2)


def test_ranks_round_their_weights_as_one_does(tmp_path, tokenizer):
    model = tiny.random_model(len(tokenizer), head_dim=32, intermediate_size=150)
    folder = tiny.save(tmp_path, model, tokenizer)
    tokens = torch.arange(30)
    one = target_logits(LLM(folder, quantization="int8"), tokens, 30)
    two = target_logits(LLM(folder, quantization="int8", tensor_parallel_size=2), tokens, 30)
    assert_close(two, one, atol=5e-3, rtol=0)


def test_a_size_that_does_not_divide_the_heads_is_refused(target):
    with pytest.raises(OptionError, match="does not divide the model's 4 heads; give one of 1, 2, 4"):
        LLM(target, tensor_parallel_size=3)
