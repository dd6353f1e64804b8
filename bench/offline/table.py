"""A report as text for a terminal."""

import json
import shlex
import unicodedata
from collections.abc import Iterator, Sequence

from surefoot.bench.offline.plan import OFF
from surefoot.bench.offline.results import ConfigResult, Mismatch, Report, Run, Share, Spread

_POSITIONS_SHOWN = 12
_PROBLEMS_SHOWN = 5
_EXCERPT = 30
_ORDERS = {"alternating": "the configs took turns", "sequential": "the configs ran one after another"}


def printable(text: str) -> str:
    """With control characters spelt out, so that a workload or a reply cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def render(report: Report) -> str:
    machine = report.machine
    lines = [
        f"{report.model} on {machine['device']} ({machine['kernels']} kernels, threads: {machine['threads']})",
        ", ".join(f"{workload.name} (rows: {workload.rows})" for workload in report.workloads),
    ]
    if not report.complete:
        lines.append("Stopped early: these figures cover only the requests that had finished.")
    for run in report.runs:
        lines += ["", *_run_lines(run)]
    return "\n".join(map(printable, lines))


def _run_lines(run: Run) -> Iterator[str]:
    requests = max(len(config.requests) for config in run.configs)
    yield f"Concurrency {run.concurrency} (requests: {requests}); {_ORDERS[run.order]}"
    yield ""
    header = ["config", "tok/s", "speed-up", "95% interval", "decode", "first token ms", "ms/token", "tok/pass", "same"]
    yield from columns([header, *map(_main_row, run.configs)])
    yield "Times are the median / the 90th percentile."
    if speculating := [config for config in run.configs if config.label != OFF]:
        for table in (_by_position(speculating), _by_source(speculating), _by_category(speculating)):
            yield from ["", *table] if table else []
    if problems := [*_failures(run), *(line for config in run.configs for line in _mismatches(config))]:
        yield from ["", *problems]
    config = run.recommendation.speculative_config
    yield ""
    yield f"Recommended at concurrency {run.concurrency} ({run.recommendation.reason}):"
    yield f"  --speculative-config {shlex.quote(config if isinstance(config, str) else json.dumps(config))}"


def _main_row(config: ConfigResult) -> list[str]:
    interval, check = config.speedup_interval, config.check
    return [
        config.label,
        f"{config.tokens_per_second:.1f}",
        _times(config.speedup),
        f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-",
        _times(config.decode_speedup),
        _milliseconds(config.seconds_to_first_token),
        _milliseconds(config.seconds_per_token),
        f"{config.acceptance.mean_length:.2f}",
        f"{check.compared - len(check.mismatches)}/{check.compared}" if check else "-",
    ]


def _by_position(configs: Sequence[ConfigResult]) -> list[str]:
    count = min(_POSITIONS_SHOWN, max(len(config.acceptance.by_position) for config in configs))
    rows = [["accepted at position", *(str(position + 1) for position in range(count))]]
    for config in configs:
        rates = [_rate(share) for share in config.acceptance.by_position]
        rows.append([config.label, *(rates + ["-"] * count)[:count]])
    return columns(rows) if count else []


def _by_source(configs: Sequence[ConfigResult]) -> list[str]:
    rows = [
        [config.label, source, str(share.drafted), str(share.accepted), _rate(share)]
        for config in configs
        for source, share in config.acceptance.by_source.items()
    ]
    return columns([["config", "source", "drafted", "accepted", "rate"], *rows], names=2) if rows else []


def _by_category(configs: Sequence[ConfigResult]) -> list[str]:
    rows = [["config", "category", "requests", "speed-up", "decode", "tok/pass", "accepted"]]
    for config in configs:
        for name, category in config.by_category.items():
            acceptance = category.acceptance
            speeds = _times(category.speedup), _times(category.decode_speedup)
            rate = _rate(Share(acceptance.drafted, acceptance.accepted))
            rows.append([config.label, name, str(category.requests), *speeds, f"{acceptance.mean_length:.2f}", rate])
    return columns(rows, names=2)


def _failures(run: Run) -> list[str]:
    labels: dict[tuple[str, str], dict[str, None]] = {}
    for config in run.configs:
        for request in config.requests:
            if request.error is not None:
                labels.setdefault((request.id, request.error), {})[config.label] = None
    return _first_few([f"Row {row} failed under {', '.join(under)}: {error}" for (row, error), under in labels.items()])


def _mismatches(config: ConfigResult) -> list[str]:
    if config.check is None or not config.check.mismatches:
        return []
    verdict = "MISMATCH" if config.check.promised else "Not promised with these kernels or this verification rule"
    title = f"{verdict}: {config.label} differs from off in {len(config.check.mismatches)} of {config.check.compared}"
    return [title, *_first_few([_difference(mismatch) for mismatch in config.check.mismatches])]


def _difference(mismatch: Mismatch) -> str:
    same = [a == b for a, b in zip(mismatch.off_text, mismatch.text, strict=False)]
    start = max(0, [*same, False].index(False) - _EXCERPT // 3)
    off, ours = (text[start : start + _EXCERPT] for text in (mismatch.off_text, mismatch.text))
    return f"  row {mismatch.id}, token {mismatch.position + 1}: {ours!r}, where off has {off!r}"


def _first_few(lines: list[str]) -> list[str]:
    rest = len(lines) - _PROBLEMS_SHOWN
    return lines[:_PROBLEMS_SHOWN] + ([f"  and {rest} more, which --output lists"] if rest > 0 else [])


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _milliseconds(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    digits = 0 if spread.median >= 0.1 else 1
    return f"{spread.median * 1e3:.{digits}f} / {spread.p90 * 1e3:.{digits}f}"


def _rate(share: Share) -> str:
    return f"{share.accepted / share.drafted:.0%}" if share.drafted else "-"


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def columns(rows: Sequence[Sequence[str]], names: int = 1) -> list[str]:
    """The first `names` columns are set to the left, and the figures to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(at: int, cell: str) -> str:
        space = " " * (widths[at] - _width(cell))
        return cell + space if at < names else space + cell

    return ["  ".join(padded(at, cell) for at, cell in enumerate(row)) for row in cells]
