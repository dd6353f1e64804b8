"""Feeds a matcher the message to continue, which may be long, without holding up a step."""

import functools
from concurrent.futures import Future

from surefoot.structured.matcher import Matcher
from surefoot.structured.matching.sliced_job import SlicedJob


class TextReader:
    """Runs `Matcher.begin` a slice at a time. Dropping it ends the work."""

    def __init__(self, matcher: Matcher, text: str, max_seconds: float) -> None:
        self._matcher = matcher
        self._max_seconds = max_seconds
        self._job = SlicedJob(functools.partial(matcher.begin, text))

    @property
    def awaited(self) -> Future[str] | None:
        """The result, while a library call has gone on past its slice and there is nothing to do but wait."""
        return self._job.future if self._job.is_running else None

    def cancel(self) -> None:
        self._job.cancel()

    def read_on(self, seconds: float) -> str | None:
        """Reads for up to `seconds` by the clock. Returns what `begin` returns, or None if there is more to read."""
        job = self._job
        if seconds > 0 and not job.is_running:
            job.run_for(seconds)
        if job.future.done():
            self._matcher.slow_masks.take_note_of(job)
            return job.future.result()
        if job.cpu_seconds > self._max_seconds:
            job.cancel()
            raise TimeoutError(f"reading the text took over max_mask_seconds={self._max_seconds:g}")
        return None
