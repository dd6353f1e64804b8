"""The time limit of the last check, which runs on the engine's thread while every other stream waits."""

import contextlib
import time
from collections.abc import Callable, Iterator

MAX_SECONDS = 0.1
"""For one check, and for all that come in a burst, such as the replies of a request with a large `n`."""
_SHARE_OF_TIME = 0.2  # that checks may take in the long run
_GUARANTEED_STEPS = 200  # about a millisecond, so that a costly schema does not leave the ordinary ones unchecked


class UndecidedError(Exception):
    """The check cannot tell whether the reply fits, in the time that it has."""


class CheckBudget:
    """A token bucket of seconds. A check runs inside `spending`, and calls `step` between any two pieces of work."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds_left = MAX_SECONDS
        self._last_end = clock()
        self._start = self._last_end
        self._num_steps = 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        self._start = self._clock()
        self._seconds_left = min(MAX_SECONDS, self._seconds_left + (self._start - self._last_end) * _SHARE_OF_TIME)
        self._num_steps = 0
        try:
            yield
        finally:
            self._last_end = self._clock()
            self._seconds_left = max(0.0, self._seconds_left - (self._last_end - self._start))

    def step(self, count: int = 1) -> None:
        """Raises `UndecidedError` if the time is up. A piece of work that is known to be large counts as several."""
        self._num_steps += count
        limit = MAX_SECONDS if self._num_steps <= _GUARANTEED_STEPS else self._seconds_left
        if self._clock() - self._start >= limit:
            raise UndecidedError
