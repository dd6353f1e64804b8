"""The engine's handles on the processes that compile grammars.

They are processes because a thread cannot be killed at a time limit, and because a library that crashes in a thread
takes the engine with it. Starting one takes a second of CPU time, so it is kept wherever its job can be interrupted.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from multiprocessing import connection
from typing import IO, ClassVar

from surefoot.errors import GrammarError, WorkerLostError, one_line
from surefoot.structured.compile.turns import Lanes, Turn
from surefoot.structured.compile.worker_main import INTERRUPT_SIGNAL, Status
from surefoot.structured.constraint import CompileJob
from surefoot.structured.tokens.vocabulary import Vocabulary

_POLL_SECONDS = 0.05  # how often a running compile is looked at; most end sooner
_INTERRUPT_SECONDS = 0.2  # after which a worker that has not dropped its job is killed, as in a library's native code
# A process brings these on itself. Any other signal came from outside, as from an operator or the OOM killer.
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
# PR_SET_PDEATHSIG, so that a paused worker goes on and finds the engine gone. The signal also comes when only the
# thread that started the worker ends, so it must be a harmless one.
_WAKE_IF_ORPHANED = f"import ctypes; ctypes.CDLL(None).prctl(1, {signal.SIGCONT:d}); "
_BOOTSTRAP = (_WAKE_IF_ORPHANED if sys.platform == "linux" else "") + (
    "import sys; sys.path[:] = sys.argv[1:]; from surefoot.structured.compile.worker_main import serve; serve()"
)
_WORKERS: weakref.WeakSet["CompileWorker"] = weakref.WeakSet()


class _GaveWayError(Exception):
    """A slow compile was interrupted, to free its worker for those that wait."""


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _kill(process: subprocess.Popen[bytes], parent_pid: int) -> None:
    """Ends a worker, unless this is a fork of the process that started it."""
    if parent_pid == os.getpid():
        process.kill()
        with contextlib.suppress(OSError), process:  # closes the pipes, and waits
            pass


def kill_workers() -> None:
    """Kills every worker. It is for `os._exit`, which skips the finalizers that would do so."""
    for worker in list(_WORKERS):
        if worker.is_usable:
            worker.process.kill()


def _too_slow(seconds: float) -> GrammarError:
    return GrammarError(
        f"the constraint did not compile within {seconds:g} s; simplify it, or raise max_compile_seconds"
    )


class CompileWorker:
    """The engine's handle on one worker process, which is killed when the handle is collected."""

    def __init__(self) -> None:
        try:
            self._messages, worker_end = connection.Pipe(duplex=False)
            with worker_end:
                self.process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=worker_end.fileno(),
                    stderr=subprocess.DEVNULL,
                    process_group=0,  # so that the kernel hangs up on a paused worker if the engine is killed
                )
        except OSError as error:
            raise WorkerLostError(
                f"the grammar compiler could not start ({one_line(error)}); free some resources, and try again"
            ) from None
        self.has_started = False  # whether the worker has said that it is ready
        self._parent_pid = os.getpid()
        self._is_paused = False
        self._vocabulary_digest = b""  # of the vocabulary that the worker has
        weakref.finalize(self, _kill, self.process, self._parent_pid)
        _WORKERS.add(self)

    @property
    def is_usable(self) -> bool:
        return self._parent_pid == os.getpid() and self.process.poll() is None

    def compile(self, job: CompileJob, vocabulary: Vocabulary, seconds: float, turn: Turn) -> bytes:
        """Waits for the worker to compile the job, and returns a pickled `CompileResult`.

        Raises `GrammarError` if the job is at fault, `WorkerLostError` if the worker was killed from outside, and
        `CancelledError` once the job is abandoned. Time for which the worker is paused does not count in `seconds`.
        """
        assert self.process.stdin is not None
        try:
            self._set_paused(False)
            if not self.has_started:
                self._wait_until_started(turn)
            token_bytes = None if vocabulary.digest == self._vocabulary_digest else vocabulary.grammar_bytes
            self._vocabulary_digest = vocabulary.digest
            _send(self.process.stdin, (job, token_bytes, seconds))
            response = self._wait_for_response(seconds, turn)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._explain_exit(seconds) from None
        if isinstance(response, str):
            raise GrammarError(response)
        return response

    def _wait_until_started(self, turn: Turn) -> None:
        while not self._messages.poll(_POLL_SECONDS):
            if turn.is_abandoned:
                self._set_paused(False)  # an idle worker must be able to see that the engine has ended
                raise CancelledError
            self._set_paused(not turn.may_load)
        self._set_paused(False)
        self.has_started = self._messages.recv() is Status.READY

    def _wait_for_response(self, seconds: float, turn: Turn) -> bytes | str:
        """Waits for the end of the job, and meanwhile pauses or interrupts it as its turn says."""
        status = Status.LOADING
        seconds_left = seconds
        while True:
            is_compiling = status is Status.COMPILING and not self._is_paused
            started = time.monotonic()
            has_message = self._messages.poll(min(_POLL_SECONDS, seconds_left) if is_compiling else _POLL_SECONDS)
            if is_compiling:
                elapsed = time.monotonic() - started
                seconds_left = max(0, seconds_left - elapsed)
                turn.add_time(elapsed)
            if has_message:
                self._set_paused(False)
                message: Status | bytes | str = self._messages.recv()
                if not isinstance(message, Status):
                    return message
                status = message
            elif turn.is_abandoned:
                self._interrupt()
                raise CancelledError
            elif status is Status.LOADING:
                self._set_paused(not turn.may_load)
            elif not seconds_left:
                _kill(self.process, self._parent_pid)
                raise _too_slow(seconds)
            elif turn.must_give_way():
                self._interrupt()
                raise _GaveWayError
            else:
                self._set_paused(not turn.may_run)

    def _interrupt(self) -> None:
        """Has the worker drop its job, and kills it if it does not."""
        self.process.send_signal(INTERRUPT_SIGNAL)
        self._set_paused(False)
        while self._messages.poll(_INTERRUPT_SECONDS):
            if not isinstance(self._messages.recv(), Status):
                return
        _kill(self.process, self._parent_pid)

    def _set_paused(self, is_paused: bool) -> None:
        """Stops or continues the process. A lower priority would not do, as that cannot be raised again."""
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self.process.send_signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    def _explain_exit(self, seconds: float) -> Exception:
        self._set_paused(False)
        status = self.process.wait()
        if status == -signal.SIGPROF:
            return _too_slow(seconds)
        if status < 0 and -status not in _CRASH_SIGNALS:
            return WorkerLostError(
                f"the grammar compiler was killed by signal {-status}; check the free memory, and try again"
            )
        return GrammarError(f"the grammar compiler crashed (status {status}); simplify the constraint")


