"""Compares Surefoot with llama.cpp on SmolLM2, and prints a Markdown table. docs/race.md has the method."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from surefoot.bench.common.machine import HardwareProbe, describe_machine
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.bench.race.chart import save_chart
from surefoot.bench.race.results import ComparisonResult, compare
from surefoot.bench.race.runs import run_scenario
from surefoot.bench.race.scenarios import SCENARIOS
from surefoot.bench.race.servers import SUREFOOT, SUREFOOT_BF16, LlamaCpp, server_commands
from surefoot.errors import SurefootError
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds
from surefoot.workloads import read_workload

_HEADER = [
    "Model",
    "Workload",
    "Measure",
    "llama.cpp",
    "Surefoot",
    "Ratio",
    "With `avx512bf16`",
    "Bound",
    "Surefoot's share of the bound",
]
_FORMATS = {
    "decode": "{:.1f} tok/s",
    "with prefill": "{:.1f} tok/s",
    "time to first token": "{:.2f} s",
    "correct answers": "{:.0f}",
}
_PROBE_BYTES = 1 << 30


def _table_row(result: ComparisonResult) -> list[str]:
    format_figure = _FORMATS[result.metric].format
    model, workload, measure = result.label
    if result.failed:
        measure += f" ({result.failed} failed)"
    cells = [model, workload, measure]
    cells += [format_figure(result.figures[server]) for server in (result.best_llama_cpp, SUREFOOT)]
    ran_bf16 = SUREFOOT_BF16 in result.figures
    if not result.bound:  # a count of answers has neither a bound nor a ratio
        return [*cells, "", format_figure(result.figures[SUREFOOT_BF16]) if ran_bf16 else "", "", ""]
    return [
        *cells,
        f"{result.speedup(SUREFOOT):.2f}",
        f"{result.speedup(SUREFOOT_BF16):.2f}" if ran_bf16 else "",
        format_figure(result.bound),
        f"{result.share_of_bound(SUREFOOT):.0%}",
    ]


def _print_rate(rates: Sequence[float], unit: str) -> None:
    print(f"\n{statistics.median(rates) / 1e9:.0f} {unit}, from {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f}")


def race(args: argparse.Namespace) -> None:
    # Every file is looked for first, so that a missing one does not end a long run.
    scenarios = [SCENARIOS[name] for name in args.scenarios]
    workloads = {
        name: read_workload(args.workloads / f"{name}.jsonl") for scenario in scenarios for name in scenario.num_rows
    }
    llama_cpp = LlamaCpp(args.llama_server, args.gguf)
    surefoot = [sys.executable, "-m", "surefoot"]
    has_bf16 = AVX512_BF16 in named_builds() and not args.no_bf16
    all_commands = [server_commands(scenario, llama_cpp, surefoot, has_bf16) for scenario in scenarios]

    probe = HardwareProbe(_PROBE_BYTES)
    results: list[ComparisonResult] = []
    bandwidths: list[float] = []
    arithmetic_rates: list[float] = []
    print(describe_machine(), end="\n\n")
    print_markdown_header(_HEADER)
    for scenario, commands in zip(scenarios, all_commands, strict=True):
        timings = run_scenario(scenario, commands, workloads, probe)
        bandwidths += timings.bytes_per_second
        arithmetic_rates += timings.operations_per_second
        for comparison in scenario.comparisons:
            result = compare(scenario, comparison, timings)
            results.append(result)
            print_markdown_row(_table_row(result))

    _print_rate(bandwidths, "GB/s")
    _print_rate(arithmetic_rates, "GFLOP/s")
    for result in results:
        print(f"\n{result.label}:")
        for server, figure in result.figures.items():
            print(f"  {figure:7.2f}  {server}")
    if args.chart:
        save_chart(results, describe_machine(), args.chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, required=True, help="llama.cpp's server, built for this processor")
    parser.add_argument(
        "--gguf",
        type=Path,
        required=True,
        help="a folder with SIZE.gguf (F16), SIZE-BF16.gguf and SIZE-Q8_0.gguf, for 135M, 360M and 1.7B",
    )
    parser.add_argument(
        "--workloads", type=Path, required=True, help="a folder with extract.jsonl, calls.jsonl and chat.jsonl"
    )
    parser.add_argument(
        "--events", dest="scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), help="the scenarios to run"
    )
    parser.add_argument(
        "--no-bf16",
        action="store_true",
        help=f"leave out llama.cpp's BF16 and Surefoot's {AVX512_BF16}; on a processor that has them, this halves the "
        "time of the race",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.png", help="save a chart of the speed-ups")
    try:
        race(parser.parse_args())
    except (SurefootError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
