"""Compiles constraints in the background, and keeps the recent ones."""

import functools
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from surefoot.errors import GrammarError, one_line
from surefoot.structured.backends.interface import Backend
from surefoot.structured.backends.select import make_backend
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.compile.pipeline import CompileResult
from surefoot.structured.compile.worker import Workers
from surefoot.structured.constraint import BackendName, CompileJob
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.tokens import CallTokens
from surefoot.structured.tools.toolbox import CompiledTools, Toolbox

CACHE_ENTRIES = 256
CACHE_BYTES = 128 << 20
_AT_ONCE = 4
_MOST_TOOLBOXES = 1024  # at once; each has a thread that only waits, so one that is cached need not wait for the others

Result = TypeVar("Result")


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.on_compiled: list[Callable[[float], None]] = []
        """Called with the seconds that each compile took, whatever came of it."""
        self.pending: set[Future[Any]] = set()
        self._vocabulary = vocabulary
        self._workers = Workers.shared()
        self._threads = ThreadPoolExecutor(_AT_ONCE, "surefoot-grammar")
        self._tool_threads = ThreadPoolExecutor(_MOST_TOOLBOXES, "surefoot-tools")
        self._call_tokens = functools.lru_cache(4)(CallTokens)
        self._cache: OrderedDict[CompileJob, Future[CompiledGrammar]] = OrderedDict()
        self._sizes: dict[CompileJob, int] = {}
        self._backends: dict[tuple[BackendName, bytes], Backend] = {}
        self._cache_lock, self._backend_lock = threading.Lock(), threading.Lock()

    def submit(self, job: CompileJob, seconds: float) -> Future[CompiledGrammar]:
        """The future raises `GrammarError`. Equal jobs share one."""
        with self._cache_lock:
            future = self._cache.get(job)
            if future is None or (future.done() and future.exception()):
                future = self._cache[job] = self._counted(self._threads.submit(self._compile, job, seconds))
            self._cache.move_to_end(job)
            return future

    def submit_tools(self, toolbox: Toolbox, answer: CompileJob | None, seconds: float) -> Future[CompiledTools]:
        """`answer` constrains a reply that calls nothing. The schemas take turns, so that many keep nobody waiting."""

        def compile_all() -> CompiledTools:
            vocabulary = self._vocabulary.revealing(toolbox.fixed_text(answer))
            tokens = self._call_tokens(vocabulary, (toolbox.form.trigger or "").encode())
            return CompiledTools(toolbox, answer, tokens, lambda job: self.submit(job, seconds).result())

        return self._counted(self._tool_threads.submit(compile_all))

    def _counted(self, future: Future[Result]) -> Future[Result]:
        self.pending.add(future)
        future.add_done_callback(self.pending.discard)
        return future

    def _account(self, job: CompileJob, size: int) -> None:
        """Records the size of a finished entry, and drops the least recently used ones that no longer fit."""
        with self._cache_lock:
            if job in self._cache:
                self._sizes[job] = size
            while len(self._cache) > CACHE_ENTRIES or sum(self._sizes.values()) > CACHE_BYTES:
                self._sizes.pop(self._cache.popitem(last=False)[0], None)

    def _compile(self, job: CompileJob, seconds: float) -> CompiledGrammar:
        vocabulary = self._vocabulary.revealing(job.text) if job.kind == "structural_tag" else self._vocabulary
        message, started = b"", time.perf_counter()
        try:
            with self._workers.borrowed() as worker:
                message = worker.compile(job, vocabulary, seconds)
            blueprint: CompileResult = pickle.loads(message)
            return CompiledGrammar(blueprint, vocabulary, self._backend(blueprint.backend, vocabulary))
        except GrammarError:
            raise
        except Exception as error:
            raise GrammarError(f"the constraint could not be loaded ({one_line(error)}); simplify it") from error
        finally:
            self._account(job, len(job.text) + len(message))
            for callback in self.on_compiled:
                callback(time.perf_counter() - started)

    def _backend(self, name: BackendName, vocabulary: Vocabulary) -> Backend:
        with self._backend_lock:
            key = name, vocabulary.digest
            if key not in self._backends:
                kept = (self._vocabulary.digest, vocabulary.digest)
                self._backends = {other: backend for other, backend in self._backends.items() if other[1] in kept}
                self._backends[key] = make_backend(name, vocabulary.spellings)
            return self._backends[key]
