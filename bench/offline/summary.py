"""Turns the timed slices into results, and checks each config's replies against those under off."""

import statistics
from collections.abc import Iterable, Sequence

from surefoot import RequestOutput
from surefoot.bench.common.stats import common_prefix_len, decode_seconds, decode_tokens, percentile
from surefoot.bench.offline.interleave import TimedSlice
from surefoot.bench.offline.measure import Measurement
from surefoot.bench.offline.plan import OFF, Plan, PlannedRequest
from surefoot.bench.offline.results import (
    AcceptanceStats,
    CategoryResult,
    ConfigResult,
    DraftCounts,
    ExactnessCheck,
    LatencyStats,
    Mismatch,
    RequestResult,
    RunResult,
)
from surefoot.bench.offline.speedup import (
    SlicePair,
    count_output_tokens,
    decode_speedup,
    recommend,
    speedup,
    speedup_interval,
    successful_results,
)
from surefoot.engine.outputs import SpeculationStats


def summarise(plan: Plan, measurement: Measurement, exact_kernels: bool) -> RunResult:
    """Returns the results at one concurrency.

    `exact_kernels` says whether the kernels promise the same tokens with and without speculation. An interrupted
    config is compared with off on the slices that both have finished.
    """
    labels = [label for label in plan.configs if label in measurement.slices]
    configs = [_config_result(plan, measurement, label, exact_kernels) for label in labels]
    return RunResult(
        concurrency=measurement.concurrency,
        order="alternating" if measurement.interleaved else "sequential",
        recommendation=recommend(configs, measurement.interleaved),
        configs=configs,
    )


def _config_result(plan: Plan, measurement: Measurement, label: str, exact_kernels: bool) -> ConfigResult:
    slices = measurement.slices[label]
    off_slices = measurement.slices.get(OFF, [])
    pairs = [SlicePair(*pair) for pair in zip(slices, off_slices, strict=False)]

    is_checked = label != OFF and (plan.params.temperature == 0 or plan.params.is_seeded)
    requests, mismatches = _request_results(slices, off_slices if is_checked else [])
    check = ExactnessCheck(
        promised=exact_kernels and _rule_keeps_tokens(plan, label),
        compared=sum(request.matches_off is not None for request in requests),
        mismatches=mismatches,
    )

    results = successful_results(slices)
    output_tokens = count_output_tokens(results)
    seconds = sum(timed.seconds for timed in slices)
    categories = dict.fromkeys(request.category for request in requests if request.error is None)
    return ConfigResult(
        label=label,
        speculative_config=plan.configs[label],
        output_tokens=output_tokens,
        seconds=seconds,
        slice_seconds=[timed.seconds for timed in slices],
        tokens_per_second=output_tokens / seconds,
        speedup=speedup(pairs),
        speedup_interval=None if label == OFF else speedup_interval(pairs),
        decode_speedup=decode_speedup(pairs),
        seconds_to_first_token=_latency_stats(request.seconds_to_first_token for request in requests),
        seconds_per_token=_latency_stats(request.seconds_per_token for request in requests),
        acceptance=_acceptance_stats(results),
        by_category={category: _category_result(category, slices, pairs) for category in categories},
        check=check if is_checked else None,
        failed=sum(request.error is not None for request in requests),
        requests=requests,
    )


def _rule_keeps_tokens(plan: Plan, label: str) -> bool:
    """Whether the config's verification rule promises the same tokens as off, and not only the same distribution."""
    config = plan.configs[label]
    rule = config.get("verification", "auto") if isinstance(config, dict) else "auto"
    return plan.params.temperature == 0 or rule in ("auto", "coupled")