class WorkerPool:
    """Lends idle workers, and starts a new one when there is none. The places in its lanes bound their number."""

    _shared: ClassVar[weakref.WeakValueDictionary[None, "WorkerPool"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.lanes = Lanes()
        self._idle: list[CompileWorker] = []
        self._lock = threading.Lock()

    @classmethod
    def shared(cls) -> "WorkerPool":
        """The pool for every compiler in this process. It is held weakly, so its workers end with the last compiler."""
        return cls._shared.setdefault(None, cls())

    def compile(self, job: CompileJob, vocabulary: Vocabulary, seconds: float, turn: Turn) -> bytes:
        """Runs `CompileWorker.compile` on a worker. A job that has had to give way starts again in the slow lane."""
        with contextlib.suppress(_GaveWayError):
            return self._compile_or_retry(job, vocabulary, seconds, turn)
        turn.wait_in_slow_lane()
        return self._compile_or_retry(job, vocabulary, seconds, turn)

    def _compile_or_retry(self, job: CompileJob, vocabulary: Vocabulary, seconds: float, turn: Turn) -> bytes:
        """Compiles on one worker, and once more on another if that one is lost."""
        with contextlib.suppress(WorkerLostError), self._acquire() as worker:
            return worker.compile(job, vocabulary, seconds, turn)
        with self._acquire() as worker:
            return worker.compile(job, vocabulary, seconds, turn)

    @contextlib.contextmanager
    def _acquire(self) -> Iterator[CompileWorker]:
        with self._lock:
            usable = [worker for worker in self._idle if worker.is_usable]
            self._idle = sorted(usable, key=lambda worker: worker.has_started)
            worker = self._idle.pop() if self._idle else CompileWorker()
        try:
            yield worker
        finally:
            with self._lock:
                self._idle.append(worker)
