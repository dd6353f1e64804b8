"""Runs long Python work a slice at a time, between steps."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from surefoot.structured.matching.threads import JobThread
from surefoot.structured.work_limit import OutOfTime, WorkLimit

_GRACE_SECONDS = 0.005  # to reach a checkpoint after the end of a slice

Result = TypeVar("Result")


class SlicedJob(Generic[Result]):
    """A function that runs only while `run_for` waits for it, and pauses at a checkpoint when that time is up.

    It has a thread for the sake of its stack alone. Left to run freely, it would take the GIL from the engine's thread
    after each of that thread's kernels. A library call that releases the GIL does go on after its slice.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        self.future: Future[Result] = Future()
        self._slices = _Slices()
        self._thread = threading.Thread(
            target=_run, args=(work, self._slices, self.future), name="surefoot-sliced-mask", daemon=True
        )

    def __del__(self) -> None:
        self.cancel()

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that it has used."""
        until_latest_stop = self._slices.cpu_seconds
        thread = self._slices.thread
        return until_latest_stop + (0 if thread is None else thread.cpu_seconds())

    @property
    def is_running(self) -> bool:
        """Whether it has gone on past its slice, as it does in a long call to a library."""
        return not self._slices.has_stopped.is_set()

    @property
    def must_run_outside_step(self) -> bool:
        """Whether it has done work that may not run within a step, however quick that turned out to be."""
        return self._slices.must_run_outside_step

    def run_for(self, seconds: float) -> None:
        """Lets it run for this long by the clock, unless it ends sooner."""
        slices = self._slices
        with slices.turn:
            if self.future.done():
                return
            slices.end_time = time.monotonic() + seconds
            slices.has_stopped.clear()
            slices.turn.notify()
        if self._thread.ident is None:
            self._thread.start()
        slices.has_stopped.wait(seconds + _GRACE_SECONDS)

    def cancel(self) -> None:
        """Ends it at its next checkpoint, with no result."""
        with self._slices.turn:
            self._slices.is_cancelled = True
            self._slices.turn.notify()


class _Slices(WorkLimit):
    """What a job's thread shares with its owner. The thread does not keep the job alive, so a dropped job ends."""

    def __init__(self) -> None:
        self.turn = threading.Condition()
        self.has_stopped = threading.Event()
        self.has_stopped.set()
        self.end_time = 0.0
        self.cpu_seconds = 0.0  # until its latest stop
        self.thread: JobThread | None = None  # since then, while it runs
        self.must_run_outside_step = False
        self.is_cancelled = False

    def check(self) -> None:
        if self.is_cancelled or time.monotonic() >= self.end_time:
            self._pause()

    def require_outside_step(self) -> None:
        self.must_run_outside_step = True

    def stop_clock(self) -> None:
        self.thread = None
        self.cpu_seconds = time.thread_time()

    def _pause(self) -> None:
        self.stop_clock()
        with self.turn:
            if not self.is_cancelled and time.monotonic() >= self.end_time:
                self.has_stopped.set()
                self.turn.wait()
        if self.is_cancelled:
            raise OutOfTime
        self.thread = JobThread()


def _run(work: Callable[[], Result], slices: _Slices, future: Future[Result]) -> None:
    try:
        try:
            slices.thread = JobThread()
            with slices:
                result = work()
        finally:
            slices.stop_clock()
        future.set_result(result)
    except OutOfTime:
        future.cancel()
    except BaseException as error:
        future.set_exception(error)
    with slices.turn:
        slices.has_stopped.set()
