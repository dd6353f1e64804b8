"""Measures the time that one sequence's masks take."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from surefoot.structured.matching.grammar_matcher import TokenMask


@dataclass
class MaskTimer:
    """Times are the computing thread's CPU time. The totals are for metrics, and the last time predicts the next."""

    num_masks: int = 0
    total_seconds: float = 0.0
    last_seconds: float = 0.0

    def measure(self, compute_mask: Callable[[], TokenMask]) -> TokenMask:
        started = time.thread_time()
        token_mask = compute_mask()
        self.last_seconds = time.thread_time() - started
        self.total_seconds += self.last_seconds
        self.num_masks += 1
        return token_mask
