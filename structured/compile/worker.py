"""The processes that compile grammars.

They are processes because a thread cannot be killed at a time limit, and because a library that crashes in a thread
takes the engine with it. Requests and responses are pickled over the worker's stdin and stdout.
"""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from multiprocessing import connection
from typing import IO, Any, ClassVar

from surefoot.errors import GrammarError, WorkerLostError, one_line
from surefoot.structured.backends.interface import Backend
from surefoot.structured.backends.select import make_backend
from surefoot.structured.compile.pipeline import compile_constraint
from surefoot.structured.constraint import BackendName, CompileJob
from surefoot.structured.tokens.vocabulary import Vocabulary

MEMORY_LIMIT = 4 << 30  # bytes, for each worker
_RECURSION_LIMIT = 5000
_GC_THRESHOLD = 50_000  # allocations; most compiles then end before a collection
# How often a running compile is checked for waiters. Most end sooner, which spares starting another worker.
_ABANDON_POLL_SECONDS = 0.2
# A process brings these on itself. Any other signal came from outside, as from an operator or the OOM killer.
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from surefoot.structured.compile.worker import serve; serve()"


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _wait_for_message(stream: IO[bytes], is_abandoned: Callable[[], bool]) -> bool:
    """Waits until the stream has a message or has closed. Returns False if the job is abandoned first."""
    while not connection.wait([stream.fileno()], _ABANDON_POLL_SECONDS):
        if is_abandoned():
            return False
    return True


def _kill(process: subprocess.Popen[bytes], parent_pid: int) -> None:
    """Ends a worker, unless this is a fork of the process that started it."""
    if parent_pid == os.getpid():
        process.kill()
        with contextlib.suppress(OSError), process:  # closes the pipes, and waits
            pass


class CompileWorker:
    """The engine's handle on one worker process, which is killed when the handle is collected."""

    def __init__(self) -> None:
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            raise WorkerLostError(
                f"the grammar compiler could not start ({one_line(error)}); free some resources, and try again"
            ) from None
        self._parent_pid = os.getpid()
        self._has_started = False  # whether the worker has said that it is ready
        self._vocabulary_digest = b""  # of the vocabulary that the worker has
        weakref.finalize(self, _kill, self.process, self._parent_pid)

    @property
    def is_usable(self) -> bool:
        return self._parent_pid == os.getpid() and self.process.poll() is None

    def compile(
        self, job: CompileJob, vocabulary: Vocabulary, seconds: float, is_abandoned: Callable[[], bool]
    ) -> bytes:
        """Waits for the worker to compile the job, and returns a pickled `CompileResult`.

        Raises `GrammarError` if the job is at fault, and `WorkerLostError` if the worker was killed from outside.
        Once the job is abandoned it raises `CancelledError`, and kills the worker if that has begun the job.
        """
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            if not self._has_started:
                if not _wait_for_message(self.process.stdout, is_abandoned):
                    raise CancelledError
                self._has_started = pickle.load(self.process.stdout)
            token_bytes = None if vocabulary.digest == self._vocabulary_digest else vocabulary.grammar_bytes
            self._vocabulary_digest = vocabulary.digest
            _send(self.process.stdin, (job, token_bytes, seconds))
            if not _wait_for_message(self.process.stdout, is_abandoned):
                _kill(self.process, self._parent_pid)
                raise CancelledError
            response: bytes | str = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            if status == -signal.SIGALRM:
                raise GrammarError(
                    f"the constraint did not compile within {seconds:g} s; simplify it, or raise max_compile_seconds"
                ) from None
            if status < 0 and -status not in _CRASH_SIGNALS:
                raise WorkerLostError(
                    f"the grammar compiler was killed by signal {-status}; check the free memory, and try again"
                ) from None
            raise GrammarError(f"the grammar compiler crashed (status {status}); simplify the constraint") from None
        if isinstance(response, str):
            raise GrammarError(response)
        return response


class WorkerPool:
    """Lends idle workers, and starts a new one when there is none."""

    _shared: ClassVar[weakref.WeakValueDictionary[None, "WorkerPool"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._idle: list[CompileWorker] = []
        self._lock = threading.Lock()

    @classmethod
    def shared(cls) -> "WorkerPool":
        """The pool for every compiler in this process. It is held weakly, so its workers end with the last compiler."""
        return cls._shared.setdefault(None, cls())

    def compile(
        self, job: CompileJob, vocabulary: Vocabulary, seconds: float, is_abandoned: Callable[[], bool]
    ) -> bytes:
        """Runs `CompileWorker.compile` on a worker, and once more on another if that one is lost."""
        with contextlib.suppress(WorkerLostError), self.acquire() as worker:
            return worker.compile(job, vocabulary, seconds, is_abandoned)
        with self.acquire() as worker:
            return worker.compile(job, vocabulary, seconds, is_abandoned)

    @contextlib.contextmanager
    def acquire(self) -> Iterator[CompileWorker]:
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.is_usable]
            worker = self._idle.pop() if self._idle else CompileWorker()
        try:
            yield worker
        finally:
            with self._lock:
                self._idle.append(worker)


class _CompileService:
    """The worker's side. It kills itself at the time limit, so it cannot run on even if the engine has died."""

    def __init__(self) -> None:
        self._token_bytes: Sequence[bytes] = ()
        self._backends: dict[BackendName, Backend] = {}

    def handle(self, job: CompileJob, token_bytes: Sequence[bytes] | None, seconds: float) -> bytes | str:
        """Returns a pickled `CompileResult`, or an error message. `token_bytes` is None if it has not changed."""
        if token_bytes is not None:
            self._token_bytes = token_bytes
            self._backends = {}
        _set_kill_timer(seconds)
        try:
            return pickle.dumps(compile_constraint(job, self._get_backend))
        except GrammarError as error:
            return str(error)
        except MemoryError:
            return f"the constraint needs over {MEMORY_LIMIT >> 30} GB to compile; simplify it"
        except Exception as error:
            return f"the constraint does not compile ({type(error).__name__}: {one_line(error)}); simplify it"
        finally:
            _set_kill_timer(0)

    def _get_backend(self, name: BackendName) -> Backend:
        if name not in self._backends:
            # Importing a library and giving it the vocabulary does not count against the job's time.
            seconds_left = _set_kill_timer(0)
            self._backends[name] = make_backend(name, self._token_bytes)
            _set_kill_timer(seconds_left)
        return self._backends[name]


def _set_kill_timer(seconds: float) -> float:
    """Has this process killed after `seconds`, or never for 0. Returns the time that the previous timer had left.

    SIGALRM's default action does the killing, so it works while a library holds the GIL.
    """
    return signal.setitimer(signal.ITIMER_REAL, seconds)[0]


def _set_up_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    sys.setrecursionlimit(_RECURSION_LIMIT)
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)


def serve() -> None:
    """The worker's main loop: says that it is ready, and handles requests until stdin closes."""
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with the responses
    _set_up_process()
    service = _CompileService()
    _send(responses, True)
    with contextlib.suppress(EOFError):
        while True:
            request: Any = pickle.load(sys.stdin.buffer)
            _send(responses, service.handle(*request))
