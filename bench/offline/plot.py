"""A report as a picture: a row of four charts for each concurrency."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from surefoot.bench.offline.plan import OFF
from surefoot.bench.offline.results import ConfigResult, Report, Run
from surefoot.bench.offline.table import printable

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a category may be called "$5 or $10"
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
}
# Okabe and Ito's, which stay apart under colour blindness.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
_OFF_COLOUR = "#999999"
_CATEGORIES_SHOWN = 16


def save_plot(report: Report, path: Path) -> None:
    labels = dict.fromkeys(config.label for run in report.runs for config in run.configs if config.label != OFF)
    colours = {OFF: _OFF_COLOUR} | {label: _COLOURS[at % len(_COLOURS)] for at, label in enumerate(labels)}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        bars = max(len(_categories(run)) for run in report.runs) * max(1, len(labels))
        row_height = max(3.4, 1 + 0.16 * bars)
        # A bare Figure is drawn by Agg, and needs neither pyplot nor a display.
        figure = Figure(figsize=(16, 0.8 + row_height * len(report.runs)), layout="constrained")
        figure.suptitle(printable(report.model) + ("" if report.complete else " (stopped early)"))
        for run, row in zip(report.runs, figure.subplots(len(report.runs), 4, squeeze=False), strict=True):
            _draw_speedups(row[0], run, colours)
            _draw_acceptance(row[1:], run, colours)
        handles = [Patch(color=colour, label=_short(label, 70)) for label, colour in colours.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=min(4, len(handles)), frameon=False)
        figure.savefig(path, dpi=110)


def _short(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _categories(run: Run) -> list[str]:
    return list(dict.fromkeys(name for config in run.configs for name in config.by_category))[:_CATEGORIES_SHOWN]


def _draw_speedups(axes: Axes, run: Run, colours: dict[str, str]) -> None:
    axes.set_title(f"Concurrency {run.concurrency}:\nspeed-up, with 95% interval")
    reach = 1.0
    for place, config in enumerate(run.configs):
        if config.speedup is None:
            continue
        low, high = config.speedup_interval or (config.speedup, config.speedup)
        axes.barh(place, config.speedup, height=0.6, color=colours[config.label])
        axes.hlines(place, low, high, color="black")
        figures = f"{config.speedup:.2f}x\n{config.tokens_per_second:.1f} tok/s"
        axes.annotate(figures, (max(high, 1), place), xytext=(4, 0), textcoords="offset points", va="center")
        reach = max(reach, high)
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xlim(0, reach * 1.35)
    axes.set_yticks(range(len(run.configs)), [textwrap.fill(_short(config.label, 66), 24) for config in run.configs])
    axes.invert_yaxis()


def _draw_acceptance(row: Sequence[Axes], run: Run, colours: dict[str, str]) -> None:
    by_position, by_source, by_category = row
    configs = [config for config in run.configs if config.label != OFF]

    by_position.set_title("Drafts accepted,\nby position")
    for config in configs:
        rates = [share.accepted / share.drafted for share in config.acceptance.by_position]
        by_position.plot(range(1, len(rates) + 1), rates, marker="o", markersize=4, color=colours[config.label])
    by_position.set_xlim(0.5, max([1, *(len(config.acceptance.by_position) for config in configs)]) + 0.5)
    by_position.set_ylim(-0.02, 1.02)
    by_position.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    by_position.yaxis.set_major_formatter(PercentFormatter(1))

    def source_bar(config: ConfigResult, name: str) -> tuple[float, str] | None:
        if (share := config.acceptance.by_source.get(name)) is None or not share.drafted:
            return None
        return share.accepted / share.drafted, f"{share.accepted} of {share.drafted}"

    by_source.set_title("Drafts accepted,\nby source")
    sources = sorted({source for config in configs for source in config.acceptance.by_source})
    _draw_groups(by_source, sources, configs, source_bar, colours)
    by_source.set_xlim(0, 1.3)
    by_source.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])

    def category_bar(config: ConfigResult, name: str) -> tuple[float, str] | None:
        if (category := config.by_category.get(name)) is None or not category.requests:
            return None
        length = category.acceptance.mean_length
        return length, f"{length:.2f}" + (f" ({category.speedup:.2f}x)" if category.speedup else "")

    by_category.set_title("Tokens a pass (speed-up),\nby category")
    _draw_groups(by_category, _categories(run), configs, category_bar, colours)
    by_category.margins(x=0.35)
    by_category.set_xlim(left=0)


def _draw_groups(
    axes: Axes,
    names: Sequence[str],
    configs: Sequence[ConfigResult],
    bar_of: Callable[[ConfigResult, str], tuple[float, str] | None],
    colours: dict[str, str],
) -> None:
    for at, config in enumerate(configs):
        height = 0.8 / len(configs)
        for place, name in enumerate(names):
            if (bar := bar_of(config, name)) is not None:
                drawn = axes.barh(place - 0.4 + (at + 0.5) * height, bar[0], height, color=colours[config.label])
                axes.bar_label(drawn, [bar[1]], padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), [_short(name, 24) for name in names])
    axes.set_ylim(max(1, len(names)) - 0.5, -0.5)
