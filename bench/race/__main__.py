"""Compares Surefoot with llama.cpp on SmolLM2, and prints a Markdown table. docs/race.md has the method."""

import argparse
import shutil
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from surefoot.bench.common.files import check_writable
from surefoot.bench.common.machine import HardwareProbe, describe_machine
from surefoot.bench.common.model_size import model_size
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.bench.race.chart import save_chart
from surefoot.bench.race.results import ComparisonResult, compare
from surefoot.bench.race.runs import run_scenarios
from surefoot.bench.race.saved import save_results
from surefoot.bench.race.scenarios import MODEL_SIZES, QUANTIZED_SCENARIOS, SCENARIOS, plan_race
from surefoot.bench.race.servers import LlamaCpp, server_commands, surefoot_model
from surefoot.bench.race.table import table_header, table_row
from surefoot.errors import OptionError, SurefootError
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds
from surefoot.workloads import read_workload

_ALL_EVENTS = list(SCENARIOS)
_PROBE_BYTES = 1 << 30


def _print_rate(rates: Sequence[float], unit: str) -> None:
    if any(rates):
        print(f"\n{statistics.median(rates) / 1e9:.0f} {unit}, from {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f}")


def _event_names(args: argparse.Namespace) -> list[str]:
    if args.quant and args.scenarios is _ALL_EVENTS:
        return list(QUANTIZED_SCENARIOS)
    for name in args.scenarios:
        if args.quant and name not in QUANTIZED_SCENARIOS:
            raise OptionError(f"the event {name!r} starts from 16-bit weights; run it without --quant")
    return list(args.scenarios)


def race(args: argparse.Namespace) -> None:
    # Every file is looked for first, so that a missing one does not end a long run.
    if args.rows is not None and args.rows < 1:
        raise OptionError("--rows must be at least 1")
    if not shutil.which(args.llama_server):
        raise OptionError(f"{str(args.llama_server)!r} is not a program; give the path of llama.cpp's llama-server")
    chart_path = args.chart and check_writable(args.chart)
    json_path = args.output and check_writable(args.output)
    names = _event_names(args)
    groups = [group for quant in args.quant or [None] for group in plan_race(names, quant, args.rows, args.size)]
    workload_names = {name for group in groups for scenario in group for name in scenario.num_rows}
    workloads = {name: read_workload(args.workloads / f"{name}.jsonl") for name in workload_names}
    llama_cpp = LlamaCpp(args.llama_server, args.gguf)
    surefoot = [sys.executable, "-m", "surefoot"]
    has_bf16 = AVX512_BF16 in named_builds() and not args.no_bf16
    all_commands = [
        [server_commands(scenario, llama_cpp, surefoot, has_bf16) for scenario in group] for group in groups
    ]
    sizes = [model_size(surefoot_model(group[0], llama_cpp)) for group in groups]

    probe = HardwareProbe(_PROBE_BYTES)
    results: list[ComparisonResult] = []
    bandwidths: list[float] = []
    arithmetic_rates: list[float] = []
    header = table_header(is_quantized=bool(args.quant))
    print(describe_machine(), end="\n\n")
    print_markdown_header(header)
    for group, commands, size in zip(groups, all_commands, sizes, strict=True):
        all_timings = run_scenarios(group, commands, workloads, probe)
        longest = max(all_timings, key=lambda timings: len(timings.bytes_per_second))
        bandwidths += longest.bytes_per_second
        arithmetic_rates += longest.operations_per_second
        for scenario, timings in zip(group, all_timings, strict=True):
            for comparison in scenario.comparisons:
                result = compare(scenario, comparison, timings, size)
                results.append(result)
                print_markdown_row(table_row(result, header))
        if json_path:
            save_results(results, describe_machine(), json_path)

    _print_rate(bandwidths, "GB/s")
    _print_rate(arithmetic_rates, "GOP/s on 8-bit integers" if args.quant else "GFLOP/s")
    for result in results:
        print(f"\n{result.label}:")
        for server, figure in result.figures.items():
            print(f"  {figure:7.2f}  {server}")
    if chart_path:
        save_chart(results, describe_machine(), chart_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, required=True, help="llama.cpp's server, built for this processor")
    parser.add_argument(
        "--gguf",
        type=Path,
        required=True,
        help="a folder with SIZE-TYPE.gguf for 135M, 360M and 1.7B, and with 135M-Q8_0.gguf, the draft model; "
        "without --quant, it needs SIZE.gguf (F16), SIZE-BF16.gguf and SIZE-Q8_0.gguf",
    )
    parser.add_argument(
        "--workloads", type=Path, required=True, help="a folder with extract.jsonl, calls.jsonl and chat.jsonl"
    )
    parser.add_argument(
        "--quant",
        nargs="+",
        metavar="TYPE",
        help="race on the GGUF files of each of these types, such as Q4_K_M, instead of on 16-bit weights",
    )
    parser.add_argument(
        "--events", dest="scenarios", nargs="+", choices=SCENARIOS, default=_ALL_EVENTS, help="the scenarios to run"
    )
    parser.add_argument(
        "--rows", type=int, metavar="N", help="rows of each workload for each client, instead of the scenario's number"
    )
    parser.add_argument("--size", choices=MODEL_SIZES, help="the model for every scenario, instead of its own")
    parser.add_argument(
        "--no-bf16",
        action="store_true",
        help=f"leave out llama.cpp's BF16 and Surefoot's {AVX512_BF16}; on a processor that has them, this halves the "
        "time of the 16-bit race",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.png", help="save a chart of the speed-ups")
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="save every server's figures, as they come")
    try:
        race(parser.parse_args())
    except (SurefootError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
