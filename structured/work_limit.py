"""Limits the work that a thread does for one sequence at a stretch, so that a slow mask cannot hold up a step.

Every loop that may run for long calls `checkpoint`. Under a `Deadline` that raises once the time is up, and in a
`SlicedJob` it pauses. Anywhere else it does nothing. No lock may be held across it.
"""

import threading
import time
from types import TracebackType

_UNTIMED_SECONDS = 0.001


class OutOfTime(BaseException):
    """Unwinds work that is past its limit. It is no `Exception`, as handlers of those take the grammar to be at fault.

    Whatever raises it must leave its matcher where it was.
    """


class WorkLimit:
    """Applies to the calling thread, inside a `with` block. This base class sets no limit."""

    may_defer = False

    def __enter__(self) -> None:
        self._outer = _CURRENT.limit
        _CURRENT.limit = self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _CURRENT.limit = self._outer

    def check(self) -> None:
        """Called at each `checkpoint`."""

    def require_outside_step(self) -> None:
        """Called at each `require_outside_step`."""


class Deadline(WorkLimit):
    """Raises `OutOfTime` after so much of this thread's CPU time.

    Reading that time is a system call, so it is counted only from the first checkpoint after `_UNTIMED_SECONDS`.
    """

    def __init__(self, seconds: float, may_defer: bool = False) -> None:
        self.may_defer = may_defer
        self._seconds = seconds
        self._next_look = time.monotonic() + _UNTIMED_SECONDS
        self._end: float | None = None

    def check(self) -> None:
        if time.monotonic() < self._next_look:
            return
        now = time.thread_time()
        if self._end is None:
            self._end = now + self._seconds - _UNTIMED_SECONDS
        if now > self._end:
            raise OutOfTime
        self._next_look = time.monotonic() + self._end - now

    def require_outside_step(self) -> None:
        raise OutOfTime


class _Current(threading.local):
    limit = WorkLimit()


_CURRENT = _Current()


def checkpoint() -> None:
    """Marks a place where long work may be given up or paused."""
    _CURRENT.limit.check()


def require_outside_step() -> None:
    """Comes before a library call that may be long and has no checkpoints, and so must not run within a step."""
    _CURRENT.limit.require_outside_step()


def may_defer() -> bool:
    """Whether the token being consumed is known to be allowed, so that slow work on it may wait for the next mask."""
    return _CURRENT.limit.may_defer
