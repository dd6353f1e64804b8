"""A sequence with slow masks sits out steps, or fails, alone. Its reply is the one that quick masks give."""

import hashlib
import random
import re
import threading
import time
from types import SimpleNamespace

import pytest

from surefoot import LLM, SamplingParams
from surefoot.engine.core import mask_pacer
from surefoot.engine.inputs.known_formats import HERMES_FORMAT
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.structured.backends import xgrammar
from surefoot.structured.matching import background, threads
from surefoot.structured.matching.timer import MaskTimer
from surefoot.structured.tools.tool_set import ToolSet
from tests.helpers import internals, tiny

ON_XGRAMMAR = {"regex": "([a-e]{2} ){9}", "backend": "xgrammar"}
FREE = SamplingParams(seed=0, max_tokens=60, ignore_eos=True)


def add(engine, params):
    seqs = engine.add(EncodedPrompt(None, [5, 6]), params)
    while not engine.scheduler.waiting or engine.scheduler.waiting[-1] is not seqs[-1]:
        engine.queue_ready_requests()
    return seqs


def run(engine):
    while engine.is_busy:
        engine.step()


@pytest.fixture
def gate(monkeypatch):
    """While it is not open, xgrammar's masks do not finish."""
    gate = SimpleNamespace(open=threading.Event(), num_masks=0)
    compute_mask = xgrammar._Recognizer.compute_mask

    def gated(self):
        gate.num_masks += 1
        gate.open.wait()
        return compute_mask(self)

    monkeypatch.setattr(xgrammar._Recognizer, "compute_mask", gated)
    yield gate
    gate.open.set()


@pytest.mark.parametrize("is_async", [False, True])
def test_others_go_on_while_a_mask_is_late(target, plain, gate, is_async):
    llm = LLM(target, async_scheduling=is_async, max_mask_seconds=600)
    engine = internals.engine(llm)
    params = SamplingParams(seed=1, n=8, max_tokens=40, structured_outputs=ON_XGRAMMAR)
    slow = add(engine, params)
    [free] = add(engine, FREE)
    while not free.is_finished:
        engine.step()
    assert not any(seq.output.token_ids or seq.is_finished for seq in slow)
    assert gate.num_masks <= 1 + engine._mask_pacer._max_background_masks  # not one for each reply
    gate.open.set()
    run(engine)
    assert [seq.output for seq in slow] == plain.generate([[5, 6]], params)[0].outputs
    assert tiny.is_empty(llm)


def test_a_mask_past_the_limit_fails_its_reply_alone(target, gate):
    llm = LLM(target, max_mask_seconds=0.03)
    slow, free = llm.generate([[5, 6]] * 2, [SamplingParams(structured_outputs=ON_XGRAMMAR), FREE])
    assert "max_mask_seconds=0.03" in str(slow.error)
    assert len(free.outputs[0].token_ids) == 60
    assert tiny.is_empty(llm)


def test_a_reply_that_waits_for_its_mask_can_be_aborted(target, gate):
    engine = internals.engine(LLM(target, max_mask_seconds=600))
    seqs = add(engine, SamplingParams(structured_outputs=ON_XGRAMMAR))
    engine.step()
    assert engine.is_busy
    engine.abort(seqs)
    engine.step()
    assert not engine.is_busy


@pytest.mark.parametrize("seed", range(4))
def test_masks_that_are_late_at_random_do_not_change_a_reply(target, drafter, plain, monkeypatch, seed):
    options = {"max_tokens": 40, "logprobs": 1, "frequency_penalty": 1, "structured_outputs": ON_XGRAMMAR}
    params = [SamplingParams(seed=seed + index, **options) for index in range(3)]
    expected = [result.outputs for result in plain.generate([[5, 6]] * 3, params)]
    llm = LLM(target, speculative_config=tiny.drafting(drafter, 4), async_scheduling=seed % 2 == 1)
    rng = random.Random(seed)
    compute_mask = xgrammar._Recognizer.compute_mask
    monkeypatch.setattr(background, "MAX_WAIT_SECONDS", 0.004)

    def sometimes_slow(recognizer):
        time.sleep(0.015 if rng.random() < 0.2 else 0)
        return compute_mask(recognizer)

    monkeypatch.setattr(xgrammar._Recognizer, "compute_mask", sometimes_slow)
    held = []
    pacer = internals.engine(llm)._mask_pacer
    monkeypatch.setattr(pacer, "hold", lambda seq, hold=pacer.hold: held.append(len(seq.tokens)) or hold(seq))
    assert [result.outputs for result in llm.generate([[5, 6]] * 3, params)] == expected
    assert len(set(held)) > 1
    assert tiny.is_empty(llm)


