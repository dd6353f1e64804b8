"""The standings as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from surefoot.bench.race.results import Standing
from surefoot.bench.race.servers import OURS, OURS_PAIRED

_COLOURS = {OURS: "#0072B2", OURS_PAIRED: "#56B4E9"}


def save_chart(standings: Sequence[Standing], title: str, path: Path) -> None:
    timed = [each for each in standings if each.measure.goal]
    figure = Figure(figsize=(8.5, 1.2 + 0.42 * len(timed)), layout="constrained")
    axes = figure.subplots()
    for name, colour in _COLOURS.items():
        if shown := {at: each for at, each in enumerate(timed) if name in each.figures}:
            places = [
                at + (OURS_PAIRED in each.figures) * (-0.2 if name == OURS else 0.2) for at, each in shown.items()
            ]
            ratios = [each.times_as_fast(each.figures[name]) for each in shown.values()]
            axes.bar_label(axes.barh(places, ratios, 0.38, color=colour, label=name), fmt="%.2f", padding=3, size=8)
    axes.axvline(1, color="black", linewidth=1, label="llama.cpp at its best")
    axes.set_yticks(range(len(timed)), [each.measure.label for each in timed], size=9)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel(f"Times as fast as llama.cpp\n{title}", size=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=3, fontsize=9)
    figure.savefig(path, dpi=120)
