"""Slow masks of the guard, of llguidance and of tool arguments sit out steps, and do not change a reply."""

import itertools
import random
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest

from surefoot import LLM, SamplingParams
from surefoot.engine.core import engine as engine_module
from surefoot.engine.core import pending_request
from surefoot.engine.inputs.known_formats import HERMES_FORMAT
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.structured import work_limit
from surefoot.structured.backends import guidance, xgrammar
from surefoot.structured.backends.guidance_parser import GuidanceParser
from surefoot.structured.constraint import Constraint
from surefoot.structured.guard.guard import Guard
from surefoot.structured.matching import background, sliced_job, slow_masks
from surefoot.structured.matching.text_reader import TextReader
from surefoot.structured.matching.timer import MaskTimer
from surefoot.structured.tools.tool_set import ToolSet
from tests.engine.core.test_slow_masks import FREE, add, run
from tests.helpers import internals, tiny

pytestmark = pytest.mark.slow

UNIQUE = {"type": "array", "items": {"type": "string", "maxLength": 2}, "uniqueItems": True, "minItems": 3}
COUNTED = {"type": "object", "properties": {"a": UNIQUE, "b": {"type": "boolean"}}, "required": ["a", "b"]}
CLOSING = {"json": COUNTED, "on_length": "close", "key_order": "any"}
TOOLS = ToolSet(HERMES_FORMAT, {"f": COUNTED}, is_required=True, is_parallel=False)
PLAIN_PROMPT = EncodedPrompt(None, [5, 6])
REQUESTS = [
    (PLAIN_PROMPT, {"structured_outputs": CLOSING}),
    (PLAIN_PROMPT, {"structured_outputs": {**CLOSING, "backend": "xgrammar"}}),
    (PLAIN_PROMPT, {"structured_outputs": {"json": UNIQUE}, "frequency_penalty": 1}),
    (PLAIN_PROMPT, {"structured_outputs": CLOSING, "reasoning_end": "</think>", "thinking_token_budget": 3}),
    (EncodedPrompt(None, [5, 6], continued='{"a":["x","y'), {"structured_outputs": CLOSING}),
    (EncodedPrompt(None, [5, 6], tool_set=TOOLS), {"max_tokens": 70}),
]


def replies(llm, requests, seed=0):
    engine = internals.engine(llm)
    seqs = [
        engine.add(prompt, SamplingParams(**{"seed": seed, "max_tokens": 45, "logprobs": 1, **options}))[0]
        for prompt, options in requests
    ]
    run(engine)
    assert [seq.request.error for seq in seqs] == [None] * len(seqs)
    assert tiny.is_empty(llm)
    return [seq.output for seq in seqs]


def record_holds(llm, monkeypatch):
    held = []
    pacer = internals.engine(llm)._mask_pacer
    monkeypatch.setattr(pacer, "hold", lambda seq, hold=pacer.hold: held.append(seq) or hold(seq))
    return held


def join_jobs():
    for thread in threading.enumerate():
        if thread.name == "surefoot-sliced-mask":
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.parametrize("seed", range(2))
def test_deadlines_that_pass_at_random_do_not_change_a_reply(target, drafter, plain, monkeypatch, seed):
    expected = replies(plain, REQUESTS, seed)
    llm = LLM(target, speculative_config=tiny.drafting(drafter, 4), async_scheduling=seed % 2 == 1)
    rng = random.Random(seed)

    def check(deadline):
        if rng.random() < (0.3 if deadline.may_defer else 0.01):
            raise work_limit.OutOfTime

    monkeypatch.setattr(work_limit.Deadline, "check", check)
    held = record_holds(llm, monkeypatch)
    assert replies(llm, REQUESTS, seed) == expected
    assert len(set(held)) >= len(REQUESTS) - 2


@pytest.mark.parametrize("is_async", [False, True])
def test_llguidance_passes_its_tight_limits_only_between_steps(target, drafter, plain, monkeypatch, is_async):
    ambiguous = {"grammar": 'start: e "."\ne: e e | "(" e ")" | /[a-z]/', "backend": "guidance"}
    requests = [*REQUESTS, *[(PLAIN_PROMPT, {"structured_outputs": ambiguous, "seed": seed}) for seed in range(4)]]
    expected = replies(plain, requests)
    monkeypatch.setattr(guidance, "_TIGHT_LIMITS", guidance._limits(step_lexer_fuel=3000, step_max_items=150))
    threads = []  # of each mask under the roomy limits
    compute_mask = GuidanceParser.compute_mask

    def recorded(parser):
        if not parser.is_tight:
            threads.append(threading.current_thread())
        return compute_mask(parser)

    monkeypatch.setattr(GuidanceParser, "compute_mask", recorded)
    llm = LLM(target, speculative_config=tiny.drafting(drafter, 4), async_scheduling=is_async)
    assert replies(llm, requests) == expected
    assert len(threads) > 20
    assert threading.current_thread() not in threads


