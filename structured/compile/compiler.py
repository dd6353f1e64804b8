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
from surefoot.structured.quotes.source import Source
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.argument_masks import ArgumentMasks
from surefoot.structured.tools.boundary_tokens import BoundaryTokens
from surefoot.structured.tools.compiled import CompiledTools
from surefoot.structured.tools.formats import CallFormat
from surefoot.structured.tools.tool_set import ToolSet

CACHE_ENTRIES = 256
CACHE_BYTES = 128 << 20
_MAX_WAITING_COMPILES = 512  # each has a thread, which waits for its turn and then for its worker
# A tool set's thread only waits for its schemas. With this many, a set that is cached never queues behind others.
_MAX_CONCURRENT_TOOL_SETS = 1024
_CACHED_CALL_FORMATS = 4

Result = TypeVar("Result")
Compiled = TypeVar("Compiled", CompiledGrammar, CompiledTools)
_Key = tuple[CompileJob, Vocabulary]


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
        self._source_threads = ThreadPoolExecutor(_MAX_WAITING_COMPILES, "surefoot-quotes")
        self._call_tables = functools.lru_cache(_CACHED_CALL_FORMATS)(functools.partial(_call_tables, vocabulary))
        self._call_tables_lock = threading.Lock()
        self._cache: OrderedDict[_Key, SharedWork[CompiledGrammar]] = OrderedDict()
        self._entry_bytes: dict[_Key, int] = {}
        self._cache_lock = threading.Lock()
        self._backends: dict[tuple[BackendName, bytes], Backend] = {}  # by name and vocabulary digest
        self._backend_lock = threading.Lock()

    def submit(self, job: CompileJob, seconds: float, vocabulary: Vocabulary | None = None) -> Future[CompiledGrammar]:
        """Starts a compile with a time limit. The future may raise `GrammarError`.

        Equal jobs share one compile, but a job that has failed or been dropped is tried again. `vocabulary` is an
        extension of the model's, for a translated job.
        """
        key = (job, vocabulary or self._vocabulary)
        with self._cache_lock:
            work = self._cache.get(key)
            if work is not None and not work.has_failed:
                future = work.join()
                if not future.cancelled():
                    self._cache.move_to_end(key)
                    return future
            self._forget_failures()
            work = self._start(self._threads, functools.partial(self._compile, key, seconds))
            self._cache[key] = work
            self._cache.move_to_end(key)
            return work.join()

    def submit_tools(self, tools: ToolSet, answer: CompileJob | None, seconds: float) -> Future[CompiledTools]:
        """Starts compiling a request's tools. `answer` constrains a reply that calls no tool.

        The schemas are submitted one after another, so a request with many tools does not hold up the others.
        """

        def compile_all(abandoned: Future[None]) -> CompiledTools:
            vocabulary = self._vocabulary.with_special_tokens_in(tools.fixed_text(answer, self._vocabulary.token_bytes))
            with self._call_tables_lock:  # so that requests which come together share the work
                boundary_tokens, argument_masks = self._call_tables(vocabulary, tools.call_format)

            def compile_one(job: CompileJob) -> CompiledGrammar:
                extended = argument_masks.json_vocabulary if argument_masks and job.is_translated else None
                future = self.submit(job, seconds, extended)
                abandoned.add_done_callback(lambda _: future.cancel())
                return future.result()

            return CompiledTools(tools, answer, boundary_tokens, argument_masks, compile_one)

        return self._start(self._tool_threads, compile_all).join()

    def submit_source(self, compiling: Future[Compiled], source: Source | None, seconds: float) -> Future[Compiled]:
        """Gives a grammar, once it is compiled, the source of one request's quotes. If it is ready, that is at once."""
        if compiling.done():
            bound: Future[Compiled] = Future()
            try:
                bound.set_result(compiling.result().with_source(source, seconds))
            except Exception as error:
                bound.set_exception(error)
            return bound

        def bind(_abandoned: Future[None]) -> Compiled:
            return compiling.result().with_source(source, seconds)

        bound = self._start(self._source_threads, bind).join()
        bound.add_done_callback(lambda _: compiling.cancel())
        return bound

    def _start(self, threads: ThreadPoolExecutor, function: Callable[[Future[None]], Result]) -> SharedWork[Result]:
        """Queues the work, and keeps it in `pending` until it is done."""
        work = SharedWork(threads, function)
        self.pending.add(work.outcome)
        work.outcome.add_done_callback(self.pending.discard)
        return work

    def _forget_failures(self) -> None:
        """Keeps failed and dropped compiles from pushing grammars out of the cache. The caller holds its lock."""
        for key in [key for key, work in self._cache.items() if work.has_failed]:
            del self._cache[key]
            self._entry_bytes.pop(key, None)

    def _compile(self, key: _Key, seconds: float, abandoned: Future[None]) -> CompiledGrammar:
        with Turn(self._workers.lanes, abandoned, self.must_spare_cores) as turn:
            return self._compile_in_turn(key, seconds, turn)

    def _compile_in_turn(self, key: _Key, seconds: float, turn: Turn) -> CompiledGrammar:
        job, shared_vocabulary = key
        vocabulary = vocabulary_for(job, shared_vocabulary)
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
            self._record_size_and_evict(key, len(job.text) + len(pickled) + extra_bytes(vocabulary, shared_vocabulary))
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

    def _record_size_and_evict(self, key: _Key, num_bytes: int) -> None:
        """Records the size of a finished entry, and evicts the least recently used entries until the cache fits."""
        with self._cache_lock:
            if key in self._cache:
                self._entry_bytes[key] = num_bytes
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


def _call_tables(
    model_vocabulary: Vocabulary, vocabulary: Vocabulary, call_format: CallFormat
) -> tuple[BoundaryTokens, ArgumentMasks | None]:
    """What all requests with one format share. In `vocabulary`, the format's special tokens are ordinary."""
    markup_tokens = model_vocabulary.special_ids - vocabulary.special_ids
    boundary_tokens = BoundaryTokens(vocabulary, call_format, markup_tokens)
    if call_format.arguments is None:
        return boundary_tokens, None
    return boundary_tokens, ArgumentMasks(call_format.arguments, boundary_tokens, model_vocabulary)
