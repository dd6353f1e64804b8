"""Processes that compile grammars. A thread cannot be stopped, and a library that crashes in one takes the engine."""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any, ClassVar

from surefoot.errors import GrammarError, one_line
from surefoot.structured.backends.interface import Backend
from surefoot.structured.backends.select import make_backend
from surefoot.structured.compile.pipeline import compile_constraint
from surefoot.structured.constraint import BackendName, CompileJob
from surefoot.structured.tokens.vocabulary import Vocabulary

MEMORY_LIMIT = 4 << 30
_START = "import sys; sys.path[:] = sys.argv[1:]; from surefoot.structured.compile.worker import serve; serve()"


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        process.kill()
        with contextlib.suppress(OSError), process:  # closes the pipes, and waits
            pass


class Worker:
    def __init__(self) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        self._owner = os.getpid()
        self._digest = b""
        weakref.finalize(self, _stop, self.process, self._owner)

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self.process.poll() is None

    def compile(self, job: CompileJob, vocabulary: Vocabulary, seconds: float) -> bytes:
        """A pickled `Blueprint`."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        is_new = vocabulary.digest != self._digest
        self._digest = vocabulary.digest
        try:
            _send(self.process.stdin, (job, vocabulary.spellings if is_new else None, seconds))
            answer: bytes | str = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            if status == -signal.SIGALRM:
                raise GrammarError(
                    f"the constraint did not compile within {seconds:g} s; simplify it, or raise max_compile_seconds"
                ) from None
            raise GrammarError(f"the grammar compiler crashed (status {status}); simplify the constraint") from None
        if isinstance(answer, str):
            raise GrammarError(answer)
        return answer


class Workers:
    """Started as they are needed, and shared by every compiler in the process. They end with the last of those."""

    _shared: ClassVar[weakref.WeakValueDictionary[None, "Workers"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._lock = threading.Lock()

    @classmethod
    def shared(cls) -> "Workers":
        return cls._shared.setdefault(None, cls())

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Worker]:
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.is_usable]
            worker = self._idle.pop() if self._idle else Worker()
        try:
            yield worker
        finally:
            with self._lock:
                self._idle.append(worker)


class _Service:
    """The worker's side. It ends itself when its time is up, so even one whose engine has died cannot run on."""

    def __init__(self) -> None:
        self._spellings: Sequence[bytes] = ()
        self._backends: dict[BackendName, Backend] = {}

    def answer(self, job: CompileJob, spellings: Sequence[bytes] | None, seconds: float) -> bytes | str:
        if spellings is not None:
            self._spellings, self._backends = spellings, {}
        _kill_after(seconds)
        try:
            return pickle.dumps(compile_constraint(job, self._backend))
        except GrammarError as error:
            return str(error)
        except MemoryError:
            return f"the constraint needs over {MEMORY_LIMIT >> 30} GB to compile; simplify it"
        except Exception as error:
            return f"the constraint does not compile ({type(error).__name__}: {one_line(error)}); simplify it"
        finally:
            _kill_after(0)

    def _backend(self, name: BackendName) -> Backend:
        if name not in self._backends:  # importing a library and showing it the vocabulary is not the job's doing
            left = _kill_after(0)
            self._backends[name] = make_backend(name, self._spellings)
            _kill_after(left)
        return self._backends[name]


def _kill_after(seconds: float) -> float:
    """0 is never. Returns the time that was left. The signal's default action needs no help from Python."""
    return signal.setitimer(signal.ITIMER_REAL, seconds)[0]


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with them
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    sys.setrecursionlimit(5000)
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    service = _Service()
    gc.freeze()
    gc.set_threshold(50_000)  # most compiles then end before a collection
    with contextlib.suppress(EOFError):
        while True:
            request: Any = pickle.load(sys.stdin.buffer)
            _send(answers, service.answer(*request))
