"""Turns timed responses into throughput, latency and goodput."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from surefoot.bench.common.stats import percentile
from surefoot.bench.online.client import TimedResponse
from surefoot.bench.online.grading import grade
from surefoot.bench.online.load import LoadLevel
from surefoot.bench.online.results import GradedResponse, LatencyPercentiles, LoadResult
from surefoot.workloads import Row


class LatencyLimits(NamedTuple):
    """What a request must keep to in order to count towards goodput. The fields' names are keys of the JSON."""

    first_token_seconds: float | None = None
    token_seconds: float | None = None


def summarise(
    load: LoadLevel, responses: Sequence[tuple[Row, TimedResponse]], seconds: float, limits: LatencyLimits
) -> LoadResult:
    """Returns the figures for responses that took `seconds` in all. The tokens of a failed request do not count."""
    graded = [_graded_response(row, response, limits) for row, response in responses]
    succeeded = [response for _, response in responses if response.error is None]
    output_tokens = sum(response.output_tokens for response in succeeded)
    decode_tokens = output_tokens - len(succeeded)
    decode_seconds = sum(response.decode_seconds for response in succeeded)
    return LoadResult(
        concurrency=load.concurrency,
        request_rate=load.request_rate,
        seconds=seconds,
        requests_per_second=len(succeeded) / seconds,
        tokens_per_second=output_tokens / seconds,
        decode_tokens_per_second=decode_tokens / decode_seconds if decode_seconds and decode_tokens > 0 else None,
        seconds_to_first_token=_percentiles(response.seconds_to_first_token for response in graded),
        seconds_per_token=_percentiles(response.seconds_per_token for response in graded),
        goodput=sum(response.good for response in graded) / seconds if any(limits) else None,
        valid_share=_share_true(response.valid for response in graded),
        right_share=_share_true(response.right for response in graded),
        failed=len(responses) - len(succeeded),
        requests=graded,
    )


def _graded_response(row: Row, response: TimedResponse, limits: LatencyLimits) -> GradedResponse:
    succeeded = response.error is None
    seconds_to_first_token = response.first_token_time - response.start_time if succeeded else None
    decode_tokens = response.output_tokens - 1
    seconds_per_token = response.decode_seconds / decode_tokens if succeeded and decode_tokens > 0 else None
    is_late = _exceeds(seconds_to_first_token, limits.first_token_seconds)
    is_slow = _exceeds(seconds_per_token, limits.token_seconds)
    valid, right = grade(row, response.text if succeeded else "")
    return GradedResponse(
        id=row.id,
        category=row.category,
        prompt_tokens=response.prompt_tokens,
        cached_tokens=response.cached_tokens,
        output_tokens=response.output_tokens,
        finish_reason=response.finish_reason,
        seconds_to_first_token=seconds_to_first_token,
        seconds_per_token=seconds_per_token,
        valid=valid,
        right=right,
        good=succeeded and not is_late and not is_slow and valid is not False,
        error=response.error,
    )


def _exceeds(seconds: float | None, limit: float | None) -> bool:
    return seconds is not None and limit is not None and seconds > limit


def _percentiles(values: Iterable[float | None]) -> LatencyPercentiles | None:
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None
    return LatencyPercentiles(
        median=statistics.median(ordered),
        p90=percentile(ordered, 0.9),
        p99=percentile(ordered, 0.99),
        mean=statistics.fmean(ordered),
    )


def _share_true(grades: Iterable[bool | None]) -> float | None:
    known = [value for value in grades if value is not None]
    return statistics.fmean(known) if known else None