def _request_results(
    slices: Sequence[TimedSlice], off_slices: Sequence[TimedSlice]
) -> tuple[list[RequestResult], list[Mismatch]]:
    """Returns each request's result, and the mismatches with as many slices as `off_slices` has."""
    request_results = []
    mismatches = []
    for slice_idx, timed in enumerate(slices):
        for request_idx, (request, result) in enumerate(zip(timed.requests, timed.results, strict=True)):
            off_result = off_slices[slice_idx].results[request_idx] if slice_idx < len(off_slices) else None
            matches_off = None
            if off_result is not None and not (off_result.error and result.error):
                mismatch = _find_mismatch(request, result, off_result)
                matches_off = mismatch is None
                if mismatch:
                    mismatches.append(mismatch)
            request_results.append(_request_result(request, slice_idx, result, matches_off))
    return request_results, mismatches


def _request_result(
    request: PlannedRequest, slice_idx: int, result: RequestOutput, matches_off: bool | None
) -> RequestResult:
    metrics = result.metrics
    succeeded = result.error is None
    seconds_to_first_token = None
    if succeeded and metrics.first_token_time and metrics.scheduled_time:
        seconds_to_first_token = metrics.first_token_time - metrics.scheduled_time
    seconds_per_token = None
    if succeeded and decode_tokens(result) > 0:
        seconds_per_token = decode_seconds(result) / decode_tokens(result)
    return RequestResult(
        id=request.row.id,
        category=request.row.category,
        repeat=request.repeat,
        slice=slice_idx,
        seed=request.params.seed,
        prompt_tokens=len(result.prompt_token_ids),
        cached_tokens=result.num_cached_tokens,
        output_tokens=count_output_tokens([result]),
        finish_reasons=[output.finish_reason for output in result.outputs],
        seconds_to_first_token=seconds_to_first_token,
        decode_seconds=decode_seconds(result) if succeeded else None,
        seconds_per_token=seconds_per_token,
        acceptance=_acceptance_stats([result]),
        matches_off=matches_off,
        error=None if succeeded else str(result.error),
    )


def _find_mismatch(request: PlannedRequest, result: RequestOutput, off_result: RequestOutput) -> Mismatch | None:
    """The first reply whose tokens differ from those under off, or that failed under only one of the two configs."""
    for output, off_output in zip(result.outputs, off_result.outputs, strict=False):
        only_one_failed = (output.finish_reason == "error") != (off_output.finish_reason == "error")
        if output.token_ids != off_output.token_ids or only_one_failed:
            position = common_prefix_len(output.token_ids, off_output.token_ids)
            return Mismatch(request.row.id, request.repeat, output.index, position, off_output.text, output.text)
    return None


def _latency_stats(values: Iterable[float | None]) -> LatencyStats | None:
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None
    return LatencyStats(statistics.median(ordered), percentile(ordered, 0.9), statistics.fmean(ordered))


def _acceptance_stats(results: Sequence[RequestOutput]) -> AcceptanceStats:
    total = SpeculationStats()
    for result in results:
        total.add(result.speculation)
    return AcceptanceStats(
        target_passes=total.target_passes,
        drafted=total.drafted,
        accepted=total.accepted,
        mean_length=total.mean_acceptance_length,
        by_position=list(map(DraftCounts, total.drafted_by_position, total.accepted_by_position)),
        by_source={
            source: DraftCounts(drafted, total.accepted_by_source[source])
            for source, drafted in sorted(total.drafted_by_source.items())
        },
    )


def _category_result(category: str, slices: Sequence[TimedSlice], pairs: Sequence[SlicePair]) -> CategoryResult:
    results = successful_results(slices, category)
    pairs = [pair for pair in pairs if any(request.row.category == category for request in pair.config.requests)]
    # Requests that run together share their steps, so the time of a mixed slice belongs to no one category.
    is_mixed = any(request.row.category != category for pair in pairs for request in pair.config.requests)
    return CategoryResult(
        requests=len(results),
        output_tokens=count_output_tokens(results),
        speedup=None if is_mixed else speedup(pairs),
        decode_speedup=decode_speedup(pairs, category),
        acceptance=_acceptance_stats(results),
    )
