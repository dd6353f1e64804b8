"""A constraint that is slow, crashes or breaks fails its own request and no other."""

import os
import signal
import threading

import psutil
import pytest

from surefoot import LLM, GenerationError, GrammarError, SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.structured import masks
from surefoot.structured.backends.guidance_recognizer import GuidanceRecognizer
from surefoot.structured.compile import compiler, worker
from surefoot.structured.constraint import Constraint
from surefoot.structured.matcher import Matcher, MatcherOptions
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers import internals, tiny


def add_request(engine, **options):
    """Returns the request's sequences."""
    return engine.add(EncodedPrompt(None, [5]), SamplingParams(**options))


@pytest.fixture
def stuck_workers(monkeypatch):
    """Collects the worker processes that are given the schema `tiny.endless()`."""
    processes = []
    real_compile = worker.CompileWorker.compile

    def watched(self, job, *args):
        if "d12" in job.text:
            processes.append(self.process)
        return real_compile(self, job, *args)

    monkeypatch.setattr(worker.CompileWorker, "compile", watched)
    return processes


def test_a_slow_compile_is_stopped_while_others_stream(target, stuck_workers):
    engine = internals.engine(LLM(target, max_compile_seconds=4))
    [slow] = add_request(engine, structured_outputs=tiny.endless())
    [free] = add_request(engine, max_tokens=20, ignore_eos=True)
    while not free.request.finished:
        engine.step()
    assert len(free.output.token_ids) == 20
    assert slow.output.finish_reason is None
    [pet] = add_request(engine, structured_outputs={"json": tiny.SMALL_PET})
    while engine.is_busy:
        engine.step()
    assert isinstance(slow.request.error, GrammarError)
    assert "did not compile within 4 s" in str(slow.request.error)
    assert not psutil.pid_exists(stuck_workers[0].pid)
    assert pet.output.finish_reason == "stop"


def test_a_crash_in_the_compiler_ends_one_request(target, stuck_workers):
    llm = LLM(target, max_compile_seconds=600)
    engine = internals.engine(llm)
    [doomed] = add_request(engine, structured_outputs=tiny.endless())
    while not stuck_workers:
        engine.step()
    os.kill(stuck_workers[0].pid, signal.SIGSEGV)
    while engine.is_busy:
        engine.step()
    assert "the grammar compiler crashed" in str(doomed.request.error)
    assert tiny.reply_of(llm.generate("hi", SamplingParams(structured_outputs={"choice": ["fine"]}))).text == "fine"


def test_a_request_can_be_aborted_while_it_compiles(target):
    llm = LLM(target, max_compile_seconds=1)
    engine = internals.engine(llm)
    seqs = add_request(engine, n=2, structured_outputs=tiny.endless())
    engine.abort(seqs)
    assert tiny.is_empty(llm)
    assert [seq.output.finish_reason for seq in seqs] == ["abort"] * 2


@pytest.mark.slow
def test_a_library_that_gives_up_is_an_error_and_not_a_stop(target, monkeypatch):
    llm = LLM(target, speculative_config=tiny.ngram())
    real_consume = GuidanceRecognizer.consume_token

    def break_down(self, token):
        is_allowed = real_consume(self, token)
        self._parser._matcher.consume_token(0)  # a forbidden token, which leaves llguidance in its error state
        return is_allowed

    monkeypatch.setattr(GuidanceRecognizer, "consume_token", break_down)
    params = [
        SamplingParams(structured_outputs={"regex": "[a-z]{9}", "backend": name}) for name in ("guidance", "xgrammar")
    ]
    broken, healthy = llm.generate(["hi"] * 2, params)
    assert isinstance(broken.error, GenerationError)
    # The first failure is under tight limits, so the parser is rebuilt with roomy ones. The second is final.
    assert "the grammar failed after 2 tokens" in str(broken.error)
    assert len(healthy.outputs[0].text) == 9


def test_a_dead_end_past_a_rejected_draft_token_is_forgotten():
    vocabulary = Vocabulary([b"a", b"b", b"c"])
    compiled = compiler.GrammarCompiler(vocabulary).submit(Constraint(regex="ax|bc").job, 10).result()
    matcher = compiled.matcher(MatcherOptions((), vocabulary.minimal_tokenizer()))
    assert matcher.consume_token(0)
    assert not matcher.compute_mask().mask.any()
    matcher.rollback(1)
    assert matcher.consume_token(1)
    assert matcher.compute_mask().mask.tolist() == [0b100]


def test_a_failure_to_start_a_matcher_fails_only_its_request(plain, monkeypatch):
    monkeypatch.setattr(Matcher, "begin", lambda *_: 1 / 0)
    params = [SamplingParams(max_tokens=2, structured_outputs=constraint) for constraint in ({"regex": "a"}, None)]
    broken, free = plain.generate(["hi"] * 2, params)
    assert type(broken.error) is GrammarError
    assert free.error is None
    assert free.finished is True


def test_the_cache_is_bounded_and_keeps_what_is_used(target, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_ENTRIES", 3)
    llm = LLM(target)
    compiled = []
    real_compile = worker.CompileWorker.compile

    def watched(self, job, *args):
        compiled.append(job.text)
        return real_compile(self, job, *args)

    monkeypatch.setattr(worker.CompileWorker, "compile", watched)
    for letter in "aabacadab":
        llm.generate("hi", SamplingParams(structured_outputs={"regex": letter}))
    assert "".join(compiled) == "abcdb"


def test_slow_masks_are_computed_in_threads_with_the_same_result(speculating, monkeypatch):
    params = SamplingParams(n=4, seed=1, max_tokens=30, structured_outputs={"json": tiny.PET, "on_length": "close"})
    monkeypatch.setattr(masks, "_MIN_SECONDS_FOR_A_THREAD", 1e9)
    expected = speculating.generate("hi", params)[0].outputs
    threads = set()
    real_compute_mask = Matcher.compute_mask

    def watched(self, *args):
        threads.add(threading.get_ident())
        return real_compute_mask(self, *args)

    monkeypatch.setattr(masks, "_MIN_SECONDS_FOR_A_THREAD", -1)
    monkeypatch.setattr(masks.torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(Matcher, "compute_mask", watched)
    assert speculating.generate("hi", params)[0].outputs == expected
    assert len(threads - {threading.get_ident()}) == 2


def test_closing_the_last_engine_ends_its_workers(target, monkeypatch):
    monkeypatch.setattr(worker.WorkerPool, "shared", worker.WorkerPool)
    before = set(psutil.Process().children())
    with LLM(target) as llm:
        llm.generate("hi", SamplingParams(structured_outputs={"regex": "a"}))
        [started] = set(psutil.Process().children()) - before
    assert not started.is_running()
