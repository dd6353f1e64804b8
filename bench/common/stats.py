"""Small calculations on timings and replies that several benchmarks need."""

import math
from collections.abc import Sequence

from surefoot.engine.outputs import RequestOutput


def percentile(ordered: Sequence[float], fraction: float) -> float:
    """The nearest-rank percentile of values that are already sorted."""
    return ordered[math.ceil(fraction * len(ordered)) - 1]


def decode_seconds(result: RequestOutput) -> float:
    """The time from a request's first token to its last."""
    return (result.metrics.last_token_time or 0) - (result.metrics.first_token_time or 0)


def decode_tokens(result: RequestOutput) -> int:
    """The number of tokens after the first, in the request's longest reply."""
    return max(len(output.token_ids) for output in result.outputs) - 1


def common_prefix_len(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))
