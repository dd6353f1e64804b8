"""Turns timed replies into figures, checks them against off, and picks a config."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from surefoot import RequestOutput
from surefoot.bench.offline.interleave import Lap
from surefoot.bench.offline.measure import Race
from surefoot.bench.offline.plan import OFF, Job, Plan
from surefoot.bench.offline.results import (
    Acceptance,
    Category,
    Check,
    ConfigResult,
    Mismatch,
    Recommendation,
    Request,
    Run,
    Share,
    Spread,
)

Pair = tuple[Lap, Lap]  # a config's lap, and off's on the same slice

MIN_SLICES = 4  # with fewer, their scatter says too little about the noise
# The speed-up that a recommendation needs. Drift between whole runs does not show in the interval.
_MARGIN_ALTERNATING, _MARGIN_SEQUENTIAL, _MARGIN_WITHOUT_INTERVAL = 1.03, 1.1, 1.2


def summarise(plan: Plan, race: Race, exact_kernels: bool) -> Run:
    """An interrupted config is compared with off on the slices that both have finished."""
    configs = [_config_result(plan, race, label, exact_kernels) for label in plan.configs if label in race.laps]
    recommendation = recommend(configs, race.alternating)
    return Run(race.concurrency, "alternating" if race.alternating else "sequential", recommendation, configs)


def _config_result(plan: Plan, race: Race, label: str, exact_kernels: bool) -> ConfigResult:
    laps, config = race.laps[label], plan.configs[label]
    pairs = list(zip(laps, race.laps.get(OFF, []), strict=False))
    is_greedy = plan.params.temperature == 0
    is_checked = label != OFF and (is_greedy or plan.params.is_seeded)
    rule = config.get("verification", "auto") if isinstance(config, dict) else "auto"
    requests, mismatches = [], []
    for index, lap in enumerate(laps):
        for at, (job, result) in enumerate(zip(lap.jobs, lap.results, strict=True)):
            baseline = pairs[index][1].results[at] if is_checked and index < len(pairs) else None
            matches = None
            if baseline is not None and not (baseline.error and result.error):
                if mismatch := _mismatch(job, result, baseline):
                    mismatches.append(mismatch)
                matches = mismatch is None
            requests.append(_request(job, index, result, matches))
    compared = sum(request.matches_off is not None for request in requests)
    promised = exact_kernels and (is_greedy or rule in ("auto", "coupled"))
    tokens, seconds = sum(map(_tokens, laps)), sum(lap.seconds for lap in laps)
    categories = dict.fromkeys(request.category for request in requests if request.error is None)
    return ConfigResult(
        label=label,
        speculative_config=config,
        output_tokens=tokens,
        seconds=seconds,
        slice_seconds=[lap.seconds for lap in laps],
        tokens_per_second=tokens / seconds,
        speedup=_speedup(pairs),
        speedup_interval=None if label == OFF else _interval(pairs),
        decode_speedup=_decode_speedup(pairs),
        seconds_to_first_token=_spread(request.seconds_to_first_token for request in requests),
        seconds_per_token=_spread(request.seconds_per_token for request in requests),
        acceptance=_acceptance(_succeeded(laps)),
        by_category={name: _category(name, laps, pairs) for name in categories},
        check=Check(promised, compared, mismatches) if is_checked else None,
        failed=sum(request.error is not None for request in requests),
        requests=requests,
    )


def _succeeded(laps: Iterable[Lap], category: str | None = None) -> list[RequestOutput]:
    return [
        result
        for lap in laps
        for job, result in zip(lap.jobs, lap.results, strict=True)
        if result.error is None and category in (None, job.row.category)
    ]


def _length(result: RequestOutput) -> int:
    return sum(len(output.token_ids) for output in result.outputs)


def _tokens(lap: Lap) -> int:
    return sum(map(_length, _succeeded([lap])))


def _decode_seconds(result: RequestOutput) -> float:
    return (result.metrics.last_token_time or 0) - (result.metrics.first_token_time or 0)


def _decode_tokens(result: RequestOutput) -> int:
    """Those after the first, in the longest of its replies."""
    return max(len(output.token_ids) for output in result.outputs) - 1


def _request(job: Job, slice_index: int, result: RequestOutput, matches_off: bool | None) -> Request:
    first, scheduled = result.metrics.first_token_time, result.metrics.scheduled_time
    ran = result.error is None
    return Request(
        id=job.row.id,
        category=job.row.category,
        repeat=job.repeat,
        slice=slice_index,
        seed=job.params.seed,
        prompt_tokens=len(result.prompt_token_ids),
        cached_tokens=result.num_cached_tokens,
        output_tokens=_length(result),
        finish_reasons=[output.finish_reason for output in result.outputs],
        seconds_to_first_token=first - scheduled if ran and first and scheduled else None,
        decode_seconds=_decode_seconds(result) if ran else None,
        seconds_per_token=_decode_seconds(result) / count if ran and (count := _decode_tokens(result)) > 0 else None,
        acceptance=_acceptance([result]),
        matches_off=matches_off,
        error=None if ran else str(result.error),
    )


def _mismatch(job: Job, result: RequestOutput, baseline: RequestOutput) -> Mismatch | None:
    for ours, theirs in zip(result.outputs, baseline.outputs, strict=False):
        if ours.token_ids != theirs.token_ids or (ours.finish_reason == "error") != (theirs.finish_reason == "error"):
            same = [a == b for a, b in zip(ours.token_ids, theirs.token_ids, strict=False)]
            return Mismatch(job.row.id, job.repeat, ours.index, [*same, False].index(False), theirs.text, ours.text)
    return None


def _spread(values: Iterable[float | None]) -> Spread | None:
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None
    return Spread(statistics.median(ordered), ordered[math.ceil(0.9 * len(ordered)) - 1], statistics.fmean(ordered))


def _acceptance(results: Sequence[RequestOutput]) -> Acceptance:
    drafted_at: Counter[int] = Counter()
    accepted_at: Counter[int] = Counter()
    drafted_by: Counter[str] = Counter()
    accepted_by: Counter[str] = Counter()
    for stats in (result.speculation for result in results):
        drafted_at.update(dict(enumerate(stats.drafted_by_position)))
        accepted_at.update(dict(enumerate(stats.accepted_by_position)))
        drafted_by.update(stats.drafted_by_source)
        accepted_by.update(stats.accepted_by_source)
    passes = sum(result.speculation.target_passes for result in results)
    accepted = sum(result.speculation.accepted for result in results)
    return Acceptance(
        target_passes=passes,
        drafted=sum(result.speculation.drafted for result in results),
        accepted=accepted,
        mean_length=1 + accepted / passes if passes else 1.0,
        by_position=[Share(drafted_at[position], accepted_at[position]) for position in range(len(drafted_at))],
        by_source={source: Share(drafted_by[source], accepted_by[source]) for source in sorted(drafted_by)},
    )


def _category(name: str, laps: Sequence[Lap], pairs: Sequence[Pair]) -> Category:
    results = _succeeded(laps, name)
    holding = [pair for pair in pairs if any(job.row.category == name for job in pair[0].jobs)]
    # Requests that run together share their steps, so the time of a mixed slice belongs to no one category.
    is_apart = all(job.row.category == name for lap, _ in holding for job in lap.jobs)
    return Category(
        requests=len(results),
        output_tokens=sum(map(_length, results)),
        speedup=_speedup(holding) if is_apart else None,
        decode_speedup=_decode_speedup(holding, name),
        acceptance=_acceptance(results),
    )


def _rate_ratio(tokens: float, seconds: float, off_tokens: float, off_seconds: float) -> float | None:
    return tokens / seconds * off_seconds / off_tokens if min(tokens, seconds, off_tokens, off_seconds) > 0 else None


def _amounts(pairs: Sequence[Pair]) -> list[tuple[float, ...]]:
    return [(_tokens(ours), ours.seconds, _tokens(off), off.seconds) for ours, off in pairs if _tokens(off)]


def _speedup(pairs: Sequence[Pair]) -> float | None:
    amounts = _amounts(pairs)
    return _rate_ratio(*map(sum, zip(*amounts, strict=True))) if amounts else None


def _decode_speedup(pairs: Sequence[Pair], category: str | None = None) -> float | None:
    ours, off = (_succeeded((pair[side] for pair in pairs), category) for side in (0, 1))
    return _rate_ratio(
        *(sum(map(amount, side)) for side in (ours, off) for amount in (_decode_tokens, _decode_seconds))
    )


def _interval(pairs: Sequence[Pair]) -> tuple[float, float] | None:
    """95%, from a jackknife of the log speed-up over slices."""
    amounts, speedup = _amounts(pairs), _speedup(pairs)
    if len(amounts) < MIN_SLICES or speedup is None:
        return None
    totals = [sum(column) for column in zip(*amounts, strict=True)]
    without_each = [_rate_ratio(*(a - b for a, b in zip(totals, own, strict=True))) for own in amounts]
    logs = [math.log(ratio) for ratio in without_each if ratio]
    if len(logs) < len(amounts):
        return None
    freedom = len(amounts) - 1
    student_t = 1.96 + 2.4 / freedom + 3.6 / freedom**2  # within 1% from 3 degrees of freedom on
    factor = math.exp(student_t * math.sqrt(freedom * statistics.pvariance(logs)))
    return speedup / factor, speedup * factor


def recommend(configs: Sequence[ConfigResult], alternating: bool) -> Recommendation:
    """The fastest of the sound configs that beat off by more than noise."""
    off_failed = next((config.failed for config in configs if config.label == OFF), 0)
    others = [config for config in configs if config.label != OFF and config.speedup is not None]
    sound = [c for c in others if c.failed <= off_failed and not (c.check and c.check.has_failed)]
    if winners := [config for config in sound if _beats_noise(config, alternating)]:
        best = max(winners, key=lambda config: config.speedup or 0)
        return Recommendation(best.label, best.speculative_config, f"{best.speedup:.2f} times as fast as off")
    if not others:
        reason = "nothing was measured against it"
    elif not sound:
        reason = "every other config changed a reply or failed"
    elif any(config.speedup_interval is None and (config.speedup or 0) > 1 for config in sound):
        reason = "there are too few slices to tell a small gain from noise; add rows or --repeats"
    else:
        reason = "nothing beat it by more than noise"
    return Recommendation(OFF, OFF, reason)


def _beats_noise(config: ConfigResult, alternating: bool) -> bool:
    speedup = config.speedup or 0
    if config.speedup_interval is None:
        return speedup >= _MARGIN_WITHOUT_INTERVAL
    return config.speedup_interval[0] > 1 and speedup >= (_MARGIN_ALTERNATING if alternating else _MARGIN_SEQUENTIAL)
