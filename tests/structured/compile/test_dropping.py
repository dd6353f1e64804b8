"""A compile that nobody waits for is dropped, and one whose worker is killed is tried again."""

import asyncio
import gc
import json
import pickle
import queue
import signal
import threading
import time
import weakref
from concurrent import futures

import psutil
import pytest

from surefoot import LLM, AsyncLLM, SamplingParams
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.inputs.tool_format import detect_tool_format
from surefoot.engine.inputs.tool_prompt import ToolOptions, build_tool_set
from surefoot.engine.server.errors import to_api_error
from surefoot.errors import WorkerLostError
from surefoot.structured.compile import compiler as compiler_module
from surefoot.structured.compile import turns, worker
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.compile.turns import Lanes, Turn
from surefoot.structured.constraint import Constraint
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers import internals, tiny
from tests.helpers.serving import tool

NO_LIMIT = 3600
WAIT = 120
YES_OR_NO = Constraint(choice=["yes", "no"]).job


def slow(variant):
    return {**tiny.endless(), "max_whitespace": variant}


@pytest.fixture
def compiler():
    return GrammarCompiler(Vocabulary.of_single_bytes())


@pytest.fixture
def started(monkeypatch):
    """A queue of the worker processes that have been given a slow schema."""
    processes = queue.Queue()
    by_stdin = {}
    real_compile = worker.CompileWorker.compile
    real_send = worker._send

    def compile_watched(self, *args):
        by_stdin[self.process.stdin] = self.process
        return real_compile(self, *args)

    def send_watched(stream, message):
        real_send(stream, message)
        if "d12" in message[0].text:
            processes.put(by_stdin[stream])

    monkeypatch.setattr(worker.CompileWorker, "compile", compile_watched)
    monkeypatch.setattr(worker, "_send", send_watched)
    return processes


def has_dropped_its_job(process, pending):
    """Whether these compiles end, and the worker then waits for its next job or has been killed."""
    ended = threading.Semaphore(0)
    for each in pending:
        each.add_done_callback(lambda _: ended.release())
    if not all(ended.acquire(timeout=WAIT) for _ in pending):
        return False
    # An interrupted worker takes a moment to unwind. One that goes on with its job is busy for far longer than this.
    return any(is_idle(process) for _ in range(5))


def is_idle(process):
    if process.poll() is not None:
        return True
    watched = psutil.Process(process.pid)
    used = sum(watched.cpu_times()[:2])
    time.sleep(0.3)
    return watched.status() != psutil.STATUS_STOPPED and sum(watched.cpu_times()[:2]) - used < 0.03


def turn(is_abandoned):
    abandoned = futures.Future()
    if is_abandoned:
        abandoned.set_result(None)
    return Turn(Lanes(), abandoned, lambda: False)


@pytest.mark.slow
def test_aborted_requests_leave_no_compile_behind(target, started, monkeypatch):
    monkeypatch.setattr(worker.WorkerPool, "shared", worker.WorkerPool)
    monkeypatch.setattr(turns, "num_usable_cores", lambda: 64)
    monkeypatch.setattr(turns, "_MAX_QUICK_PLACES", 4)
    monkeypatch.setattr(turns, "_QUICK_SECONDS", NO_LIMIT)
    llm = LLM(target, max_compile_seconds=NO_LIMIT)
    engine = internals.engine(llm)
    prompt = EncodedPrompt(None, [5])
    seqs = [seq for index in range(12) for seq in engine.add(prompt, SamplingParams(structured_outputs=slow(index)))]
    running = [started.get(timeout=WAIT) for _ in range(4)]
    pending = list(engine.processor.compiler.pending)
    engine.abort(seqs)
    reply = tiny.reply_of(llm.generate("hi", SamplingParams(structured_outputs={"choice": ["yes", "no"]})))
    assert reply.text in ("yes", "no")
    assert all(has_dropped_its_job(process, pending) for process in running)
    assert started.empty()  # the other eight never began


def test_a_shared_compile_goes_on_while_anyone_waits(compiler, monkeypatch):
    may_start = threading.Event()
    jobs = []
    real_compile = worker.WorkerPool.compile

    def held(self, job, vocabulary, seconds, turn):
        may_start.wait(WAIT)
        jobs.append((job, turn.is_abandoned))
        return real_compile(self, job, vocabulary, seconds, turn)

    monkeypatch.setattr(worker.WorkerPool, "compile", held)
    leaving, staying = (compiler.submit(YES_OR_NO, NO_LIMIT) for _ in range(2))
    assert leaving.cancel()
    may_start.set()
    assert staying.result(WAIT) is compiler.submit(YES_OR_NO, NO_LIMIT).result(WAIT)
    assert jobs == [(YES_OR_NO, False)]


