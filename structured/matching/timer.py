"""Measures the time that one sequence's masks take."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from surefoot.structured.matching.grammar_matcher import TokenMask

_QUICK_SECONDS = 500e-6
_RATE = 0.2  # of the moving average


@dataclass
class MaskTimer:
    """The totals are for metrics, and the recent times predict the next.

    A mask's time is CPU time, or its share of a parallel call's time.
    """

    num_masks: int = 0
    total_seconds: float = 0.0
    last_seconds: float = 0.0
    last_own_seconds: float = 0.0  # of the latest mask that was timed singly, without other threads' time
    usual_seconds: float = 0.0  # a moving average
    background_seconds: float = 0.0  # that other threads have spent on its masks
    _counted_background_seconds: float = 0.0

    @property
    def is_quick(self) -> bool:
        """Whether its next masks may be computed in one call with those of other sequences."""
        return self.last_seconds < _QUICK_SECONDS

    def measure(self, compute_mask: Callable[[], TokenMask]) -> TokenMask:
        started = time.thread_time()
        token_mask = compute_mask()
        in_background = self.background_seconds - self._counted_background_seconds
        self._counted_background_seconds += in_background
        self.last_own_seconds = time.thread_time() - started
        self.add(1, self.last_own_seconds + in_background)
        return token_mask

    def add(self, num_masks: int, seconds_each: float, is_shared: bool = False) -> None:
        """Counts masks. `is_shared` says that the time is the mean over a parallel call."""
        self.num_masks += num_masks
        self.total_seconds += num_masks * seconds_each
        self.last_seconds = seconds_each
        if is_shared and not self.is_quick:  # whose fault that was is found out in the next step, which times each
            return
        self.usual_seconds += _RATE * (seconds_each - self.usual_seconds)
