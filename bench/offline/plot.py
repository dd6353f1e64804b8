"""Plots a report: a row of four charts for each concurrency."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from surefoot.bench.common.tables import printable
from surefoot.bench.offline.plan import OFF
from surefoot.bench.offline.results import ConfigResult, Report, RunResult

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a category may be called "$5 or $10"
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
}
# Okabe and Ito's palette, whose colours stay distinct under colour blindness.
_PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
_OFF_COLOUR = "#999999"
_MAX_CATEGORIES = 16
_GROUP_HEIGHT = 0.8  # of a group of bars, where groups lie 1 apart


class _Bar(NamedTuple):
    length: float
    text: str


def save_plot(report: Report, path: Path) -> None:
    labels = dict.fromkeys(config.label for run in report.runs for config in _speculating(run))
    colours = {OFF: _OFF_COLOUR} | {label: _PALETTE[index % len(_PALETTE)] for index, label in enumerate(labels)}
    max_bars = max(len(_categories(run)) for run in report.runs) * max(1, len(labels))
    row_inches = max(3.4, 1 + 0.16 * max_bars)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        # A bare Figure is drawn by Agg, and needs neither pyplot nor a display.
        figure = Figure(figsize=(16, 0.8 + row_inches * len(report.runs)), layout="constrained")
        figure.suptitle(printable(report.model) + ("" if report.complete else " (stopped early)"))
        charts = (_draw_speedups, _draw_positions, _draw_sources, _draw_categories)
        grid = figure.subplots(len(report.runs), len(charts), squeeze=False)
        for run, row in zip(report.runs, grid, strict=True):
            for draw, axes in zip(charts, row, strict=True):
                draw(axes, run, colours)
        handles = [Patch(color=colour, label=_shorten(label, 70)) for label, colour in colours.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=min(4, len(handles)), frameon=False)
        figure.savefig(path, dpi=110)


def _shorten(text: str, max_chars: int) -> str:
    text = printable(text)
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"


def _speculating(run: RunResult) -> list[ConfigResult]:
    return [config for config in run.configs if config.label != OFF]


def _categories(run: RunResult) -> list[str]:
    return list(dict.fromkeys(name for config in run.configs for name in config.by_category))[:_MAX_CATEGORIES]


def _draw_speedups(axes: Axes, run: RunResult, colours: dict[str, str]) -> None:
    axes.set_title(f"Concurrency {run.concurrency}:\nspeed-up, with 95% interval")
    max_x = 1.0
    for y, config in enumerate(run.configs):
        if config.speedup is None:
            continue
        low, high = config.speedup_interval or (config.speedup, config.speedup)
        axes.barh(y, config.speedup, height=0.6, color=colours[config.label])
        axes.hlines(y, low, high, color="black")
        text = f"{config.speedup:.2f}x\n{config.tokens_per_second:.1f} tok/s"
        axes.annotate(text, (max(high, 1), y), xytext=(4, 0), textcoords="offset points", va="center")
        max_x = max(max_x, high)
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xlim(0, max_x * 1.35)  # with room for the text
    axes.set_yticks(range(len(run.configs)), [textwrap.fill(_shorten(config.label, 66), 24) for config in run.configs])
    axes.invert_yaxis()


def _draw_positions(axes: Axes, run: RunResult, colours: dict[str, str]) -> None:
    axes.set_title("Drafts accepted,\nby position")
    last_position = 1
    for config in _speculating(run):
        rates = [counts.accepted / counts.drafted for counts in config.acceptance.by_position]
        axes.plot(range(1, len(rates) + 1), rates, marker="o", markersize=4, color=colours[config.label])
        last_position = max(last_position, len(rates))
    axes.set_xlim(0.5, last_position + 0.5)
    axes.set_ylim(-0.02, 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_sources(axes: Axes, run: RunResult, colours: dict[str, str]) -> None:
    def bar_for(config: ConfigResult, source: str) -> _Bar | None:
        counts = config.acceptance.by_source.get(source)
        if counts is None or not counts.drafted:
            return None
        return _Bar(counts.accepted / counts.drafted, f"{counts.accepted} of {counts.drafted}")

    axes.set_title("Drafts accepted,\nby source")
    configs = _speculating(run)
    sources = sorted({source for config in configs for source in config.acceptance.by_source})
    _draw_grouped_bars(axes, sources, configs, bar_for, colours)
    axes.set_xlim(0, 1.3)  # with room for the text
    axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])


def _draw_categories(axes: Axes, run: RunResult, colours: dict[str, str]) -> None:
    def bar_for(config: ConfigResult, name: str) -> _Bar | None:
        category = config.by_category.get(name)
        if category is None or not category.requests:
            return None
        length = category.acceptance.mean_length
        return _Bar(length, f"{length:.2f}" + (f" ({category.speedup:.2f}x)" if category.speedup else ""))

    axes.set_title("Tokens a pass (speed-up),\nby category")
    _draw_grouped_bars(axes, _categories(run), _speculating(run), bar_for, colours)
    axes.margins(x=0.35)
    axes.set_xlim(left=0)


def _draw_grouped_bars(
    axes: Axes,
    groups: Sequence[str],
    configs: Sequence[ConfigResult],
    bar_for: Callable[[ConfigResult, str], _Bar | None],
    colours: dict[str, str],
) -> None:
    """Draws a horizontal bar for each config in each group, with the first group at the top."""
    for config_idx, config in enumerate(configs):
        height = _GROUP_HEIGHT / len(configs)
        for group_idx, group in enumerate(groups):
            bar = bar_for(config, group)
            if bar is not None:
                y = group_idx - _GROUP_HEIGHT / 2 + (config_idx + 0.5) * height
                drawn = axes.barh(y, bar.length, height, color=colours[config.label])
                axes.bar_label(drawn, [bar.text], padding=3, fontsize=8)
    axes.set_yticks(range(len(groups)), [_shorten(group, 24) for group in groups])
    axes.set_ylim(max(1, len(groups)) - 0.5, -0.5)