def test_masks_that_cost_more_than_a_step_get_only_their_share_of_the_time(target, monkeypatch):
    """On a simulated clock, a step takes 10 ms and each of the slow reply's masks 40 ms."""
    clock = SimpleNamespace(now=0.0)

    def charged(timer, compute_mask):
        clock.now += 0.04
        timer.add(1, 0.04)
        return compute_mask()

    monkeypatch.setattr(MaskTimer, "measure", charged)
    monkeypatch.setattr(mask_pacer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    engine = internals.engine(LLM(target, speculative_config="off"))
    [slow] = add(engine, SamplingParams(seed=0, max_tokens=40, structured_outputs={"regex": "[0-9]{50}"}))
    [free] = add(engine, FREE.model_copy(update={"max_tokens": 200}))
    while not free.is_finished:
        clock.now += 0.01
        engine.step()
    assert 200 * 0.01 / clock.now > 0.8
    num_tokens = len(slow.output.token_ids)
    assert 5 < num_tokens < 15
    for _ in range(10):  # alone, it takes every step
        engine.step()
    assert len(slow.output.token_ids) == num_tokens + 10


def continuing(engine, text):
    prompt = EncodedPrompt(None, [5, 6], continued=text)
    return engine.add(prompt, SamplingParams(seed=0, n=2, max_tokens=40, structured_outputs=ON_XGRAMMAR))


def test_others_go_on_while_a_message_to_continue_is_read(target, monkeypatch):
    may_read = threading.Event()
    consume_token = xgrammar._Recognizer.consume_token
    monkeypatch.setattr(xgrammar._Recognizer, "consume_token", lambda *args: may_read.wait(60) and consume_token(*args))
    engine = internals.engine(LLM(target))
    seqs = continuing(engine, "ab " * 8)
    while seqs[0].matcher is None:
        engine.step()
    [free] = add(engine, FREE)
    while not free.is_finished:
        engine.step()
    assert not any(seq.output.token_ids for seq in seqs)
    may_read.set()
    run(engine)
    assert [(len(seq.output.text), seq.output.finish_reason) for seq in seqs] == [(3, "stop")] * 2


def test_a_message_that_takes_too_long_to_read_fails_its_request(target, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(background, "time", SimpleNamespace(thread_time=lambda: next(ticks)))  # a second a token
    engine = internals.engine(LLM(target))
    seqs = continuing(engine, "ab " * 8)
    run(engine)
    assert "max_mask_seconds=5" in str(seqs[0].request.error)


def test_a_mask_that_keeps_a_core_busy_fails_at_its_cpu_limit(target, monkeypatch):
    should_end = threading.Event()

    def spin(_):
        while not should_end.is_set():
            hashlib.sha256(bytes(1 << 20))  # which releases the GIL

    monkeypatch.setattr(xgrammar._Recognizer, "compute_mask", spin)
    monkeypatch.setattr(background, "_MAX_WAIT_FACTOR", 10**6)
    params = SamplingParams(structured_outputs=ON_XGRAMMAR)
    try:
        [result] = LLM(target, max_mask_seconds=0.15).generate([[5, 6]], [params])
    finally:
        should_end.set()
    assert "max_mask_seconds=0.15" in str(result.error)


def test_an_answer_beside_tools_sits_out_too(target, gate):
    engine = internals.engine(LLM(target, max_mask_seconds=600))
    tools = ToolSet(HERMES_FORMAT, {"now": {"properties": {}}}, is_required=False, is_parallel=False)
    params = SamplingParams(seed=0, max_tokens=40, bad_words=["<"], structured_outputs=ON_XGRAMMAR)
    [slow] = engine.add(EncodedPrompt(None, [5, 6], tool_set=tools), params)
    while not gate.num_masks:
        engine.step()
    [free] = add(engine, FREE)
    while not free.is_finished:
        engine.step()
    assert not slow.output.token_ids
    gate.open.set()
    run(engine)
    assert re.fullmatch(ON_XGRAMMAR["regex"], slow.output.text)


def test_masks_of_replies_that_have_ended_count_towards_the_cap_on_threads(target, gate, monkeypatch):
    monkeypatch.setattr(threads, "_MAX_LATE_MASKS", 2)
    monkeypatch.setattr(threads.THREADS, "_late_masks", set())
    engine = internals.engine(LLM(target, max_mask_seconds=600))
    for length in range(1, 5):
        engine.abort(engine.scheduler.running + engine._mask_pacer.held)
        [seq] = add(engine, SamplingParams(structured_outputs={**ON_XGRAMMAR, "regex": "a" * length}))
        for _ in range(3):
            engine.step()
    assert threads.THREADS.num_late_masks == 2
    assert gate.num_masks <= 2
    gate.open.set()
    run(engine)
    assert seq.output.text == "aaaa"


def test_a_reply_that_gets_no_thread_fails_in_the_end(target, monkeypatch):
    monkeypatch.setattr(threads, "_MAX_LATE_MASKS", 0)
    [result] = LLM(target, max_mask_seconds=0.003).generate([[5, 6]], SamplingParams(structured_outputs=ON_XGRAMMAR))
    assert "held every thread" in str(result.error)


def test_a_slow_parallel_call_is_not_held_against_its_quick_members():
    timer = MaskTimer()
    timer.add(1, 0.02, is_shared=True)
    assert timer.usual_seconds == 0
    assert not timer.is_quick
    timer.add(1, 20e-6)
    assert timer.is_quick
