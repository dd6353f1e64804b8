"""Background work that several callers may wait for, and that is dropped when none does."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from typing import Generic, TypeVar

Result = TypeVar("Result")


class SharedWork(Generic[Result]):
    """One call of `work` in an executor. Each waiter has a future of its own, and leaves by cancelling it.

    When the last waiter leaves, work that is still queued never starts. Work that has started should watch its
    argument, a future that is then done, and raise `CancelledError`.
    """

    def __init__(self, executor: Executor, work: Callable[[Future[None]], Result]) -> None:
        self.outcome: Future[Result] = Future()
        """Done when the work has ended. It does not count as a waiter."""
        self._abandoned: Future[None] = Future()
        self._waiters: set[Future[Result]] = set()
        self._is_open = True  # until the work has ended or been abandoned
        self._lock = threading.Lock()
        task = executor.submit(work, self._abandoned)
        self._task: Future[Result] | None = task
        task.add_done_callback(self._on_done)

    @property
    def has_failed(self) -> bool:
        """Whether the work has ended without a result."""
        return self.outcome.done() and (self.outcome.cancelled() or self.outcome.exception() is not None)

    def join(self) -> Future[Result]:
        """Adds a waiter, and returns its future. That is cancelled already if the work has been abandoned."""
        waiter: Future[Result] = Future()
        with self._lock:
            if self._is_open:
                self._waiters.add(waiter)
                waiter.add_done_callback(self._on_leave)
                return waiter
        if self.outcome.done():
            _copy_outcome(self.outcome, waiter)
        else:
            waiter.cancel()
        return waiter

    def _on_leave(self, waiter: Future[Result]) -> None:
        with self._lock:
            self._waiters.discard(waiter)
            if self._waiters or not self._is_open:
                return
            self._is_open = False
            task = self._task
        self._abandoned.set_result(None)
        if task is not None:
            task.cancel()

    def _on_done(self, task: Future[Result]) -> None:
        _copy_outcome(task, self.outcome)
        with self._lock:
            self._is_open = False
            self._task = None  # it refers back to this object, and a cycle would keep the result in memory
            waiters = list(self._waiters)
        for waiter in waiters:
            _copy_outcome(task, waiter)


def _copy_outcome(source: Future[Result], target: Future[Result]) -> None:
    """Ends `target` as `source` has ended, unless it has been cancelled."""
    if source.cancelled() or isinstance(source.exception(), CancelledError):
        target.cancel()
    elif target.set_running_or_notify_cancel():
        if source.exception() is None:
            target.set_result(source.result())
        else:
            target.set_exception(source.exception())
