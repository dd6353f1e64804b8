"""Charts Surefoot's speed-up over llama.cpp in each timed comparison, from files that the race's --output saved."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from surefoot.bench.race.results import ComparisonResult
from surefoot.bench.race.saved import load_results
from surefoot.bench.race.servers import SUREFOOT, SUREFOOT_BF16
from surefoot.errors import OptionError, SurefootError

_COLOURS = {SUREFOOT: "#0072B2", SUREFOOT_BF16: "#56B4E9"}
_OFFSETS = {SUREFOOT: -0.2, SUREFOOT_BF16: 0.2}  # from the middle of a row that has both bars
_BAR_HEIGHT = 0.38


def save_chart(results: Sequence[ComparisonResult], caption: str, path: Path) -> None:
    timed = [result for result in results if result.is_timed]
    figure = Figure(figsize=(10, 1.2 + 0.42 * len(timed)), layout="constrained")
    axes = figure.subplots()
    for server, colour in _COLOURS.items():
        positions = []
        speedups = []
        for row, result in enumerate(timed):
            if server in result.figures:
                positions.append(row + (_OFFSETS[server] if SUREFOOT_BF16 in result.figures else 0))
                speedups.append(result.speedup(result.best_surefoot if server == SUREFOOT else server))
        if speedups:
            bars = axes.barh(positions, speedups, _BAR_HEIGHT, color=colour, label=server)
            axes.bar_label(bars, fmt="%.2f", padding=3, size=8)
    axes.axvline(1, color="black", linewidth=1, label="llama.cpp at its best")
    axes.set_yticks(range(len(timed)), [str(result.label) for result in timed], size=9)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel(f"Times as fast as llama.cpp\n{caption}", size=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=3, fontsize=9)
    figure.savefig(path, dpi=120)


def redraw(inputs: Sequence[Path], path: Path) -> None:
    """Draws one chart of several races. A row that was raced again replaces the earlier one."""
    saved = [load_results(input_path) for input_path in inputs]
    machines = {race.machine for race in saved}
    if len(machines) > 1:
        raise OptionError(f"the races ran on different machines ({'; '.join(sorted(machines))}); chart them apart")
    by_label = {result.label: result for race in saved for result in race.results}
    save_chart(list(by_label.values()), machines.pop(), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="FILE.json")
    parser.add_argument("--chart", type=Path, required=True, metavar="FILE.png")
    args = parser.parse_args()
    try:
        redraw(args.inputs, args.chart)
    except (SurefootError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
