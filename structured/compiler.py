"""Compiles constraints in the background, and keeps the recent ones."""

import pickle
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from surefoot.errors import GrammarError, one_line
from surefoot.structured.backends.interface import Backend
from surefoot.structured.backends.select import make_backend
from surefoot.structured.blueprint import Blueprint
from surefoot.structured.constraint import BackendName, Job
from surefoot.structured.guard.guard import Guard
from surefoot.structured.json_schema.judge import Judge
from surefoot.structured.matcher import Matcher, Terms
from surefoot.structured.vocabulary import Vocabulary
from surefoot.structured.worker import Workers

CACHE_ENTRIES = 256
CACHE_BYTES = 128 << 20
_AT_ONCE = 4


class Compiled:
    """A constraint bound to a vocabulary. Any number of replies share it."""

    def __init__(self, blueprint: Blueprint, vocabulary: Vocabulary, backend: Backend) -> None:
        self.backend, self.notes, self.vocabulary = blueprint.backend, blueprint.notes, vocabulary
        self.judge = None if blueprint.document is None else Judge(*blueprint.document)
        self._guard = None if blueprint.shapes is None else Guard(blueprint.shapes, vocabulary)
        self._outline = blueprint.outline
        self._recognizer = backend.load(blueprint.compiled)

    def matcher(self, terms: Terms) -> Matcher:
        return Matcher(self.vocabulary, self._recognizer(), self._guard, terms, self._outline)


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._workers = Workers.shared()
        self._threads = ThreadPoolExecutor(_AT_ONCE, "surefoot-grammar")
        self._cache: OrderedDict[Job, Future[Compiled]] = OrderedDict()
        self._sizes: dict[Job, int] = {}
        self._backends: dict[tuple[BackendName, bytes], Backend] = {}
        self._cache_lock, self._backend_lock = threading.Lock(), threading.Lock()

    def submit(self, job: Job, seconds: float) -> Future[Compiled]:
        """The future raises `GrammarError`. Equal jobs share one."""
        with self._cache_lock:
            future = self._cache.get(job)
            if future is None or (future.done() and future.exception()):
                future = self._cache[job] = self._threads.submit(self._compile, job, seconds)
            self._cache.move_to_end(job)
            return future

    def _account(self, job: Job, size: int) -> None:
        """Records the size of a finished entry, and drops the least recently used ones that no longer fit."""
        with self._cache_lock:
            if job in self._cache:
                self._sizes[job] = size
            while len(self._cache) > CACHE_ENTRIES or sum(self._sizes.values()) > CACHE_BYTES:
                self._sizes.pop(self._cache.popitem(last=False)[0], None)

    def _compile(self, job: Job, seconds: float) -> Compiled:
        vocabulary = self._vocabulary.revealing(job.text) if job.kind == "structural_tag" else self._vocabulary
        message = b""
        try:
            with self._workers.borrowed() as worker:
                message = worker.compile(job, vocabulary, seconds)
            blueprint: Blueprint = pickle.loads(message)
            return Compiled(blueprint, vocabulary, self._backend(blueprint.backend, vocabulary))
        except GrammarError:
            raise
        except Exception as error:
            raise GrammarError(f"the constraint could not be loaded ({one_line(error)}); simplify it") from error
        finally:
            self._account(job, len(job.text) + len(message))

    def _backend(self, name: BackendName, vocabulary: Vocabulary) -> Backend:
        with self._backend_lock:
            key = name, vocabulary.digest
            if key not in self._backends:
                kept = (self._vocabulary.digest, vocabulary.digest)
                self._backends = {other: backend for other, backend in self._backends.items() if other[1] in kept}
                self._backends[key] = make_backend(name, vocabulary.spellings)
            return self._backends[key]
