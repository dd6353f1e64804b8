"""Computes a recognizer's masks in other threads, so that a step need not wait for a slow one.

A library with no limit on its work can take seconds for one mask of an ambiguous grammar, with no warning.
"""

import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass

from surefoot.structured.backends.interface import Recognizer
from surefoot.structured.matching.threads import THREADS, JobThread
from surefoot.structured.matching.timer import MaskTimer
from surefoot.structured.tokens.bitmask import Mask, allows, empty_mask
from surefoot.structured.work_limit import WorkLimit

MAX_WAIT_SECONDS = 0.04
"""How long a step waits for a mask."""
_MAX_WAIT_FACTOR = 20  # times the limit on CPU time, by the clock
_SLOW_SECONDS = 0.015  # after a mask this slow, the next is computed before its step


@dataclass
class LateMask:
    """The latest mask of one grammar that a step did not wait for. The grammar's sequences share this."""

    job: futures.Future[Mask] | None = None

    @property
    def is_running(self) -> bool:
        return self.job is not None and not self.job.done()


class BackgroundRecognizer:
    """Wraps a recognizer. A mask that is late comes back empty, and the sequence must then sit out until it is ready.

    While the wrapped recognizer is busy, moves are only noted. It makes them before its next piece of work.
    """

    def __init__(
        self, recognizer: Recognizer, num_words: int, late_mask: LateMask, max_seconds: float, timer: MaskTimer
    ) -> None:
        """`max_seconds` limits the CPU time for a mask, and for the tokens between two, such as a continued text."""
        self._timer = timer
        self.num_late = 0  # masks that came back empty as they were not ready
        self.job: futures.Future[Mask] | None = None
        self._is_slow = False
        self._job_start_time = 0.0
        self._refused_time: float | None = None  # since when it has found `THREADS` full
        self._recognizer = recognizer
        self._num_words = num_words
        self._late_mask = late_mask
        self._max_seconds = max_seconds
        self._thread: JobThread | None = None  # once the job has started
        self._has_moved = True  # since the job started
        self._consuming_seconds = 0.0  # likewise
        self._num_to_roll_back = 0
        self._to_consume: list[int] = []

    @property
    def is_busy(self) -> bool:
        return self.job is not None and not self.job.done()

    @property
    def needs_head_start(self) -> bool:
        """Whether its next mask should be started before the step that needs it."""
        return self._is_slow or self.is_busy

    @property
    def is_overdue(self) -> bool:
        """Whether the mask that is being computed is past the limit."""
        thread = self._thread
        if thread is None or not self.is_busy:
            return False
        waited = time.monotonic() - self._job_start_time
        return thread.cpu_seconds() > self._max_seconds or waited > _MAX_WAIT_FACTOR * self._max_seconds

    @property
    def is_starved(self) -> bool:
        """Whether it has waited for a thread for as long as a mask may take."""
        since = self._refused_time
        return since is not None and time.monotonic() - since > _MAX_WAIT_FACTOR * self._max_seconds

    @property
    def has_mask(self) -> bool:
        """Whether the mask at this position is ready."""
        return not (self._has_moved or self.is_busy)

    def start_mask(self) -> None:
        """Starts on the mask at this position, ahead of its step, if there is room. It must not be busy."""
        if (job := self._start()) is not None:
            THREADS.add_late_mask(job)

    def _start(self) -> futures.Future[Mask] | None:
        if THREADS.is_full:
            self._refused_time = self._refused_time or time.monotonic()
            return None
        self._refused_time = None
        self._has_moved = False
        self._consuming_seconds = 0.0
        self._job_start_time = time.monotonic()
        self._thread = None
        pool = THREADS.slow if self._is_slow else THREADS.quick
        self.job = pool.submit(self._compute, *self._take_moves())
        return self.job

    def compute_mask(self) -> Mask:
        # While another sequence of this grammar is late, this one probably would be too.
        would_be_late = self._late_mask.is_running and not self.num_late
        if self._has_moved and not (self.is_busy or would_be_late):
            job = self._start()
            if job is not None and futures.wait([job], MAX_WAIT_SECONDS).not_done:
                self._late_mask.job = job
                THREADS.add_late_mask(job)
                if self._thread is not None and not self._is_slow:
                    THREADS.demote(self._thread)
        if self.job is not None and self.has_mask:
            return self.job.result().copy()
        self.num_late += 1
        self._is_slow = True
        return empty_mask(self._num_words)

    def consume_token(self, token: int) -> bool:
        # A token that comes while it is busy was allowed by an earlier mask, or is in a draft that the late mask ends.
        if self.is_busy or (self._is_slow and self._is_known_to_allow(token)):
            self._to_consume.append(token)
        elif not self._consume_now(token):
            return False
        self._has_moved = True
        return True

    def rollback(self, num_tokens: int) -> None:
        if num_tokens:
            num_noted = min(num_tokens, len(self._to_consume))
            del self._to_consume[len(self._to_consume) - num_noted :]
            self._num_to_roll_back += num_tokens - num_noted
            self._has_moved = True

    def _is_known_to_allow(self, token: int) -> bool:
        return self.job is not None and self.has_mask and allows(self.job.result(), token)

    def _consume_now(self, token: int) -> bool:
        if self._consuming_seconds > self._max_seconds:
            raise TimeoutError(f"reading the text took over max_mask_seconds={self._max_seconds:g}")
        started = time.thread_time()
        with WorkLimit():  # the moves would be lost if this were given up
            self._move(*self._take_moves())
        is_allowed = self._recognizer.consume_token(token)
        self._consuming_seconds += time.thread_time() - started
        return is_allowed

    def _take_moves(self) -> tuple[int, list[int]]:
        moves = (self._num_to_roll_back, self._to_consume)
        self._num_to_roll_back = 0
        self._to_consume = []
        return moves

    def _move(self, num_to_roll_back: int, to_consume: Sequence[int]) -> None:
        if num_to_roll_back:
            self._recognizer.rollback(num_to_roll_back)
        for token in to_consume:
            if not self._recognizer.consume_token(token):
                raise RuntimeError(f"it refused token {token}, which its own mask allowed")

    def _compute(self, num_to_roll_back: int, to_consume: Sequence[int]) -> Mask:
        """Runs in another thread."""
        self._thread = JobThread()
        started = time.thread_time()
        self._move(num_to_roll_back, to_consume)
        mask = self._recognizer.compute_mask()
        seconds = time.thread_time() - started
        self._is_slow = seconds > _SLOW_SECONDS
        self._timer.background_seconds += seconds
        return mask
