"""Compiles constraints in the background, and caches the results."""

import functools
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from surefoot.errors import GrammarError, WorkerLostError, one_line
from surefoot.structured.backends.interface import Backend
from surefoot.structured.backends.select import make_backend
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.compile.pipeline import CompileResult
from surefoot.structured.compile.shared_work import SharedWork
from surefoot.structured.compile.special_tokens import extra_bytes, vocabulary_for
from surefoot.structured.compile.turns import Turn
from surefoot.structured.compile.worker import WorkerPool
from surefoot.structured.constraint import BackendName, CompileJob
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.boundary_tokens import BoundaryTokens
from surefoot.structured.tools.compiled import CompiledTools
from surefoot.structured.tools.tool_set import ToolSet

CACHE_ENTRIES = 256
CACHE_BYTES = 128 << 20
_MAX_WAITING_COMPILES = 512  # each has a thread, which waits for its turn and then for its worker
# A tool set's thread only waits for its schemas. With this many, a set that is cached never queues behind others.
_MAX_CONCURRENT_TOOL_SETS = 1024
_CACHED_BOUNDARY_TOKENS = 4

Result = TypeVar("Result")


class GrammarCompiler:
    """Compiles constraints for one vocabulary, with an LRU cache. Any thread may submit.

    Each caller gets a future of its own. Once all the futures of a compile have been cancelled, it is dropped.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.on_compiled: list[Callable[[float], None]] = []
        """Called with the seconds that each compile took, whether it succeeded or not."""
        self.pending: set[Future[Any]] = set()
        """The compiles that are queued or running."""
        self.must_spare_cores: Callable[[], bool] = lambda: False
        """While this says so, compiles are paused for most of the time. It is called from their threads."""
        self._vocabulary = vocabulary
        self._workers = WorkerPool.shared()
        self._threads = ThreadPoolExecutor(_MAX_WAITING_COMPILES, "surefoot-grammar")
        self._tool_threads = ThreadPoolExecutor(_MAX_CONCURRENT_TOOL_SETS, "surefoot-tools")
        self._boundary_tokens = functools.lru_cache(_CACHED_BOUNDARY_TOKENS)(BoundaryTokens)
        self._cache: OrderedDict[CompileJob, SharedWork[CompiledGrammar]] = OrderedDict()
        self._entry_bytes: dict[CompileJob, int] = {}
        self._cache_lock = threading.Lock()
        self._backends: dict[tuple[BackendName, bytes], Backend] = {}  # by name and vocabulary digest
        self._backend_lock = threading.Lock()

    def submit(self, job: CompileJob, seconds: float) -> Future[CompiledGrammar]:
        """Starts a compile with a time limit. The future may raise `GrammarError`.

        Equal jobs share one compile, but a job that has failed or been dropped is tried again.
        """
        with self._cache_lock:
            work = self._cache.get(job)
            if work is not None and not work.has_failed:
                future = work.join()
                if not future.cancelled():
                    self._cache.move_to_end(job)
                    return future
            self._forget_failures()
            work = self._start(self._threads, functools.partial(self._compile, job, seconds))
            self._cache[job] = work
            self._cache.move_to_end(job)
            return work.join()

    def submit_tools(self, tools: ToolSet, answer: CompileJob | None, seconds: float) -> Future[CompiledTools]:
        """Starts compiling a request's tools. `answer` constrains a reply that calls no tool.

        The schemas are submitted one after another, so a request with many tools does not hold up the others.
        """

        def compile_all(abandoned: Future[None]) -> CompiledTools:
            def compile_one(job: CompileJob) -> CompiledGrammar:
                future = self.submit(job, seconds)
                abandoned.add_done_callback(lambda _: future.cancel())
                return future.result()

            vocabulary = self._vocabulary.with_special_tokens_in(tools.fixed_text(answer, self._vocabulary.token_bytes))
            boundary_tokens = self._boundary_tokens(vocabulary, (tools.call_format.trigger or "").encode())
            return CompiledTools(tools, answer, boundary_tokens, compile_one)

        return self._start(self._tool_threads, compile_all).join()

    def _start(self, threads: ThreadPoolExecutor, function: Callable[[Future[None]], Result]) -> SharedWork[Result]:
        """Queues the work, and keeps it in `pending` until it is done."""
        work = SharedWork(threads, function)
        self.pending.add(work.outcome)
        work.outcome.add_done_callback(self.pending.discard)
        return work

    def _forget_failures(self) -> None:
        """Keeps failed and dropped compiles from pushing grammars out of the cache. The caller holds its lock."""
        for job in [job for job, work in self._cache.items() if work.has_failed]:
            del self._cache[job]
            self._entry_bytes.pop(job, None)

    def _compile(self, job: CompileJob, seconds: float, abandoned: Future[None]) -> CompiledGrammar:
        with Turn(self._workers.lanes, abandoned, self.must_spare_cores) as turn:
            return self._compile_in_turn(job, seconds, turn)

    def _compile_in_turn(self, job: CompileJob, seconds: float, turn: Turn) -> CompiledGrammar:
        vocabulary = vocabulary_for(job, self._vocabulary)
        pickled = b""
        started = time.perf_counter()
        try:
            pickled = self._workers.compile(job, vocabulary, seconds, turn)
            if turn.is_slow:  # its load may be as slow, and cannot give way
                turn.wait_in_slow_lane()
            return self._load(pickled, vocabulary, turn)
        except (GrammarError, WorkerLostError, CancelledError):
            raise
        except Exception as error:
            raise GrammarError(f"the constraint could not be loaded ({one_line(error)}); simplify it") from error
        finally:
            self._record_size_and_evict(job, len(job.text) + len(pickled) + extra_bytes(vocabulary, self._vocabulary))
            for callback in self.on_compiled:
                callback(time.perf_counter() - started)

    def _load(self, pickled: bytes, vocabulary: Vocabulary, turn: Turn) -> CompiledGrammar:
        """Loads a worker's result. That may repeat the compile, so it is part of the turn, but it cannot be paused."""
        result: CompileResult = pickle.loads(pickled)
        backend = self._get_backend(result.backend, vocabulary)
        started = time.perf_counter()
        try:
            return CompiledGrammar(result, vocabulary, backend)
        finally:
            turn.add_time(time.perf_counter() - started)

    def _record_size_and_evict(self, job: CompileJob, num_bytes: int) -> None:
        """Records the size of a finished entry, and evicts the least recently used entries until the cache fits."""
        with self._cache_lock:
            if job in self._cache:
                self._entry_bytes[job] = num_bytes
            while len(self._cache) > CACHE_ENTRIES or sum(self._entry_bytes.values()) > CACHE_BYTES:
                evicted, _ = self._cache.popitem(last=False)
                self._entry_bytes.pop(evicted, None)

    def _get_backend(self, name: BackendName, vocabulary: Vocabulary) -> Backend:
        """The backend in this process. Backends are kept for the model's vocabulary and for one variant of it."""
        with self._backend_lock:
            key = (name, vocabulary.digest)
            if key not in self._backends:
                kept_digests = (self._vocabulary.digest, vocabulary.digest)
                self._backends = {
                    (kept_name, digest): backend
                    for (kept_name, digest), backend in self._backends.items()
                    if digest in kept_digests
                }
                self._backends[key] = make_backend(name, vocabulary.grammar_bytes)
            return self._backends[key]
