"""Feeds a matcher the message to continue, which may be long, without holding up a step."""

import functools

from surefoot.structured.matcher import Matcher
from surefoot.structured.matching.sliced_job import SlicedJob

_SLICE_SECONDS = 0.01


class TextReader:
    """Runs `Matcher.begin` a slice at a time. Dropping it ends the work."""

    def __init__(self, matcher: Matcher, text: str, max_seconds: float) -> None:
        self._matcher = matcher
        self._max_seconds = max_seconds
        self._job = SlicedJob(functools.partial(matcher.begin, text))

    def read_on(self) -> str | None:
        """Runs one slice. Returns what `begin` returns, or None if there is more to read."""
        job = self._job
        job.run_for(_SLICE_SECONDS)
        if job.future.done():
            self._matcher.slow_masks.take_note_of(job)
            return job.future.result()
        if job.cpu_seconds > self._max_seconds:
            job.cancel()
            raise TimeoutError(f"reading the text took over max_mask_seconds={self._max_seconds:g}")
        return None
