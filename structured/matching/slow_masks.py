"""Keeps a sequence's masks within a step's time, and computes those that take longer between steps."""

from collections.abc import Callable
from typing import Any

from surefoot.structured.matching.grammar_matcher import TokenMask
from surefoot.structured.matching.sliced_job import SlicedJob
from surefoot.structured.matching.threads import THREADS
from surefoot.structured.matching.timer import MaskTimer
from surefoot.structured.work_limit import Deadline, OutOfTime

MASK_SECONDS = 0.025
"""The CPU time that one mask, or one token, may take within a step."""
MIN_MASK_SECONDS = 0.005
"""What it may take once the sequence, or the step, has had slow masks."""
_SLOW_SECONDS = 0.015  # after a mask this slow, the next is computed before its step
_QUICK_MASKS_TO_RECOVER = 8  # in a row; each late mask costs a preemption, so one quick mask proves too little


class SlowMasks:
    """A mask that passes its deadline is given up. The sequence then sits out while a `SlicedJob` computes it again.

    The job has the matcher to itself: it starts at the confirmed tokens, and no token can come before its result.
    """

    def __init__(self, compute_mask: Callable[[], TokenMask | None], timer: MaskTimer) -> None:
        """`compute_mask` returns None if it waits for a `BackgroundRecognizer`."""
        self.job: SlicedJob[TokenMask | None] | None = None
        self.ready: TokenMask | None = None
        """The mask at the matcher's position, if a job has computed it. The matcher drops it when it moves."""
        self._compute_mask = compute_mask
        self._timer = timer
        self._billed_seconds = 0.0  # of the job
        self._num_head_starts = 0  # that are left, if every mask from here is quick

    @property
    def needs_head_start(self) -> bool:
        """Whether the next mask should be computed before the step that needs it."""
        return self._num_head_starts > 0

    def note_slow_work(self) -> None:
        """Has the next masks computed before their steps, until several in a row have been quick."""
        self._num_head_starts = _QUICK_MASKS_TO_RECOVER

    def compute_within(self, seconds: float) -> TokenMask | None:
        """The mask at the matcher's position, or None if it is late."""
        if self.ready is not None or self.job is not None:
            return self.ready
        try:
            with Deadline(MIN_MASK_SECONDS if self.needs_head_start else seconds):
                return self._compute_mask()
        except OutOfTime:
            self.note_slow_work()
            return None

    def run_slice(self, seconds: float) -> None:
        """Starts on the mask at the matcher's position, or goes on with it, for this long by the clock."""
        if self.job is None:
            self.job = SlicedJob(self._compute_mask)
            self._billed_seconds = 0.0
        job = self.job
        job.run_for(seconds)
        is_done = job.future.done()
        cpu_seconds = max(job.cpu_seconds, self._billed_seconds)
        self._timer.total_seconds += cpu_seconds - self._billed_seconds
        self._billed_seconds = cpu_seconds
        if is_done:
            self.job = None
            self.ready = job.future.result()
            if self.ready is not None:
                self.take_note_of(job)

    def take_note_of(self, job: SlicedJob[Any]) -> None:
        """Takes a finished job on the matcher as a sign of how long the next mask will take."""
        if job.must_run_outside_step or job.cpu_seconds > _SLOW_SECONDS:
            self.note_slow_work()
        elif self.needs_head_start:
            self._num_head_starts -= 1

    def cancel(self) -> None:
        """Ends the job of a sequence that has finished."""
        if self.job is not None:
            self.job.cancel()
            if self.job.is_running:
                THREADS.add_late_mask(self.job.future)
