"""A config's speed-up over off, its confidence interval, and the recommendation that follows from them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from surefoot import RequestOutput
from surefoot.bench.common.stats import decode_seconds, decode_tokens
from surefoot.bench.offline.interleave import TimedSlice
from surefoot.bench.offline.plan import OFF
from surefoot.bench.offline.results import ConfigResult, Recommendation

_MIN_SLICES = 4  # for an interval: with fewer, their scatter says too little about the noise

# The least speed-up that is recommended.
_MIN_SPEEDUP_INTERLEAVED = 1.03
_MIN_SPEEDUP_SEQUENTIAL = 1.1  # the machine's drift between whole runs does not show in the interval
_MIN_SPEEDUP_WITHOUT_INTERVAL = 1.2


class SlicePair(NamedTuple):
    """The same slice of requests under a config and under off."""

    config: TimedSlice
    off: TimedSlice


class _Throughput(NamedTuple):
    tokens: int
    seconds: float

    def without(self, part: "_Throughput") -> "_Throughput":
        return _Throughput(self.tokens - part.tokens, self.seconds - part.seconds)


def successful_results(slices: Iterable[TimedSlice], category: str | None = None) -> list[RequestOutput]:
    """The results that have no error, in one category or in all."""
    return [
        result
        for timed in slices
        for request, result in zip(timed.requests, timed.results, strict=True)
        if result.error is None and category in (None, request.row.category)
    ]


def count_output_tokens(results: Iterable[RequestOutput]) -> int:
    return sum(len(output.token_ids) for result in results for output in result.outputs)


def _throughput(slices: Sequence[TimedSlice]) -> _Throughput:
    return _Throughput(count_output_tokens(successful_results(slices)), sum(timed.seconds for timed in slices))


def _decode_throughput(slices: Sequence[TimedSlice], category: str | None) -> _Throughput:
    results = successful_results(slices, category)
    return _Throughput(sum(map(decode_tokens, results)), sum(map(decode_seconds, results)))


def _ratio(config: _Throughput, off: _Throughput) -> float | None:
    if min(*config, *off) <= 0:
        return None
    return config.tokens / config.seconds * off.seconds / off.tokens


def _with_baseline(pairs: Sequence[SlicePair]) -> list[SlicePair]:
    """Leaves out the slices in which off generated nothing."""
    return [pair for pair in pairs if _throughput([pair.off]).tokens]


def speedup(pairs: Sequence[SlicePair]) -> float | None:
    """The config's tokens a second, prefill included, over those of off."""
    pairs = _with_baseline(pairs)
    return _ratio(_throughput([pair.config for pair in pairs]), _throughput([pair.off for pair in pairs]))


def decode_speedup(pairs: Sequence[SlicePair], category: str | None = None) -> float | None:
    """The speed-up in the time from each request's first token to its last."""
    config = _decode_throughput([pair.config for pair in pairs], category)
    off = _decode_throughput([pair.off for pair in pairs], category)
    return _ratio(config, off)


def speedup_interval(pairs: Sequence[SlicePair]) -> tuple[float, float] | None:
    """The 95% confidence interval of `speedup`, from a jackknife of its logarithm over the slices."""
    pairs = _with_baseline(pairs)
    config_total = _throughput([pair.config for pair in pairs])
    off_total = _throughput([pair.off for pair in pairs])
    estimate = _ratio(config_total, off_total)
    if len(pairs) < _MIN_SLICES or estimate is None:
        return None
    log_ratios = []  # each with one slice left out
    for pair in pairs:
        ratio = _ratio(config_total.without(_throughput([pair.config])), off_total.without(_throughput([pair.off])))
        if ratio is None:
            return None
        log_ratios.append(math.log(ratio))
    degrees_of_freedom = len(pairs) - 1
    standard_error = math.sqrt(degrees_of_freedom * statistics.pvariance(log_ratios))
    factor = math.exp(_student_t_95(degrees_of_freedom) * standard_error)
    return estimate / factor, estimate * factor


def _student_t_95(degrees_of_freedom: int) -> float:
    """The two-sided 95% critical value of Student's t, within 1% for 3 or more degrees of freedom."""
    return 1.96 + 2.4 / degrees_of_freedom + 3.6 / degrees_of_freedom**2


def recommend(configs: Sequence[ConfigResult], interleaved: bool) -> Recommendation:
    """Picks the fastest config that is exact, fails no more than off, and beats off by more than noise; or else off."""
    off_failures = next((config.failed for config in configs if config.label == OFF), 0)
    measured = [config for config in configs if config.label != OFF and config.speedup is not None]
    eligible = [config for config in measured if config.failed <= off_failures and not config.broke_exactness]
    winners = [config for config in eligible if _beats_noise(config, interleaved)]
    if winners:
        best = max(winners, key=lambda config: config.speedup or 0)
        return Recommendation(best.label, best.speculative_config, f"{best.speedup:.2f} times as fast as off")
    if not measured:
        reason = "nothing was measured against it"
    elif not eligible:
        reason = "every other config changed a reply or failed"
    elif any(config.speedup_interval is None and (config.speedup or 0) > 1 for config in eligible):
        reason = "there are too few slices to tell a small gain from noise; add rows or --repeats"
    else:
        reason = "nothing beat it by more than noise"
    return Recommendation(OFF, OFF, reason)


def _beats_noise(config: ConfigResult, interleaved: bool) -> bool:
    estimate = config.speedup or 0
    if config.speedup_interval is None:
        return estimate >= _MIN_SPEEDUP_WITHOUT_INTERVAL
    lower_bound, _ = config.speedup_interval
    return lower_bound > 1 and estimate >= (_MIN_SPEEDUP_INTERLEAVED if interleaved else _MIN_SPEEDUP_SEQUENTIAL)