@pytest.fixture
def costly(monkeypatch):
    """On a simulated clock, the guard's next `num_masks` masks each take `units` of work of 1 ms."""
    costly = SimpleNamespace(units=10**9, num_masks=10**9, done=0)
    local = threading.local()
    clock = SimpleNamespace(thread_time=lambda: getattr(local, "done", 0) / 1000, monotonic=lambda: costly.done / 1000)
    monkeypatch.setattr(work_limit, "time", clock)
    monkeypatch.setattr(sliced_job, "time", clock)
    monkeypatch.setattr(sliced_job, "_GRACE_SECONDS", 60)

    def work():
        for _ in range(costly.units if costly.num_masks > 0 else 0):
            work_limit.checkpoint()
            costly.done += 1
            local.done = getattr(local, "done", 0) + 1
        costly.num_masks -= 1

    costly.work = work
    filter_mask = Guard.filter_mask
    monkeypatch.setattr(Guard, "filter_mask", lambda *args: work() or filter_mask(*args))
    return costly


def most_work_in_a_step(engine, costly):
    most = 0
    while engine.is_busy:
        before = costly.done
        engine.step()
        most = max(most, costly.done - before)
    return most


@pytest.mark.parametrize("speculation", ["off", "auto"])
@pytest.mark.parametrize("request_idx", [0, -1], ids=["schema", "tool"])
def test_a_long_mask_resumes_and_holds_no_step_for_long(target, plain, costly, request_idx, speculation):
    costly.num_masks = 0
    [expected] = replies(plain, [REQUESTS[request_idx]])
    costly.units, costly.num_masks = 500, 2
    engine = internals.engine(LLM(target, speculative_config=speculation))
    prompt, options = REQUESTS[request_idx]
    [seq] = engine.add(prompt, SamplingParams(**{"seed": 0, "max_tokens": 45, "logprobs": 1, **options}))
    assert most_work_in_a_step(engine, costly) < 50
    assert seq.output == expected
    if speculation == "off":  # or drafts may try a mask in several steps before the reply gets there
        assert costly.done < 2 * (500 + 30)  # only each first try was wasted


def test_an_endless_mask_fails_alone_and_its_work_stops(target, costly):
    llm = LLM(target, max_mask_seconds=0.1)
    slow, free = llm.generate([[5, 6]] * 2, [SamplingParams(max_tokens=45, structured_outputs=CLOSING), FREE])
    assert "max_mask_seconds=0.1" in str(slow.error)
    assert len(free.outputs[0].token_ids) == 60
    join_jobs()
    assert costly.done < 200
    assert tiny.is_empty(llm)


def test_others_go_on_beside_an_endless_mask_until_it_is_aborted(target, costly):
    engine = internals.engine(LLM(target, max_mask_seconds=3600))
    [slow] = add(engine, SamplingParams(max_tokens=45, structured_outputs=CLOSING))
    [free] = add(engine, FREE)
    for _ in range(65):
        engine.step()
    assert free.is_finished
    assert slow.matcher.slow_masks.job is not None
    engine.abort([slow])
    engine.step()
    assert not engine.is_busy
    join_jobs()


def test_many_slow_replies_share_one_allowance(target, costly, monkeypatch):
    monkeypatch.setattr("surefoot.structured.matching.timer.time", work_limit.time)
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    engine = internals.engine(LLM(target, max_mask_seconds=3600))
    seqs = add(engine, SamplingParams(n=16, max_tokens=45, structured_outputs=CLOSING))
    while len(engine._mask_pacer.held) < 16:
        before = costly.done
        engine.step()
        assert costly.done - before < 200  # a deadline each would make 400
    engine.abort(seqs)
    engine.step()
    join_jobs()


