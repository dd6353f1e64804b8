"""Renders a report as text for a terminal."""

import json
import shlex
from collections.abc import Iterator, Sequence

from surefoot.bench.common.stats import common_prefix_len
from surefoot.bench.common.tables import printable, text_table
from surefoot.bench.offline.plan import OFF
from surefoot.bench.offline.results import ConfigResult, DraftCounts, LatencyStats, Mismatch, Report, RunResult

_HEADER = ["config", "tok/s", "speed-up", "95% interval", "decode", "first token ms", "ms/token", "tok/pass", "same"]
_ORDER_TEXT = {"alternating": "the configs took turns", "sequential": "the configs ran one after another"}
_MAX_POSITIONS = 12
_MAX_PROBLEMS = 5  # of each kind
_EXCERPT_CHARS = 30  # of a reply that differs
_EXCERPT_LEAD_CHARS = 10  # of those, before the first difference


def render(report: Report) -> str:
    machine = report.machine
    lines = [
        f"{report.model} on {machine['device']} ({machine['kernels']} kernels, threads: {machine['threads']})",
        ", ".join(f"{workload.name} (rows: {workload.rows})" for workload in report.workloads),
    ]
    if not report.complete:
        lines.append("Stopped early: these figures cover only the requests that had finished.")
    if machine["kernels"] == "triton" and not report.options["engine"]["batch_invariant"]:
        lines.append("On a GPU a near-tie may change a reply. To require the same replies, add --batch-invariant.")
    for run in report.runs:
        for paragraph in _paragraphs(run):
            if paragraph:
                lines += ["", *paragraph]
    return "\n".join(map(printable, lines))


def _paragraphs(run: RunResult) -> Iterator[list[str]]:
    """Yields the lines of each paragraph about one concurrency. A paragraph with nothing to show is empty."""
    num_requests = max(len(config.requests) for config in run.configs)
    yield [f"Concurrency {run.concurrency} (requests: {num_requests}); {_ORDER_TEXT[run.order]}"]
    yield [*text_table([_HEADER, *map(_main_row, run.configs)]), "Times are the median / the 90th percentile."]
    speculating = [config for config in run.configs if config.label != OFF]
    if speculating:
        yield _position_table(speculating)
        yield _source_table(speculating)
        yield _category_table(speculating)
    yield _failure_lines(run) + [line for config in run.configs for line in _mismatch_lines(config)]
    value = run.recommendation.speculative_config
    yield [
        f"Recommended at concurrency {run.concurrency} ({run.recommendation.reason}):",
        f"  --speculative-config {shlex.quote(value if isinstance(value, str) else json.dumps(value))}",
    ]


def _main_row(config: ConfigResult) -> list[str]:
    interval = config.speedup_interval
    check = config.check
    return [
        config.label,
        f"{config.tokens_per_second:.1f}",
        _format_speedup(config.speedup),
        f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-",
        _format_speedup(config.decode_speedup),
        _format_latency(config.seconds_to_first_token),
        _format_latency(config.seconds_per_token),
        f"{config.acceptance.mean_length:.2f}",
        f"{check.compared - len(check.mismatches)}/{check.compared}" if check else "-",
    ]


def _position_table(configs: Sequence[ConfigResult]) -> list[str]:
    num_positions = min(_MAX_POSITIONS, max(len(config.acceptance.by_position) for config in configs))
    if not num_positions:
        return []
    rows = [["accepted at position", *(str(position + 1) for position in range(num_positions))]]
    for config in configs:
        rates = [_format_rate(counts) for counts in config.acceptance.by_position[:num_positions]]
        padding = ["-"] * (num_positions - len(rates))
        rows.append([config.label, *rates, *padding])
    return text_table(rows)


def _source_table(configs: Sequence[ConfigResult]) -> list[str]:
    header = ["config", "source", "drafted", "accepted", "rate"]
    rows = [
        [config.label, source, str(counts.drafted), str(counts.accepted), _format_rate(counts)]
        for config in configs
        for source, counts in config.acceptance.by_source.items()
    ]
    return text_table([header, *rows], num_label_columns=2) if rows else []


def _category_table(configs: Sequence[ConfigResult]) -> list[str]:
    header = ["config", "category", "requests", "speed-up", "decode", "tok/pass", "accepted"]
    rows = [
        [
            config.label,
            name,
            str(category.requests),
            _format_speedup(category.speedup),
            _format_speedup(category.decode_speedup),
            f"{category.acceptance.mean_length:.2f}",
            _format_rate(DraftCounts(category.acceptance.drafted, category.acceptance.accepted)),
        ]
        for config in configs
        for name, category in config.by_category.items()
    ]
    return text_table([header, *rows], num_label_columns=2)


def _failure_lines(run: RunResult) -> list[str]:
    """A line for each row and error, naming the configs under which the row failed in that way."""
    failures: dict[tuple[str, str], list[str]] = {}
    for config in run.configs:
        for request in config.requests:
            if request.error is not None:
                labels = failures.setdefault((request.id, request.error), [])
                if config.label not in labels:
                    labels.append(config.label)
    lines = [f"Row {row_id} failed under {', '.join(labels)}: {error}" for (row_id, error), labels in failures.items()]
    return _truncate(lines)


def _mismatch_lines(config: ConfigResult) -> list[str]:
    check = config.check
    if check is None or not check.mismatches:
        return []
    verdict = "MISMATCH" if check.promised else "Not promised with these kernels or this verification rule"
    title = f"{verdict}: {config.label} differs from off in {len(check.mismatches)} of {check.compared}"
    return [title, *_truncate([_format_mismatch(mismatch) for mismatch in check.mismatches])]


def _format_mismatch(mismatch: Mismatch) -> str:
    start = max(0, common_prefix_len(mismatch.off_text, mismatch.text) - _EXCERPT_LEAD_CHARS)
    excerpt = mismatch.text[start : start + _EXCERPT_CHARS]
    off_excerpt = mismatch.off_text[start : start + _EXCERPT_CHARS]
    return f"  row {mismatch.id}, token {mismatch.position + 1}: {excerpt!r}, where off has {off_excerpt!r}"


def _truncate(problems: list[str]) -> list[str]:
    if len(problems) <= _MAX_PROBLEMS:
        return problems
    return [*problems[:_MAX_PROBLEMS], f"  and {len(problems) - _MAX_PROBLEMS} more, which --output lists"]


def _format_speedup(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def _format_latency(latency: LatencyStats | None) -> str:
    if latency is None:
        return "-"
    digits = 0 if latency.median >= 0.1 else 1
    return f"{latency.median * 1e3:.{digits}f} / {latency.p90 * 1e3:.{digits}f}"


def _format_rate(counts: DraftCounts) -> str:
    return f"{counts.accepted / counts.drafted:.0%}" if counts.drafted else "-"
