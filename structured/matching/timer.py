"""Measures the time that one sequence's masks take."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from surefoot.structured.matching.grammar_matcher import TokenMask


@dataclass
class MaskTimer:
    """The totals are for metrics, and the last time predicts the next.

    A mask's time is its thread's CPU time, or its share of a parallel call's time.
    """

    num_masks: int = 0
    total_seconds: float = 0.0
    last_seconds: float = 0.0

    def measure(self, compute_mask: Callable[[], TokenMask]) -> TokenMask:
        started = time.thread_time()
        token_mask = compute_mask()
        self.add(1, time.thread_time() - started)
        return token_mask

    def add(self, num_masks: int, seconds_each: float) -> None:
        self.num_masks += num_masks
        self.total_seconds += num_masks * seconds_each
        self.last_seconds = seconds_each