@pytest.mark.parametrize("units", [300, 10**9])
def test_a_message_to_continue_is_read_in_slices(target, costly, monkeypatch, units):
    costly.units, costly.num_masks = units, 1
    advance = Guard.advance
    calls = itertools.count()
    monkeypatch.setattr(Guard, "advance", lambda *args: (None if next(calls) else costly.work()) or advance(*args))
    engine = internals.engine(LLM(target, max_mask_seconds=1))
    prompt, options = REQUESTS[4]
    [seq] = engine.add(prompt, SamplingParams(seed=0, max_tokens=45, **options))
    assert most_work_in_a_step(engine, costly) < 50
    assert ("max_mask_seconds=1" in str(seq.request.error)) == (units > 1000)
    assert bool(seq.output.token_ids) == (units < 1000)
    join_jobs()


@pytest.mark.parametrize(("num_requests", "n"), [(1, 16), (16, 1)])
def test_messages_to_continue_share_one_deadline(target, costly, monkeypatch, num_requests, n):
    costly.units = 9
    for module in (engine_module, pending_request):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=work_limit.time.monotonic))
    monkeypatch.setattr("surefoot.structured.matcher.Matcher.begin", lambda *_: costly.work() or "")
    engine = internals.engine(LLM(target))
    prompt, options = REQUESTS[4]
    for _ in range(num_requests):
        engine.add(prompt, SamplingParams(n=n, max_tokens=45, **options))
    while len(engine.scheduler.waiting) < 16:
        before = costly.done
        assert not engine.queue_ready_requests()
        assert costly.done - before <= 12
    assert costly.done == 16 * 9


def test_a_reader_in_a_library_call_is_not_waited_for(monkeypatch):
    may_return = threading.Event()
    reader = TextReader(SimpleNamespace(begin=lambda _: may_return.wait(60)), "text", 3600)
    assert reader.read_on(0.001) is None
    monkeypatch.setattr(sliced_job.SlicedJob, "run_for", lambda *_: pytest.fail("it waited"))
    assert reader.read_on(0.001) is None
    may_return.set()
    join_jobs()


def test_a_head_start_ends_only_after_several_quick_masks_in_a_row():
    masks = slow_masks.SlowMasks(object, MaskTimer())
    for num_quick in (slow_masks._QUICK_MASKS_TO_RECOVER - 1, slow_masks._QUICK_MASKS_TO_RECOVER):
        masks.note_slow_work()
        for _ in range(num_quick):
            assert masks.needs_head_start
            masks.take_note_of(SimpleNamespace(must_run_outside_step=False, cpu_seconds=0))
    assert not masks.needs_head_start


def test_a_cancelled_job_counts_until_its_library_call_returns(target):
    pacer = internals.engine(LLM(target))._mask_pacer
    pacer._max_background_masks = 1
    may_return = threading.Event()
    masks = slow_masks.SlowMasks(lambda: may_return.wait(60), MaskTimer())
    masks.run_slice(0.001)
    pacer._cancel_job(SimpleNamespace(slow_masks=masks))
    pacer.pace()
    assert not pacer._may_run_slice(None)
    may_return.set()
    join_jobs()
    assert pacer._may_run_slice(None)


@pytest.mark.parametrize("late_share", [0, 0.3])
def test_tool_arguments_on_xgrammar_are_late_only_if_slow(target, drafter, plain, monkeypatch, late_share):
    monkeypatch.setattr("surefoot.structured.tools.tool_set.Constraint", partial(Constraint, backend="xgrammar"))
    monkeypatch.setattr(background, "MAX_WAIT_SECONDS", 0.004 if late_share else 60)
    monkeypatch.setattr(work_limit.Deadline, "check", lambda _: None)
    monkeypatch.setattr("surefoot.structured.draft_masks.MASK_SECONDS", 60)
    expected = replies(plain, REQUESTS[-1:])
    rng = random.Random(0)
    threads = []
    compute_mask = xgrammar._Recognizer.compute_mask

    def sometimes_slow(recognizer):
        threads.append(threading.current_thread().name)
        time.sleep(0.02 if rng.random() < late_share else 0)
        return compute_mask(recognizer)

    monkeypatch.setattr(xgrammar._Recognizer, "compute_mask", sometimes_slow)
    llm = LLM(target, speculative_config=tiny.drafting(drafter, 4))
    held = record_holds(llm, monkeypatch)
    assert replies(llm, REQUESTS[-1:]) == expected
    assert bool(held) == bool(late_share)
    assert threads
    assert all(name.startswith(("surefoot-masks", "surefoot-slow-masks")) for name in threads)
