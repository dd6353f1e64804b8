"""What runs inside a compile worker. Pickled requests come on stdin, and messages go back on stdout."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Sequence
from enum import Enum, auto
from multiprocessing.connection import Connection
from types import FrameType

from surefoot.errors import GrammarError, one_line
from surefoot.structured.backends.interface import Backend
from surefoot.structured.backends.select import make_backend
from surefoot.structured.compile.pipeline import compile_constraint
from surefoot.structured.constraint import BackendName, CompileJob

MEMORY_LIMIT = 4 << 30  # bytes, for each worker
INTERRUPT_SIGNAL = signal.SIGUSR1
_RECURSION_LIMIT = 5000
_GC_THRESHOLD = 50_000  # allocations; most compiles then end before a collection
_MAX_BUSY_THREADS = 4  # more than any library is given, so the engine's limit on time comes before the one on CPU time


class Status(Enum):
    """The messages that do not end a job. A pickled `CompileResult` does, and so does an error's text."""

    READY = auto()
    """The process has started."""
    COMPILING = auto()
    LOADING = auto()
    """It is importing a library and giving it the vocabulary, which does not count against the job's time."""


class _Interrupted(BaseException):
    """Ends a job from a signal handler. It is no `Exception`, so that the compilers let it through."""


class _CompileService:
    """Handles jobs. The engine enforces their time limit, but a worker also ends itself, in case that has died."""

    def __init__(self, messages: Connection) -> None:
        self._messages = messages
        self._token_bytes: Sequence[bytes] = ()
        self._backends: dict[BackendName, Backend] = {}
        self._is_interruptible = False
        signal.signal(INTERRUPT_SIGNAL, self._interrupt)

    def handle(self, job: CompileJob, token_bytes: Sequence[bytes] | None, seconds: float) -> bytes | str:
        """Returns a pickled `CompileResult`, or an error message. `token_bytes` is None if it has not changed."""
        if token_bytes is not None:
            self._token_bytes = token_bytes
            self._backends = {}
        try:
            self._go_on_compiling(_MAX_BUSY_THREADS * seconds)
            response = self._compile(job)
            self._is_interruptible = False
        except _Interrupted:
            response = "the compile was interrupted"
        _set_kill_timer(0)
        return response

    def _compile(self, job: CompileJob) -> bytes | str:
        try:
            return pickle.dumps(compile_constraint(job, self._get_backend))
        except GrammarError as error:
            return str(error)
        except MemoryError:
            return f"the constraint needs over {MEMORY_LIMIT >> 30} GB to compile; simplify it"
        except Exception as error:
            return f"the constraint does not compile ({type(error).__name__}: {one_line(error)}); simplify it"

    def _get_backend(self, name: BackendName) -> Backend:
        if name not in self._backends:
            self._is_interruptible = False
            cpu_seconds_left = _set_kill_timer(0)
            self._messages.send(Status.LOADING)
            try:
                self._backends[name] = make_backend(name, self._token_bytes)
            finally:
                self._go_on_compiling(cpu_seconds_left)
        return self._backends[name]

    def _go_on_compiling(self, cpu_seconds: float) -> None:
        _set_kill_timer(cpu_seconds)
        self._messages.send(Status.COMPILING)
        self._is_interruptible = True

    def _interrupt(self, _signal: int, frame: FrameType | None) -> None:
        """Drops the job, unless a module is being imported, as half of one could break later jobs."""
        callers = [] if frame is None else traceback.walk_stack(frame)
        is_importing = any(caller.f_code.co_name == "<module>" and caller.f_back for caller, _ in callers)
        if self._is_interruptible and not is_importing:
            self._is_interruptible = False
            raise _Interrupted


def _set_kill_timer(cpu_seconds: float) -> float:
    """Has this process killed after so much CPU time, or never for 0. Returns what the previous timer had left.

    SIGPROF's default action does the killing, so it works while a library holds the GIL.
    """
    return signal.setitimer(signal.ITIMER_PROF, cpu_seconds)[0]


def _set_up_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF, INTERRUPT_SIGNAL])
    sys.setrecursionlimit(_RECURSION_LIMIT)
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)


def serve() -> None:
    """The worker's main loop: says that it is ready, and handles requests until stdin closes."""
    messages = Connection(os.dup(1), readable=False)
    os.dup2(2, 1)  # whatever a library prints must not mix with the messages
    _set_up_process()
    service = _CompileService(messages)
    messages.send(Status.READY)
    with contextlib.suppress(EOFError):
        while True:
            messages.send(service.handle(*pickle.load(sys.stdin.buffer)))