def test_a_dropped_compile_starts_again_for_the_next_request(compiler):
    compiler.submit(YES_OR_NO, NO_LIMIT).cancel()
    assert compiler.submit(YES_OR_NO, NO_LIMIT).result(WAIT).grammar_matcher().consume_bytes(b"yes")


def test_a_worker_that_is_still_starting_is_kept_for_the_next_job():
    vocabulary = Vocabulary.of_single_bytes()
    starting = worker.CompileWorker()
    starting.process.send_signal(signal.SIGSTOP)
    with pytest.raises(futures.CancelledError):
        starting.compile(Constraint(**slow(0)).job, vocabulary, NO_LIMIT, turn(is_abandoned=True))
    assert not starting._is_paused
    starting.process.send_signal(signal.SIGCONT)
    assert pickle.loads(starting.compile(YES_OR_NO, vocabulary, NO_LIMIT, turn(is_abandoned=False))).backend


def test_an_evicted_grammar_is_freed_without_the_collector(compiler, monkeypatch):
    monkeypatch.setattr(compiler_module, "CACHE_ENTRIES", 1)
    freed = threading.Event()
    gc.disable()
    try:
        weakref.finalize(compiler.submit(YES_OR_NO, NO_LIMIT).result(WAIT), freed.set)
        compiler.submit(Constraint(regex="a").job, NO_LIMIT).result(WAIT)
        assert freed.wait(10)
    finally:
        gc.enable()


def test_abandoned_tools_drop_their_schemas(compiler, tokenizer, started):
    tools = [tool(name, {**tiny.endless()["json"], "title": name}) for name in ("first", "second")]
    future = compiler.submit_tools(build_tool_set(ToolOptions(detect_tool_format(tokenizer), tools)), None, NO_LIMIT)
    process = started.get(timeout=WAIT)
    pending = list(compiler.pending)
    future.cancel()
    assert has_dropped_its_job(process, pending)
    assert started.empty()


@pytest.mark.parametrize("is_preparing", [False, True])
def test_cancelling_a_task_drops_its_compile(target, started, monkeypatch, is_preparing):
    may_return = threading.Event()
    compilers = queue.Queue()
    real_process = InputProcessor.process

    def held(processor, *args):
        request = real_process(processor, *args)
        compilers.put(processor.compiler)
        if is_preparing:
            may_return.wait(WAIT)
        return request

    monkeypatch.setattr(InputProcessor, "process", held)

    async def run():
        async with AsyncLLM(target, max_compile_seconds=NO_LIMIT) as llm:
            task = asyncio.ensure_future(anext(llm.generate("hi", SamplingParams(structured_outputs=slow(0)))))
            process = await asyncio.to_thread(started.get, timeout=WAIT)
            [compiling] = compilers.get(timeout=WAIT).pending
            task.cancel()
            await asyncio.wait([task])
            may_return.set()
            return await asyncio.to_thread(has_dropped_its_job, process, [compiling])

    assert asyncio.run(run())


@pytest.mark.parametrize("signal_name", ["kill", "terminate"])
def test_a_killed_worker_is_replaced(compiler, monkeypatch, signal_name):
    killed = []
    real_compile = worker.CompileWorker.compile

    def killed_once(self, *args):
        if not killed:
            killed.append(self.process)
            getattr(self.process, signal_name)()
        return real_compile(self, *args)

    monkeypatch.setattr(worker.CompileWorker, "compile", killed_once)
    assert compiler.submit(YES_OR_NO, NO_LIMIT).result(WAIT).grammar_matcher().consume_bytes(b"no")
    assert killed[0].returncode < 0


def test_a_worker_that_is_killed_twice_is_a_503(compiler, started):
    future = compiler.submit(Constraint(**slow(0)).job, NO_LIMIT)
    for _ in range(2):
        started.get(timeout=WAIT).kill()
    assert futures.wait([future], WAIT).done
    assert isinstance(future.exception(), WorkerLostError)
    scope = {"path": "/v1/completions"}
    error = to_api_error(future.exception(), scope)
    assert (error.status, error.headers["Retry-After"]) == (503, "1")
    assert "simplify" not in json.loads(error.response(scope).body)["error"]["message"]
