"""A server's figures as text for a terminal."""

from collections import Counter
from collections.abc import Sequence

from surefoot.bench.offline.table import columns, printable
from surefoot.bench.online.results import LoadResult, Percentiles

_HEADER = ["load", "req/s", "tok/s", "decode", "first token ms", "ms/token", "goodput", "valid", "right", "cached"]
_CAUSES_SHOWN = 5


def _label(result: LoadResult) -> str:
    return f"{result.concurrency} at once" if result.concurrency else f"{result.request_rate:g} a second"


def _times(times: Percentiles | None, digits: int) -> str:
    return "-" if times is None else " / ".join(f"{t * 1e3:.{digits}f}" for t in (times.median, times.p90, times.p99))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _count(verdicts: Sequence[bool | None]) -> str:
    judged = [verdict for verdict in verdicts if verdict is not None]
    return f"{sum(judged)}/{len(judged)}" if judged else "-"


def _row(result: LoadResult) -> list[str]:
    replies = result.requests
    return [
        _label(result),
        f"{result.requests_per_second:.2f}",
        f"{result.tokens_per_second:.1f}",
        _number(result.decode_tokens_per_second, ".1f"),
        _times(result.seconds_to_first_token, 0),
        _times(result.seconds_per_token, 1),
        _number(result.goodput, ".2f"),
        _count([reply.valid for reply in replies]),
        _count([reply.right for reply in replies]),
        f"{sum(r.cached_tokens for r in replies) / max(1, sum(r.prompt_tokens for r in replies)):.0%}",
    ]


def render(title: str, results: Sequence[LoadResult]) -> str:
    lines = [title, "", *columns([_HEADER, *map(_row, results)]), "Times are the median / 90th / 99th percentile."]
    for result in results:
        causes = Counter(reply.error for reply in result.requests if reply.error).most_common(_CAUSES_SHOWN)
        lines += (f"{_label(result)}: {count} failed: {cause}" for cause, count in causes)
    return "\n".join(map(printable, lines))
