"""Races Surefoot against llama.cpp on SmolLM2, and prints a Markdown table. docs/race.md has the method."""

import argparse
import statistics
import sys
from pathlib import Path

from surefoot.bench.common.machine import Meter, describe
from surefoot.bench.race.chart import save_chart
from surefoot.bench.race.results import Standing, standing
from surefoot.bench.race.runs import run_event
from surefoot.bench.race.scenarios import EVENTS
from surefoot.bench.race.servers import OURS, OURS_PAIRED, Rival, commands
from surefoot.errors import SurefootError
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds
from surefoot.workloads import read_workload

_HEADER = ["Work", "llama.cpp", "Surefoot", "Ratio", "With `avx512bf16`", "Aim", "Bound", "Share of it"]
_FORMS = {"decode": "{:.1f} tok/s", "total": "{:.1f} tok/s", "first token": "{:.2f} s", "right": "{:.0f}"}


def _cells(row: Standing) -> list[str]:
    form, goal, ours = _FORMS[row.measure.metric].format, row.measure.goal, row.figures[OURS]
    cells = [row.measure.label + f" ({row.failed} failed)" * bool(row.failed), form(row.figures[row.rival]), form(ours)]
    paired = row.figures.get(OURS_PAIRED)
    if not (goal and row.bound):
        return [*cells, "", "" if paired is None else form(paired), "", "", ""]
    ratios = ["" if figure is None else f"{row.times_as_fast(figure):.2f}" for figure in (ours, paired)]
    return [*cells, *ratios, str(goal), form(row.bound), f"{row.times_as_fast(ours, row.bound):.0%}"]


def race(args: argparse.Namespace) -> None:
    events, rival = [EVENTS[name] for name in args.events], Rival(args.llama_server, args.gguf)
    workloads = {name: read_workload(args.workloads / f"{name}.jsonl") for event in events for name in event.rows}
    has_bf16 = AVX512_BF16 in named_builds() and not args.no_bf16
    entrants = [commands(event, rival, [sys.executable, "-m", "surefoot"], has_bf16) for event in events]
    meter, standings, bandwidths, peaks = Meter(1 << 30), list[Standing](), list[float](), list[float]()
    print(describe(), "", f"| {' | '.join(_HEADER)} |", "|---" * len(_HEADER) + "|", sep="\n", flush=True)
    for event, own in zip(events, entrants, strict=True):
        outcome = run_event(event, own, workloads, meter)
        bandwidths += outcome.bytes_per_second
        peaks += outcome.operations_per_second
        for measure in event.measures:
            standings.append(standing(event, measure, outcome))
            print(f"| {' | '.join(_cells(standings[-1]))} |", flush=True)
    for values, unit in ((bandwidths, "GB/s"), (peaks, "GFLOP/s")):
        print(
            f"\n{statistics.median(values) / 1e9:.0f} {unit}, from {min(values) / 1e9:.0f} to {max(values) / 1e9:.0f}"
        )
    for row in standings:
        print(
            f"\n{row.measure.label}:", *(f"  {figure:7.2f}  {name}" for name, figure in row.figures.items()), sep="\n"
        )
    if args.chart:
        save_chart(standings, describe(), args.chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, required=True, help="the program, built for this processor")
    about = "a folder with SIZE.gguf (F16), SIZE-BF16.gguf and SIZE-Q8_0.gguf, for 135M, 360M and 1.7B"
    parser.add_argument("--gguf", type=Path, required=True, help=about)
    about = "a folder with extract.jsonl, calls.jsonl and chat.jsonl"
    parser.add_argument("--workloads", type=Path, required=True, help=about)
    parser.add_argument("--events", nargs="+", choices=EVENTS, default=list(EVENTS))
    about = (
        f"leave out llama.cpp's BF16 and Surefoot's {AVX512_BF16}, which halves the time where the processor has them"
    )
    parser.add_argument("--no-bf16", action="store_true", help=about)
    parser.add_argument("--chart", type=Path, metavar="FILE.png")
    try:
        race(parser.parse_args())
    except (SurefootError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
