"""Renders a server's results as text for a terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence

from surefoot.bench.common.tables import printable, text_table
from surefoot.bench.online.results import LatencyPercentiles, LoadResult

_HEADER = ["load", "req/s", "tok/s", "decode", "first token ms", "ms/token", "goodput", "valid", "right", "cached"]
_MAX_ERRORS = 5  # distinct ones, for each load level


def render(title: str, results: Sequence[LoadResult]) -> str:
    lines = [title, "", *text_table([_HEADER, *map(_row, results)]), "Times are the median / 90th / 99th percentile."]
    for result in results:
        errors = Counter(response.error for response in result.requests if response.error)
        lines += [f"{_label(result)}: {count} failed: {error}" for error, count in errors.most_common(_MAX_ERRORS)]
    return "\n".join(map(printable, lines))


def _label(result: LoadResult) -> str:
    return f"{result.concurrency} at once" if result.concurrency else f"{result.request_rate:g} a second"


def _row(result: LoadResult) -> list[str]:
    responses = result.requests
    prompt_tokens = sum(response.prompt_tokens for response in responses)
    cached_tokens = sum(response.cached_tokens for response in responses)
    return [
        _label(result),
        f"{result.requests_per_second:.2f}",
        f"{result.tokens_per_second:.1f}",
        _format_number(result.decode_tokens_per_second, digits=1),
        _format_latency(result.seconds_to_first_token, digits=0),
        _format_latency(result.seconds_per_token, digits=1),
        _format_number(result.goodput, digits=2),
        _format_grades(response.valid for response in responses),
        _format_grades(response.right for response in responses),
        f"{cached_tokens / max(1, prompt_tokens):.0%}",
    ]


def _format_number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _format_latency(latency: LatencyPercentiles | None, digits: int) -> str:
    if latency is None:
        return "-"
    return " / ".join(_format_number(seconds * 1e3, digits) for seconds in (latency.median, latency.p90, latency.p99))


def _format_grades(grades: Iterable[bool | None]) -> str:
    known = [grade for grade in grades if grade is not None]
    return f"{known.count(True)}/{len(known)}" if known else "-"
