"""The threads in which masks are computed when a step must be able to go on without them.

Work that is known to be slow runs at a low priority, or it would take a core from the forward pass. Only Linux has
priorities for threads. A thread cannot raise its own again, so there are two pools.
"""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from surefoot.cgroups import num_usable_cores

_MAX_THREADS = 256  # each is started only when all others are busy
_MAX_LATE_MASKS = 16 + num_usable_cores() // 4  # at a low priority, 16 take about half of a busy core
_LOW_PRIORITY = 12  # a nice value, which gives about 6% of a core that another thread wants


def _lower_priority(native_id: int) -> None:
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, native_id, max(_LOW_PRIORITY, os.getpriority(os.PRIO_PROCESS, native_id)))


class JobThread:
    """The calling thread, from the start of a job, for other threads to watch."""

    def __init__(self) -> None:
        self.native_id = threading.get_native_id()
        # Elsewhere the priority stays as it is, so the clock is a fair measure.
        self._clock = time.CLOCK_MONOTONIC
        if sys.platform == "linux":
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._started = time.clock_gettime(self._clock)

    def cpu_seconds(self) -> float:
        try:
            return time.clock_gettime(self._clock) - self._started
        except OSError:  # it has just ended
            return 0.0


class MaskThreads:
    def __init__(self) -> None:
        self.quick = ThreadPoolExecutor(_MAX_THREADS, "surefoot-masks")
        self.slow = ThreadPoolExecutor(
            _MAX_THREADS, "surefoot-slow-masks", lambda: _lower_priority(threading.get_native_id())
        )
        self._late_masks: set[Future[Any]] = set()

    @property
    def num_late_masks(self) -> int:
        """The masks that no step waits for and that are still being computed, even if their replies have ended."""
        return len(self._late_masks)

    @property
    def is_full(self) -> bool:
        """Whether no mask may start, as it might be one more that cannot be stopped."""
        return self.num_late_masks >= _MAX_LATE_MASKS

    def add_late_mask(self, job: Future[Any]) -> None:
        self._late_masks.add(job)
        job.add_done_callback(self._late_masks.discard)

    def demote(self, thread: JobThread) -> None:
        """Lowers the priority of a quick thread whose work has turned out to be slow, and retires its pool."""
        with contextlib.suppress(ProcessLookupError):
            _lower_priority(thread.native_id)
        self.quick = ThreadPoolExecutor(_MAX_THREADS, "surefoot-masks")  # the old pool's threads end when it is freed


THREADS = MaskThreads()
