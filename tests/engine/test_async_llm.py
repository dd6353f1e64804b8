"""`AsyncLLM`: its streams give what `LLM` returns, and can be aborted, fail and be closed one at a time."""

import asyncio
import contextlib
import threading
import time

import pytest

from surefoot import AsyncLLM, GenerationError, GrammarError, OptionError, SamplingParams, SurefootError
from tests.helpers import internals, tiny


def slowly(logits, prefixes):
    time.sleep(0.01)
    return logits


SLOW = SamplingParams(max_tokens=240, ignore_eos=True, logits_processors=[slowly], speculation=False)


@pytest.fixture(scope="module")
def llm(target, drafter):
    with AsyncLLM(target, speculative_config=tiny.drafting(drafter, 3)) as started:
        yield started


async def collected(stream):
    return [result async for result in stream]


def comparable(output):
    return output.text, output.token_ids, output.finish_reason, output.stop_reason


def test_concurrent_streams_match_the_offline_results(llm, plain):
    cases = [{"n": 2, "logprobs": 1}, {"stop": ["e", "at"]}, {"structured_outputs": {"json": tiny.SMALL_PET}}]
    params = [SamplingParams(seed=4, max_tokens=60, **case) for case in cases]
    chat = tiny.user("the cat")

    async def run():
        return await asyncio.gather(*(collected(llm.chat(chat, p, deltas=d)) for p in params for d in (False, True)))

    streams = asyncio.run(run())
    for result, whole, pieces in zip(plain.chat([chat] * 3, params), streams[::2], streams[1::2], strict=True):
        assert list(map(comparable, whole[-1].outputs)) == list(map(comparable, result.outputs))
        assert [each.finished for each in whole] == [False] * (len(whole) - 1) + [True]
        for index, output in enumerate(result.outputs):
            assert all(output.text.startswith(each.outputs[index].text) for each in whole)
            assert "".join(piece.outputs[index].text for piece in pieces) == output.text
            assert [token for piece in pieces for token in piece.outputs[index].token_ids] == output.token_ids
            assert pieces[-1].outputs[index].cumulative_logprob == pytest.approx(output.cumulative_logprob, abs=1e-2)


@pytest.mark.parametrize("way", ["abort", "close", "cancel"])
def test_an_abandoned_stream_frees_its_blocks(llm, way):
    async def run():
        stream = llm.generate("the cat", SLOW, "mine")
        first = await anext(stream)
        with pytest.raises(OptionError, match="'mine' is in use"):
            await anext(llm.generate("a", SLOW, "mine"))
        if way == "abort":
            await llm.abort("mine")
            assert (await collected(stream))[-1].outputs[0].finish_reason == "abort"
        elif way == "close":
            await stream.aclose()
        else:
            task = asyncio.create_task(collected(stream))
            await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        assert first.outputs[0].finish_reason is None  # what was yielded does not change
        await collected(llm.generate("a", SamplingParams(max_tokens=1), "mine"))

    asyncio.run(run())
    pool = internals.scheduler(llm).pool
    assert internals.engine_thread(llm).num_open_sequences == 0
    assert pool.num_free == pool.size


def test_a_request_can_be_aborted_before_it_has_begun(llm):
    async def run():
        task = asyncio.create_task(collected(llm.generate("a", SLOW, "early")))
        await asyncio.sleep(0)
        await llm.abort("early")
        return await task

    assert asyncio.run(run())[-1].outputs[0].finish_reason == "abort"


def test_sequences_count_as_open_once_submitted_even_during_a_long_step(llm):
    in_step = threading.Event()
    may_go_on = threading.Event()

    def block_the_step(logits, prefixes):
        in_step.set()
        may_go_on.wait(60)
        return logits

    async def run():
        first = asyncio.create_task(
            collected(llm.generate("a", SamplingParams(max_tokens=1, logits_processors=[block_the_step])))
        )
        await asyncio.to_thread(in_step.wait)
        second = asyncio.create_task(collected(llm.generate("a", SamplingParams(max_tokens=1, n=3))))
        engine_thread = internals.engine_thread(llm)
        async with asyncio.timeout(30):  # well before the step goes on by itself
            while engine_thread.num_open_sequences == 1:
                await asyncio.sleep(0.01)
        count = engine_thread.num_open_sequences
        may_go_on.set()
        await asyncio.gather(first, second)
        return count

    assert asyncio.run(run()) == 4
    assert internals.engine_thread(llm).num_open_sequences == 0


def test_a_failure_is_raised_only_in_its_own_stream(llm):
    def broken(logits, prefixes):
        raise ValueError("broken")

    async def run():
        cases = [{"structured_outputs": {"regex": "(a"}}, {"logits_processors": [broken]}, {"ignore_eos": True}]
        streams = (llm.generate("a", SamplingParams(max_tokens=9, **case)) for case in cases)
        return await asyncio.gather(*map(collected, streams), return_exceptions=True)

    refused, failed, good = asyncio.run(run())
    assert (type(refused), type(failed), len(good[-1].outputs[0].token_ids)) == (GrammarError, GenerationError, 9)


def test_closing_ends_open_streams_and_the_thread(target):
    async def run():
        async with AsyncLLM(target) as llm:
            stream = llm.generate("a", SLOW)
            await anext(stream)
        with pytest.raises(GenerationError, match="closed"):
            await collected(stream)
        with pytest.raises(SurefootError, match="closed"):
            await anext(llm.generate("a"))

    before = set(threading.enumerate())
    asyncio.run(run())
    assert "surefoot-engine" not in {thread.name for thread in set(threading.enumerate()) - before}
    with pytest.raises(SurefootError, match="nowhere"):
        AsyncLLM("/nowhere")
